"""Keeps a Hub token that no header can carry from huggingface_hub, whose error would quote it."""

import copy
from collections.abc import Mapping
from typing import Any

from asyncpipe.storage.faults import PermanentError

BAD_TOKEN = "the Hub's token in ap.Storage has a space, a line break or another stray character"


def with_trimmed_token(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """A token that was read from a file ends in a line break. A chain nests the Hub's options."""
    trimmed: Any = copy.copy(options) if isinstance(options, dict) else dict(options)
    if isinstance(token := options.get("token"), str):
        trimmed["token"] = token = token.strip().removeprefix("\ufeff")
        if not (token.isascii() and token.isprintable()):
            raise PermanentError(BAD_TOKEN)
    for key in ("hf", "target_options"):
        if isinstance(options.get(key), Mapping):
            trimmed[key] = with_trimmed_token(options[key])
    return trimmed  # type: ignore[no-any-return]
