"""One page of a GCS or Azure listing. Their `ls` gathers every page first, at kilobytes a file."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from asyncpipe.storage.backend import Query

Listed: TypeAlias = tuple[list[dict[str, Any]], str | None]  # As `ls` gives them, and what is next.

_AZURE_PAGE = 500  # Its client parses a page on the loop.


async def _gcs(fs: Any, query: Query, path: str) -> Listed:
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
    entries = [item | _entry(bucket, item["name"], int(item["size"])) for item in items]
    entries += (_entry(bucket, name, None) for name in reply.get("prefixes", ()))
    return entries, reply.get("nextPageToken")


async def _azure(fs: Any, query: Query, path: str) -> Listed:
    container, _, folder = path.partition("/")
    client = fs.service_client.get_container_client(container)
    pages = (client.list_blobs if query.deep else client.walk_blobs)(
        folder + query.stem, include=["metadata"], results_per_page=_AZURE_PAGE
    ).by_page(query.token)
    entries = []
    async for blob in await anext(pages):
        marks = {name.lower(): value for name, value in (blob.get("metadata") or {}).items()}
        # An account with real folders lists each as an empty blob too.
        if "true" not in (marks.get("hdi_isfolder"), marks.get("is_directory")):
            entries.append(
                _entry(container, blob.name, blob.get("size")) | {"etag": blob.get("etag")}
            )
    return entries, pages.continuation_token or None


def _entry(bucket: str, name: str, size: int | None) -> dict[str, Any]:
    return {
        "name": f"{bucket}/{name}",
        "size": size,
        "type": "directory" if size is None else "file",
    }


BY_PACKAGE: dict[str, Callable[[Any, Query, str], Awaitable[Listed]]] = {
    "gcsfs": _gcs,
    "adlfs": _azure,
}
