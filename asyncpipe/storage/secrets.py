"""Keeps credentials and signatures out of what is shown or stored."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from asyncpipe.storage.faults import LastingError, PassingError
from asyncpipe.storage.file import Storage
from asyncpipe.storage.urls import redact, unsigned

_SECRET_NAME = re.compile(r"key|secret|token|pass|auth|credential|header|cookie|string", re.I)
_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]+)@")
_SIGNATURE = re.compile(r"[?&](?:[\w-]*signature|sig|[\w-]*token)=([^&]+)", re.I)
_MIN_SECRET = 4  # Blanking out anything shorter would only garble the message.


def explain(error: BaseException, url: str, storage: Storage) -> str:
    """A client's error in a line that is fit to show."""
    plain = type(error) is OSError or isinstance(error, (PassingError, LastingError))
    reason = str(error) if plain else f"{type(error).__name__}: {error}".removesuffix(": ")
    return _scrub(reason, url, storage)


def as_cause(error: BaseException, url: str, storage: Storage) -> BaseException | None:
    """The error, unless it or another that a traceback prints with it holds a secret."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    text = " ".join(f"{link} {link!r}" for link in chain)
    if redact(url) == url and _scrub(text, url, storage) == text:
        return error
    kinds = [kind for kind in (FileNotFoundError, PermissionError) if isinstance(error, kind)]
    return kinds[0](redact(url)) if kinds else None


def address(url: str, storage: Storage) -> str:
    """What says which object this is, whoever reads it and however often it is signed again.

    For hashing, not for showing. Options count, since they may name the host or the account.
    """
    signed = re.search(r"[?&]([\w-]*signature|sig)=", url, re.I)
    options = sorted((name, text) for name, text, secret in _texts(storage.options) if not secret)
    return repr((unsigned(url) if signed else url, options))


def _scrub(text: str, url: str, storage: Storage) -> str:
    secrets = {*_PASSWORD.findall(url), *_SIGNATURE.findall(url)}
    secrets |= set(map(unquote, secrets))
    for _, value, secret in _texts(storage.options):
        # Parts too: of "Bearer x", and of a connection string.
        parts = (part.partition("=")[2] or part for part in re.split(r"[ ;&]", value))
        secrets |= {value, *(part for part in parts if len(part) >= 16)} if secret else set()
    text = redact(text)
    for each in sorted(secrets, key=len, reverse=True):
        if len(each) >= _MIN_SECRET:
            text = text.replace(each, "...")
    return text


def _texts(value: Any, name: str = "", secret: bool = False) -> Iterator[tuple[str, str, bool]]:
    """Every string in nested options, with its name and whether that suggests a secret."""
    if isinstance(value, str):
        yield name, value, secret
    elif isinstance(value, Mapping):
        for key, member in value.items():
            yield from _texts(member, str(key), secret or bool(_SECRET_NAME.search(str(key))))
    elif isinstance(value, (list, tuple)):
        for member in value:
            yield from _texts(member, name, secret)
