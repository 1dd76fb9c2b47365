"""S3 reads through obstore, which costs the loop a fraction of what botocore does.

It is given s3fs's credentials and endpoint. s3fs keeps the listings, the retries (obstore hides
`Retry-After`), and whatever obstore can't express.
"""

import asyncio
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from time import monotonic
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.storage.backends.base import (
    CHUNK_BYTES,
    SMALL_BYTES,
    Backend,
    Body,
    Info,
    ListPage,
    ListQuery,
)
from asyncpipe.storage.backends.s3 import DIRECTORY_BUCKET, S3, describe
from asyncpipe.storage.backends.s3_signing import Signer
from asyncpipe.storage.backends.small_objects import (
    ConnectionPool,
    SmallObjectClient,
    SmallRangeClient,
)
from asyncpipe.storage.faults import TransientError, error_code, http_error

_OPTIONS = {
    *("anon", "key", "secret", "token", "username", "password", "profile", "requester_pays"),
    *("endpoint_url", "use_ssl", "client_kwargs", "config_kwargs", "version_aware"),
    # These tune parts of s3fs that are never used.
    *("default_block_size", "default_cache_type", "default_fill_cache", "max_concurrency"),
    *("cache_regions", "use_listings_cache", "listings_expiry_time", "skip_instance_cache"),
}
_CLIENT_OPTIONS = {
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
    *("endpoint_url", "region_name", "use_ssl"),
}
_AWS = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")
_PLAIN_BUCKET = re.compile(r"[a-z0-9.-]+")
# obstore tidies or refuses these, where S3 takes a key as it is.
_ODD_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")
_STATUS = re.compile(r"non-2xx status code: (\d+) ([^:]*)")
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_UNSEEN_RETRY_AFTER = 1.0


def can_honour(s3fs: S3, options: Mapping[str, Any]) -> bool:
    """Whether obstore can be given every setting that s3fs would use."""
    config = s3fs.fs.s3.meta.config
    tls = s3fs.fs.s3.meta.endpoint_url.startswith("https:")
    return (
        options.keys() <= _OPTIONS
        and options.get("client_kwargs", {}).keys() <= _CLIENT_OPTIONS
        and options.get("config_kwargs", {}).keys() <= {"region_name"}
        # These come from the environment or from AWS's config file.
        and (config.s3 or {}).keys() <= {"us_east_1_regional_endpoint"}
        and not (tls and s3fs.fs.session.get_config_variable("ca_bundle"))
    )


class _DeclinedError(Exception):
    """obstore can't serve this request, so s3fs has to."""


