"""Keeps credentials and signatures out of what is shown or stored."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from asyncpipe.storage.faults import PermanentError, TransientError, is_transient
from asyncpipe.storage.file import Storage
from asyncpipe.storage.urls import redact

_SECRET_NAME = re.compile(r"key|secret|token|pass|auth|credential|cookie|string", re.I)
_PASSWORD = re.compile(r"(://[^/\s:]*):([^/\s]+)@")
_SIGNATURE = re.compile(r"[?&](?:[\w-]*signature|sig|[\w-]*token)=([^&]+)", re.I)
# For each signing scheme: the parameter that identifies it, and all that change with it.
_SIGNING = {
    "x-amz-signature": re.compile(r"x-amz-.*"),
    "x-goog-signature": re.compile(r"x-goog-.*"),
    "signature": re.compile(r"signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"),
    "sig": re.compile(r"sig|s[eprtv]|spr|sk(oid|tid|t|e|s|v)"),
}
# Temporary keys add this to S3's older kind of signature.
_SESSION_TOKEN = re.compile(r"x-amz-security-token=.*", re.I)
_ACCOUNT = re.compile(r"(?:AccountName|BlobEndpoint|EndpointSuffix)=[^;]*", re.I)
_VARIABLES = {
    **dict.fromkeys(["s3", "s3a"], ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE")),
    **dict.fromkeys(["gs", "gcs"], ("STORAGE_EMULATOR_HOST",)),
    **dict.fromkeys(
        ["az", "abfs"], ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_CONNECTION_STRING")
    ),
}
_NEXT_LINK = re.compile(r"(::(?=\w+://))")
# A site with a password, or with a lone user over HTTP, which is often a token.
_LOGIN = re.compile(r"\b(?:https?://|\w+://[^/\s:]*:)[^/\s]+@[^/?\s]*", re.I)
_SECRET_PARAMETER = re.compile(
    r"[?&](?:sig|auth|hmac|hdnts|[\w-]*(?:signature|token|secret|password|(?:api|access)[_-]?key))=",
    re.I,
)
_PUBLIC_NAME = re.compile(r"endpoint(_url)?|region(_name)?|profile|project|account_name")
_MIN_SECRET = 4  # Blanking out anything shorter would only garble the message.


def explain(error: BaseException, url: str, storage: Storage) -> str:
    """A client's error as one line, without secrets."""
    plain = type(error) is OSError or isinstance(error, (TransientError, PermanentError))
    reason = str(error) if plain else f"{type(error).__name__}: {error}".removesuffix(": ")
    return _scrub(reason, url, storage)


def as_cause(error: BaseException, url: str, storage: Storage) -> BaseException | None:
    """The error to chain to a `StorageError`. If its traceback would show a secret, a stand-in that
    tells only the kind of failure."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    text = " ".join(f"{link} {link!r}" for link in chain)
    if redact(url) == url and _scrub(text, url, storage) == text:
        return error
    if is_transient(error):
        return TransientError(redact(url))
    kinds = [kind for kind in (FileNotFoundError, PermissionError) if isinstance(error, kind)]
    return kinds[0](redact(url)) if kinds else None


def address(url: str, storage: Storage, as_released: bool = False) -> str:
    """Identifies an object, whatever the credentials and however often its URL is signed again.

    Hash it, and never show it. It includes options and variables, which may name a host or account.
    `as_released` gives the form that release 0.1.0 hashed, which may include a session token.
    """
    schemes = re.findall(r"(\w+)://", url)
    variables = {name: os.environ.get(name) for s in schemes for name in _VARIABLES.get(s, ())}
    settings = []
    for path, value in _leaves(storage.options | variables):
        if path[-1].lower().endswith("connection_string"):
            settings.append((path, repr(_ACCOUNT.findall(str(value)))))
        elif not any(_SECRET_NAME.search(name) for name in path):
            settings.append((path, repr(value)))
    base, _, query = _PASSWORD.sub(r"\1@", url).partition("?")
    parts = query.split("&") if query else []
    names = {part.partition("=")[0].lower() for part in parts}
    for mark, signing in _SIGNING.items():
        if mark in names:
            parts = [
                part for part in parts if not signing.fullmatch(part.partition("=")[0].lower())
            ]
    if not as_released:
        parts = [part for part in parts if not _SESSION_TOKEN.fullmatch(part)]
    return repr(("?".join([base, *parts]), sorted(settings)))


def is_public(storage: Storage) -> bool:
    """Whether its options are known to hold no secret. Any that is not known may be one."""

    def public(name: str, value: Any) -> bool:
        if value is None or isinstance(value, bool) or (name == "token" and value == "anon"):
            return True
        if name in ("headers", "params") or _SECRET_NAME.search(name):
            return False
        if isinstance(value, dict):
            return all(public(str(key), member) for key, member in value.items())
        if isinstance(value, str):
            return bool(_PUBLIC_NAME.fullmatch(name)) and redact(value) == value
        return isinstance(value, (int, float))

    return public("", storage.options)


def split_secrets(url: str) -> list[tuple[str, bool]]:
    """The URL in parts, each with whether it is secret: a signed link, or a site with its login."""
    if "://" not in url or ("@" not in url and "?" not in url):
        return [(url, False)]
    parts = []
    for link in _NEXT_LINK.split(url):
        if _SECRET_PARAMETER.search(link):
            parts.append((link, True))
        elif login := _LOGIN.search(link):
            parts += (link[: login.start()], False), (login[0], True), (link[login.end() :], False)
        else:
            parts.append((link, False))
    return parts


def _scrub(text: str, url: str, storage: Storage) -> str:
    secrets = {*(password for _, password in _PASSWORD.findall(url)), *_SIGNATURE.findall(url)}
    secrets |= set(map(unquote, secrets))
    for path, value in _leaves(storage.options):
        if isinstance(value, str) and any(n == "headers" or _SECRET_NAME.search(n) for n in path):
            # Pieces of it may be quoted alone, as from "Bearer x" or a connection string.
            parts = (part.partition("=")[2] or part for part in re.split(r"[\s;&]", value))
            secrets |= {value, *(part for part in parts if len(part) >= 16)}
    text = redact(text)
    for each in sorted(secrets, key=len, reverse=True):
        if len(each) >= _MIN_SECRET:
            text = text.replace(each, "...")
    return text


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every string and number in nested options, with the names that lead to it."""
    if isinstance(value, (str, int, float, os.PathLike)):
        yield path, value
    elif isinstance(value, Mapping):
        for key, member in value.items():
            yield from _leaves(member, (*path, str(key)))
    elif isinstance(value, (list, tuple)):
        for member in value:
            yield from _leaves(member, path)
