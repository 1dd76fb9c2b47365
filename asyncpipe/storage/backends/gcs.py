"""Google Cloud Storage. gcsfs finds the credentials and makes the requests.

Its own reads inflate an encoded object part by part, and its `ls` gathers every page first.
"""

from collections.abc import Mapping
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.storage.backends import filesystem
from asyncpipe.storage.backends.base import Info, ListQuery, range_header
from asyncpipe.storage.backends.filesystem import FetchedRange, Listed, describe, ls_entry


class Gcs(filesystem.AsyncFilesystem):
    def __init__(self, ctx: Context, scheme: str, options: Mapping[str, Any]) -> None:
        session = {**(options.get("session_kwargs") or {}), "auto_decompress": False}
        session["headers"] = {**session.get("headers", {}), "Accept-Encoding": "identity"}
        super().__init__(ctx, scheme, {**options, "session_kwargs": session})

    async def stat(self, url: str) -> Info:
        fs, path = await self._locate(url)
        fs.invalidate_cache()
        try:
            found = await fs._get_object(path.rstrip("/"))  # `_info` would also list.
        except FileNotFoundError:
            found = await fs._info(path)  # It may be a folder.
        return describe(found)

    async def _fetch(self, url: str, start: int, end: int, info: Info | None) -> FetchedRange:
        fs, path = await self._locate(url)
        bucket, _, in_url = fs.split_path(path)
        # Those can be read only by gRPC.
        if hasattr(fs, "_is_zonal_bucket") and await fs._is_zonal_bucket(bucket):
            return FetchedRange(await fs._cat_file(path, start=start, end=end), start)
        generation = None if info is None else info.generation
        # Unless gzip is accepted, the store inflates such an object and ignores the range.
        asked = range_header(start, end) | {"Accept-Encoding": "gzip"}
        headers, data = await fs._call(
            "GET", fs.url(path), headers=asked, generation=None if in_url else generation
        )
        # Emulators may ignore the generation, and then don't name one.
        confirmed = generation is not None and headers.get("X-Goog-Generation") == generation
        first = start if "Content-Range" in headers else 0
        return FetchedRange(data, first, headers.get("Content-Encoding", ""), confirmed)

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
        entries = [item | ls_entry(bucket, item["name"], int(item["size"])) for item in items]
        entries += (ls_entry(bucket, name, None) for name in reply.get("prefixes", ()))
        return entries, reply.get("nextPageToken")
