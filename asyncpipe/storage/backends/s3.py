"""S3 and compatible stores. s3fs finds the credentials and endpoint, and we call its client.

s3fs's own calls give neither a stream nor the ETag, and their retries would multiply ours.
"""

import asyncio
import importlib
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from botocore import exceptions, parsers
from s3fs import S3FileSystem

from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.storage import backends
from asyncpipe.storage.backends import base
from asyncpipe.storage.backends.base import Backend, Body, Info, ListPage, ListQuery
from asyncpipe.storage.backends.detached import DetachedTasks
from asyncpipe.storage.backends.hedging import Hedger
from asyncpipe.storage.faults import PermanentError, TransientError, http_error

DIRECTORY_BUCKET = re.compile(r"--xa?-s3$|^arn:[^:]*:s3express:")  # Or an access point of one.
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    parsers.ResponseParserError,
)
_CONFIG = {
    "max_pool_connections": base.MAX_CONNECTIONS,
    "retries": {"total_max_attempts": 1},
    "connect_timeout": None,
    "read_timeout": None,
}


async def connect(ctx: Context, scheme: str, options: Mapping[str, Any]) -> Backend:
    config = {**_CONFIG, **options.get("config_kwargs", {})}
    # botocore follows a bucket to its region by itself.
    settings = {**options, "config_kwargs": config, "cache_regions": False}
    if "session" not in settings:
        # A session's first client loads megabytes of API models, so make it in a thread.
        settings["session"] = await ctx.threads.run(lambda: asyncio.run(_warm_session(settings)))
    fast = None
    if not backends.forked_with_obstore:
        with suppress(ImportError):
            await ctx.threads.run(importlib.import_module, "obstore")
            fast = await ctx.threads.run(importlib.import_module, f"{__name__}_obstore")
    plain = S3(ctx.threads, await _open_filesystem(settings))
    if fast is not None and fast.can_honour(plain, options):
        return cast(Backend, fast.Obstore(ctx.threads, plain))
    return plain


class S3(Backend):
    def __init__(self, threads: Threads, fs: S3FileSystem) -> None:
        self.hedger = Hedger()
        self.fs = fs
        self.detached = DetachedTasks()
        self._threads = threads
        signer = fs.s3._request_signer
        if hasattr(signer._credentials, "refresh_needed"):
            signer._credentials = _DetachedCredentials(signer._credentials, self.detached)
        fs.s3.meta.events.register("before-parse.s3.ListObjectsV2", _keep_unparsed)

    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        response = await self.call("get_object", **self._name(url), **base.range_header(start, end))
        stream, left = response["Body"], response.get("ContentLength")

        async def read() -> bytes:
            nonlocal left
            try:
                chunk: bytes = await stream.read(base.CHUNK_BYTES)
                if left is not None and not (left := left - len(chunk)):
                    await stream.read(1)  # At its end, botocore checks the object's checksum.
            except _NETWORK_ERRORS as error:
                raise TransientError(str(error)) from error
            return chunk

        part = _CONTENT_RANGE.match(response.get("ContentRange", ""))
        first, size = (0, left) if part is None else map(int, part.groups())
        info = describe(response.get("ETag"), size, response.get("ContentEncoding"))
        return Body(info, first or 0, read, stream.close)

    def can_get_small(self, url: str) -> bool:
        return False

    async def stat(self, url: str) -> Info:
        try:
            reply = await self.call("head_object", **self._name(url))
        except PermanentError as error:
            if not str(error).startswith("HTTP 400"):
                raise
            # It may be throttling, but a HEAD's reply has no body with the code that would say so.
            (body := await self.get(url, 0, None, None)).close()
            return body.info
        return describe(reply.get("ETag"), reply.get("ContentLength"), reply.get("ContentEncoding"))

    async def page(self, query: ListQuery) -> ListPage:
        bucket, folder, _ = self.split(query.folder)
        # A directory bucket takes only a prefix that ends in a slash.
        stem = "" if DIRECTORY_BUCKET.search(bucket) else query.stem
        request = {"Bucket": bucket, "Prefix": folder + stem, "EncodingType": "url"}
        request |= {} if query.deep else {"Delimiter": "/"}
        request |= {} if query.token is None else {"ContinuationToken": query.token}
        response = await self.call("list_objects_v2", **request)
        return await self._threads.run(_parse_page, response["Xml"], bucket, folder)

    async def call(self, name: str, **request: Any) -> Any:
        method = getattr(self.fs.s3, name)
        try:
            return await method(**self.fs._get_s3_method_kwargs(method, self.fs.req_kw, **request))
        except exceptions.ClientError as error:
            reply, code = error.response["ResponseMetadata"], error.response["Error"].get("Code")
            detail = error.response["Error"].get("Message") if str(code).isdigit() else code
            raise http_error(reply["HTTPStatusCode"], detail or "", reply["HTTPHeaders"]) from None
        except exceptions.NoCredentialsError as error:
            raise PermanentError(
                "no credentials were found. Set them as for the AWS CLI, or for a public bucket "
                'pass storage=ap.Storage({"anon": True}).'
            ) from error
        except _NETWORK_ERRORS as error:
            lasting = "CERTIFICATE_VERIFY_FAILED" in str(error)
            raise (PermanentError if lasting else TransientError)(str(error)) from error

    def split(self, url: str) -> tuple[str, str, str]:
        """The bucket, the key, and the version that the URL asks for."""
        path, _, version = url.partition("://")[2].lstrip("/").partition("?versionId=")
        is_arn = path.startswith("arn:")
        bucket, key = self.fs._find_bucket_key(path) if is_arn else path.partition("/")[::2]
        return bucket, key, version

    async def aclose(self) -> None:
        await self.detached.aclose()
        await _close(self.fs)

    def _name(self, url: str) -> dict[str, str]:
        bucket, key, version = self.split(url)
        return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})


