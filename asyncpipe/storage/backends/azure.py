"""Azure Blob Storage. adlfs finds the credentials, and its client is called.

Its own reads inflate an encoded blob part by part, and its `ls` gathers every page first.
"""

import asyncio
from functools import partial
from typing import Any

from azure.core.exceptions import ResourceNotFoundError

from asyncpipe.storage.backends import filesystem
from asyncpipe.storage.backends.base import Info, ListQuery
from asyncpipe.storage.backends.filesystem import FetchedRange, Listed, describe, ls_entry

_PAGE = 500  # Kept small, since the client parses each page on the loop.


class Azure(filesystem.AsyncFilesystem):
    async def _open(self, url: str) -> Any:
        instance = await super()._open(url)
        policy = getattr(instance.fs.service_client, "_credential_policy", None)
        if hasattr(policy, "authorize_request"):  # It renews tokens inside a request.
            for name in ("on_request", "authorize_request"):
                setattr(policy, name, partial(self._detached.run, getattr(policy, name)))
        return instance

    async def _fetch(self, url: str, start: int, end: int, info: Info | None) -> FetchedRange:
        fs, path = await self._locate(url)
        container, name, version = fs.split_path(path)
        replies: list[Any] = []
        try:
            download = await fs.service_client.get_blob_client(container, name).download_blob(
                start,
                end - start,
                version_id=version,
                decompress=False,
                raw_response_hook=lambda reply: replies.append(reply.http_response),
                **fs._timeout_kwargs,
            )
            data = await download.readall()
        except ResourceNotFoundError as error:
            raise FileNotFoundError(path) from error
        except asyncio.CancelledError:
            for reply in replies:  # The client would leave it open.
                reply.internal_response.close()
            raise
        blob = download.properties
        size = int(blob.content_range.rpartition("/")[2])
        settings = blob.content_settings
        found = describe({"size": size, "etag": blob.etag, "content_settings": settings})
        return FetchedRange(data, start, found.encoding, info is not None and found.matches(info))

    async def _list(self, fs: Any, query: ListQuery, path: str) -> Listed:
        container, _, folder = path.partition("/")
        client = fs.service_client.get_container_client(container)
        pages = (client.list_blobs if query.deep else client.walk_blobs)(
            folder + query.stem, include=["metadata"], results_per_page=_PAGE
        ).by_page(query.token)
        entries = []
        async for blob in await anext(pages):
            marks = {name.lower(): value for name, value in (blob.get("metadata") or {}).items()}
            # An account with real folders lists each as an empty blob too.
            if "true" not in (marks.get("hdi_isfolder"), marks.get("is_directory")):
                entry = ls_entry(container, blob.name, blob.get("size"))
                entries.append(entry | {"etag": blob.get("etag")})
        return entries, pages.continuation_token or None