class Obstore(Backend):
    def __init__(self, threads: Threads, s3fs: S3) -> None:
        self.hedger = s3fs.hedger
        self._threads = threads
        self._s3fs = self.for_retries = s3fs
        self._stores: dict[str, tuple[Any, S3Store]] = {}  # By bucket, with its region and keys.
        self._regions: dict[str, str | None] = {}  # For buckets outside the client's region.
        self._building = asyncio.Lock()
        self._small_clients: dict[str, SmallObjectClient] = {}
        self._range_clients: dict[str, SmallRangeClient] = {}
        self._pool = ConnectionPool()
        self._signers: dict[str, Signer] = {}

    def can_get_small(self, url: str) -> bool:
        return self._is_ready(self._small_clients, url)

    def can_get_range(self, url: str, known: Info) -> bool:
        return self._is_ready(self._range_clients, url)

    async def get_small(self, url: str) -> bytes | None:
        bucket, key, _ = self._s3fs.split(url)
        signer, client = await self._signer(bucket), self._small_clients.get(bucket)
        return None if signer is None or client is None else await client.get(signer.request(key))

    async def get_range(self, url: str, start: int, end: int, known: Info) -> bytes | None:
        bucket, key, _ = self._s3fs.split(url)
        signer, client = await self._signer(bucket), self._range_clients.get(bucket)
        if signer is None or client is None:
            return None
        return await client.get_range(signer.range_request(key, start, end), start, end, known)

    def _is_ready(self, clients: Mapping[str, SmallObjectClient], url: str) -> bool:
        bucket, key, version = self._s3fs.split(url)
        client = clients.get(bucket)
        return client is not None and client.ready and not (version or _ODD_KEY.search(key))

    async def _signer(self, bucket: str) -> Signer | None:
        signer = self._signers.get(bucket)
        if signer is None or monotonic() > signer.fresh_until:
            try:
                await self._store(bucket)  # Renews the keys if they are due.
            except _DeclinedError:
                return None
            region, keys = self._stores[bucket][0]
            endpoint, by_host = self._endpoint(bucket, region)
            address = endpoint if by_host else f"{endpoint}/{bucket}"
            signer = Signer(address, region, keys, bool(self._s3fs.fs.req_kw))
            self._signers[bucket] = signer
        return signer

    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        ranged = bool(start) or end is not None
        span = {"range": {"offset": start} if end is None else (start, end)}
        try:
            result = await self._get(url, span if ranged else {})
        except _DeclinedError:
            return await self._s3fs.get(url, start, end, known)
        info, (first, last) = _describe(result), result.range
        clients = self._range_clients if ranged else self._small_clients
        if (client := clients.get(self._s3fs.split(url)[0])) is not None:
            # obstore has checked the range, and `Stream` knows which objects are encoded.
            client.record(ranged or (result.meta["size"] <= SMALL_BYTES // 2 and not info.encoding))
        stream = aiter(result.stream(CHUNK_BYTES)) if first < last else None

        async def read() -> bytes:
            try:
                return b"" if stream is None else await anext(stream, b"")
            except BaseError as error:
                raise TransientError(_summary(error)) from None

        def close() -> None:
            nonlocal stream
            stream = None  # Dropping it is the only way to hang up.

        return Body(info, first, read, close)

    async def stat(self, url: str) -> Info:
        try:
            return _describe(await self._get(url, {"head": True}))
        except _DeclinedError:
            return await self._s3fs.stat(url)

    async def page(self, query: ListQuery) -> ListPage:
        return await self._s3fs.page(query)

    async def aclose(self) -> None:
        self._stores.clear()
        self._pool.close()
        await self._s3fs.aclose()

    async def _get(self, url: str, options: Any) -> Any:
        bucket, key, version = self._s3fs.split(url)
        if version or _ODD_KEY.search(key):
            raise _DeclinedError
        store = await self._store(bucket)
        try:
            return await obstore.get_async(store, key, options=options)
        except (BaseError, FileNotFoundError) as error:
            text = _summary(error)
        status, code = _STATUS.search(text), error_code(text)
        if "redirect" in text or code in _WRONG_REGION:
            await self._s3fs.detached.run(self._find_region, bucket)
            raise _DeclinedError
        if status is not None:
            wait = {"retry-after": str(_UNSEEN_RETRY_AFTER)} if status[1] in ("429", "503") else {}
            failure = http_error(int(status[1]), code or status[2], wait)
            # Some stores dislike what obstore sends, and take the same request from s3fs.
            declined = status[1] == "400" and not isinstance(failure, TransientError)
            raise _DeclinedError if declined else failure
        if "HTTP error" in text:
            raise TransientError(text.rpartition(" - ")[2])
        raise _DeclinedError  # A reply that obstore is too strict for, such as an ignored range.

    async def _store(self, bucket: str) -> S3Store:
        client = self._s3fs.fs.s3
        region = self._regions.get(bucket, client.meta.region_name or "us-east-1")
        source = None if self._s3fs.fs.anon else client._request_signer._credentials
        if region is None or not (source or self._s3fs.fs.anon):
            raise _DeclinedError
        region = region.replace("aws-global", "us-east-1")
        try:
            keys = source and await source.get_frozen_credentials()  # Renewed when they are due.
        except Exception:
            raise _DeclinedError from None
        if self._stores.get(bucket, [None])[0] != (region, keys):
            if not _PLAIN_BUCKET.fullmatch(bucket) or DIRECTORY_BUCKET.search(bucket):
                raise _DeclinedError
            async with self._building:
                if self._stores.get(bucket, [None])[0] != (region, keys):
                    store = await self._threads.run(self._build, bucket, region, keys)
                    endpoint = self._endpoint(bucket, region)[0]
                    clients = self._small_clients
                    if bucket not in clients and await self._threads.run(_is_direct, endpoint):
                        site = self._threads, self._pool, endpoint
                        clients[bucket] = SmallObjectClient(*site)
                        self._range_clients[bucket] = SmallRangeClient(*site)
                    self._stores[bucket] = (region, keys), store
        return self._stores[bucket][1]

    def _endpoint(self, bucket: str, region: str) -> tuple[str, bool]:
        """The endpoint, and whether its host name includes the bucket."""
        endpoint = self._s3fs.fs.s3.meta.endpoint_url.rstrip("/")
        if not _AWS.fullmatch(endpoint):
            return endpoint, False
        by_host = "." not in bucket
        return f"https://{f'{bucket}.' * by_host}s3.{region}.amazonaws.com", by_host

    def _build(self, bucket: str, region: str, keys: Any) -> S3Store:
        """Passes every setting, since obstore would take a missing one from the environment."""
        endpoint, by_host = self._endpoint(bucket, region)

        def credentials() -> Any:
            pair = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
            return pair | {"token": keys.token, "expires_at": None}

        return S3Store(
            bucket,
            endpoint=endpoint,
            aws_endpoint_url_s3=endpoint,
            region=region,
            virtual_hosted_style_request=by_host,
            skip_signature=keys is None,
            request_payer=bool(self._s3fs.fs.req_kw),
            credential_provider=credentials,
            # Its timeout covers the whole body, so turn it off. Ours counts only silence.
            client_options={"allow_http": True, "timeout": timedelta(days=365)},
            retry_config={"max_retries": 0},
        )

    async def _find_region(self, bucket: str) -> None:
        """Ask once where the bucket is. If that does not settle it, s3fs reads this bucket."""
        if bucket not in self._regions:
            self._regions[bucket] = None
            self._small_clients.pop(bucket, None)
            self._range_clients.pop(bucket, None)
            try:
                reply = await self._s3fs.fs.s3.head_bucket(Bucket=bucket)
            except Exception as error:  # An error's reply names the region too.
                reply = getattr(error, "response", None) or {}
            headers = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {})
            self._regions[bucket] = headers.get("x-amz-bucket-region")


def _describe(result: Any) -> Info:
    meta = result.meta
    return describe(meta["e_tag"], meta["size"], result.attributes.get("Content-Encoding"))


def _is_direct(endpoint: str) -> bool:
    """Whether obstore reaches it without a proxy."""
    proxies = getproxies().keys() & {"http", "https", "all"}
    bypassed = not proxies or proxy_bypass(urlsplit(endpoint).netloc)
    return bool(bypassed) and "AWS_PROXY_URL" not in os.environ


def _summary(error: Exception) -> str:
    return str(error).partition("\n\nDebug source")[0]