class _DetachedCredentials:
    """botocore renews credentials inside a request, where a hedge or timeout could cancel it."""

    def __init__(self, keys: Any, detached: DetachedTasks) -> None:
        self._keys = keys
        self._detached = detached

    def __getattr__(self, name: str) -> Any:
        return getattr(self._keys, name)

    async def get_frozen_credentials(self) -> Any:
        get = self._keys.get_frozen_credentials
        return await (self._detached.run(get) if self._keys.refresh_needed() else get())


def describe(etag: str | None, size: int | None, encoding: str | None) -> Info:
    return Info(etag or "", size, has_version=bool(etag), encoding=encoding or "")


def _keep_unparsed(response_dict: Any, customized_response_dict: Any, **_: Any) -> None:
    """Keeps a listing's XML from botocore, whose parser blocks the loop for 0.1 s a page."""
    if response_dict["status_code"] == 200:
        customized_response_dict["Xml"] = response_dict["body"]
        response_dict["body"] = b"<ListBucketResult/>"


def _parse_page(xml: bytes, bucket: str, folder: str) -> ListPage:
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise TransientError(f"the listing was garbled ({error})") from error
    namespace, _, kind = root.tag.rpartition("}")
    if not kind.startswith("List"):
        raise TransientError(f"the reply was not a listing, but <{kind}>")
    space = namespace and namespace + "}"
    unquote = unquote_plus if root.findtext(f"{space}EncodingType") == "url" else str
    page = ListPage()
    for entry in root.findall(f"{space}Contents"):
        key, size = unquote(entry.findtext(f"{space}Key", "")), entry.findtext(f"{space}Size")
        url, etag = f"s3://{bucket}/{key}", entry.findtext(f"{space}ETag")
        page.add_file(key[len(folder) :], url, int(size) if size else None, etag)
    for entry in root.findall(f"{space}CommonPrefixes"):
        page.folders.append(unquote(entry.findtext(f"{space}Prefix", ""))[len(folder) : -1])
    if root.findtext(f"{space}IsTruncated") == "true":
        page.next = root.findtext(f"{space}NextContinuationToken")
        if not page.next:
            raise PermanentError("the store cut the listing short, and gave no way to go on")
    return page


async def _open_filesystem(settings: Mapping[str, Any]) -> S3FileSystem:
    fs = S3FileSystem(**{**settings, "asynchronous": True, "skip_instance_cache": True})
    await fs.set_session()
    return fs


async def _close(fs: S3FileSystem) -> None:
    await fs._s3creator.__aexit__(None, None, None)


async def _warm_session(settings: Mapping[str, Any]) -> Any:
    fs = await _open_filesystem(settings)
    await _close(fs)
    return fs.session
