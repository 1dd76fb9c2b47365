"""Google Cloud Storage. gcsfs finds the credentials and makes the requests.

Its own reads inflate an encoded object part by part, and its `ls` gathers every page first.
"""

from collections.abc import Mapping
from typing import Any

from asyncpipe.storage.backends.base import Info, ListQuery
from asyncpipe.storage.backends.cloud import Cloud, FetchedRange, entry
from asyncpipe.storage.backends.filesystem import Listed, describe


class _Generation(Info):
    number: str | None = None


class Store(Cloud):
    async def stat(self, url: str) -> Info:
        fs, path = await self._locate(url)
        fs.invalidate_cache()
        try:
            found = await fs._get_object(path.rstrip("/"))  # `_info` lists as well.
        except FileNotFoundError:
            found = await fs._info(path)  # It may be a folder.
        info = _Generation(*describe(found))
        info.number = found.get("generation")
        return info

    def _settings(self) -> Mapping[str, Any]:
        session = {**(self._options.get("session_kwargs") or {}), "auto_decompress": False}
        session["headers"] = {**session.get("headers", {}), "Accept-Encoding": "identity"}
        return {**self._options, "session_kwargs": session}

    async def _fetch(self, url: str, start: int, end: int, info: Info | None) -> FetchedRange:
        fs, path = await self._locate(url)
        bucket, _, in_url = fs.split_path(path)
        if hasattr(fs, "_is_zonal_bucket") and await fs._is_zonal_bucket(bucket):  # Only by gRPC.
            return FetchedRange(await fs._cat_file(path, start=start, end=end), start, "", False)
        generation = info.number if isinstance(info, _Generation) else None
        # Unless gzip is accepted, the store inflates such an object and ignores the range.
        asked = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "gzip"}
        headers, data = await fs._call(
            "GET", fs.url(path), headers=asked, generation=None if in_url else generation
        )
        # Emulators may ignore the generation, and then don't name one.
        pinned = generation is not None and headers.get("X-Goog-Generation") == generation
        first = start if "Content-Range" in headers else 0
        return FetchedRange(data, first, headers.get("Content-Encoding", ""), pinned)

    async def _list(self, fs: Any, query: ListQuery, path: str) -> Listed:
        bucket, _, folder = path.partition("/")
        reply = await fs._call(
            "GET",
            "b/{}/o",
            bucket,
            prefix=folder + query.stem,
            delimiter=None if query.deep else "/",
            pageToken=query.token,
            fields="items(name,size,generation,md5Hash),prefixes,nextPageToken",
            json_out=True,
        )
        items = reply.get("items", ())
        entries = [item | entry(bucket, item["name"], int(item["size"])) for item in items]
        entries += (entry(bucket, name, None) for name in reply.get("prefixes", ()))
        return entries, reply.get("nextPageToken")
