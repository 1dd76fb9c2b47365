"""Builds S3 GET requests under AWS Signature Version 4, for the small-object client."""

import hashlib
import hmac
import time
from typing import Any
from urllib.parse import quote, urlsplit

_PAYLOAD = hashlib.sha256().hexdigest()
_USUAL_PORTS = {"http": ":80", "https": ":443"}
_FRESH_SECONDS = 1.0


class Signer:
    """Precomputes all but the key's part of a signature, for one bucket and about a second."""

    def __init__(self, bucket_url: str, region: str, keys: Any, requester_pays: bool) -> None:
        self.fresh_until = time.monotonic() + _FRESH_SECONDS
        parts = urlsplit(bucket_url)
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers = {  # In the order of their names, as a signature needs them.
            "host": parts.netloc.removesuffix(_USUAL_PORTS[parts.scheme]),
            "x-amz-content-sha256": keys and _PAYLOAD,
            "x-amz-date": keys and moment,
            "x-amz-request-payer": requester_pays and "requester",
            "x-amz-security-token": keys and keys.token,
        }
        headers = {name: value for name, value in headers.items() if value}
        self._folder = f"{parts.path}/"
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._headers += "user-agent: asyncpipe\r\n"
        self._signed: dict[str, str] = {}  # By key, for those that are read in ranges.
        self._mac = None
        if keys is not None:
            names, scope = ";".join(headers), f"{moment[:8]}/{region}/s3/aws4_request"
            listed = "".join(f"{name}:{value}\n" for name, value in headers.items())
            self._after_path = f"\n\n{listed}\n{names}\n{_PAYLOAD}"
            secret = f"AWS4{keys.secret_key}".encode()
            for part in scope.split("/"):
                secret = hmac.digest(secret, part.encode(), "sha256")
            preamble = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n"
            self._mac = hmac.new(secret, preamble.encode(), "sha256")
            self._headers += (
                f"authorization: AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, "
                f"SignedHeaders={names}, Signature="
            )

    def request(self, key: str) -> bytes:
        return f"{self._sign(key)}\r\n".encode()

    def range_request(self, key: str, start: int, end: int) -> bytes:
        """The range does not have to be signed, so one signature serves all of an object's."""
        if (signed := self._signed.get(key)) is None:
            signed = self._signed[key] = self._sign(key)
        return f"{signed}range: bytes={start}-{end - 1}\r\n\r\n".encode()

    def _sign(self, key: str) -> str:
        path, signature = self._folder + quote(key), ""
        if self._mac is not None:
            mac = self._mac.copy()
            canonical = f"GET\n{path}{self._after_path}".encode()
            mac.update(hashlib.sha256(canonical).hexdigest().encode())
            signature = f"{mac.hexdigest()}\r\n"
        return f"GET {path} HTTP/1.1\r\n{self._headers}{signature}"
