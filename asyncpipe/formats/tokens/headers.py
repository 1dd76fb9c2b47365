"""Where a file's tokens lie and what type they have, from its first bytes and its size."""

import io
import math
import re
import struct
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.errors import FormatError
from asyncpipe.formats.signatures import identify

HEAD_BYTES = 4096
RAW, NUMPY = "a raw array", "a NumPy array"
IS_TEXT = "It is text. Leave it out, or tokenize it and use write_tokens()."

_LLM_C = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER = 1024
_LLM_C_MAGICS = range(20240101, 20260000)  # They are dates, for its other files too.
_NPY = b"\x93NUMPY"
_FOREIGN = {
    b"MMIDIDX": "a Megatron .idx. If the pair's names are swapped, swap them back",
    b"LITPKDS": "a packed dataset of Lit-GPT. Convert it with write_tokens()",
    b"\x89HDF\r\n": "HDF5 data. Convert it with write_tokens()",
    b"ARROW1": "Arrow data. Convert it with write_tokens()",
    b"\x04\x22\x4d\x18": "compressed by LZ4. Decompress it first",
}
# Any bytes may be tokens, so only the signatures that won't come about by chance count.
_SURE_KINDS = {"pointer", "dvc", "error", "html", "parquet", "tar"}
_OWN_PHRASES = {
    "compressed": "compressed, and so has no random access. Decompress it first",
    "zip": "a zip, such as an .npz or a file of torch.save. Save the tokens with numpy.save",
    "pickle": "a pickle, which is never loaded. Save the tokens with numpy.save",
}
# Fewer characters than this could be tokens by chance. The head may end within one.
_TEXT = re.compile(r"[^\x00-\x08\x0b-\x0c\x0e-\x1f\x7f\ufffd]{256,}\ufffd?")
_CUT = "It is cut or damaged: fetch or write it again."


class TokenArray(NamedTuple):
    kind: str  # Completes "It is ...".
    dtype: np.dtype[Any]
    offset: int  # In bytes.
    tokens: int
    row: int | None = None  # The length of each row, if it has two dimensions.


def integer_dtype(value: Any) -> str:
    """A user's `dtype=`, which may be torch's, as text."""
    try:
        is_torch = type(value).__module__ == "torch"
        dtype = np.dtype(str(value).removeprefix("torch.") if is_torch else value)
    except (TypeError, ValueError):
        raise TypeError(f'dtype must be one such as "uint16", not {value!r}.') from None
    if dtype.kind not in "iu":
        raise ValueError(
            f'Tokens are integers, so dtype must be one such as "uint16", not {dtype}.'
        )
    return str(dtype)


def has_header(head: bytes) -> bool:
    return head.startswith(_NPY) or int.from_bytes(head[:4], "little") in _LLM_C


def token_array(head: bytes, tail: bytes, size: int, given: np.dtype[Any] | None) -> TokenArray:
    """For a file without an .idx. `given` is the user's dtype."""
    if not has_header(head):
        return _raw(head, tail, size, given)
    array = _npy(head) if head.startswith(_NPY) else _llm_c(head)
    check_dtype(array.dtype, given)
    if size != (expected := array.offset + array.tokens * array.dtype.itemsize):
        raise FormatError(
            f"Its header promises {array.tokens:,} tokens in {expected:,} bytes, but it has "
            f"{size:,}. {_CUT}"
        )
    return array


def check_dtype(stored: np.dtype[Any], given: np.dtype[Any] | None) -> None:
    if stored.kind not in "iu":
        raise FormatError(
            f"It holds {stored.name}, and tokens are integers. If these are tokens, save them "
            "with an integer dtype."
        )
    if given is not None and given.name != stored.name:
        raise FormatError(
            f"Its header says {stored.name}, but dtype= says {given.name}. Leave dtype= out: it is "
            "how raw files are stored, and tokens always come out as int64."
        )


def refuse_other_kinds(head: bytes) -> None:
    """Raises if it is sure to be something else than tokens."""
    kind, phrase = identify(head)
    if kind not in _SURE_KINDS:
        kind = "zip" if head.startswith(b"PK\x03\x04") else kind
        foreign = (text for magic, text in _FOREIGN.items() if head.startswith(magic))
        phrase = next(foreign, _OWN_PHRASES.get(kind or ""))
    if phrase is not None:
        raise FormatError(f"It is {phrase}.")


def _llm_c(head: bytes) -> TokenArray:
    if len(head) < _LLM_C_HEADER:
        raise FormatError(f"It ends within llm.c's header. {_CUT}")
    magic, _, count = struct.unpack_from("<iiI", head)
    return TokenArray("a shard of llm.c", np.dtype(_LLM_C[magic]), _LLM_C_HEADER, count)


def _npy(head: bytes) -> TokenArray:
    file, npy = io.BytesIO(head), np.lib.format
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, by_column, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, TokenError):
        raise FormatError(f"Its header is not that of an array of integers. {_CUT}") from None
    if len(shape) not in (1, 2) or min(shape) < 0:
        raise FormatError(
            f"Its array has the shape {shape}. Save the tokens in one dimension, or in two with a "
            "document in each row."
        )
    row = shape[1] if len(shape) == 2 else None
    if by_column and row is not None and min(shape) > 1:
        raise FormatError(
            "Its array is in Fortran order, so no row's tokens lie together. Save "
            "numpy.ascontiguousarray() of it."
        )
    return TokenArray(NUMPY, dtype, file.tell(), math.prod(shape), row)


def _raw(head: bytes, tail: bytes, size: int, given: np.dtype[Any] | None) -> TokenArray:
    if not size:
        raise FormatError("It is empty. Fetch or write it again, or leave it out.")
    if tail.endswith(b".") or identify(head)[0] != "pickle":  # Two tokens may begin as one does.
        refuse_other_kinds(head)
    magic, version = struct.unpack_from("<ii", head.ljust(8, b"\0"))
    if magic in _LLM_C_MAGICS and 0 < version < 16 and head[512:1024] == bytes(512):
        raise FormatError(
            "It is a model, a tokenizer or an evaluation set of llm.c. Name only the token shards."
        )
    # Text is tokens only for a model of bytes.
    if (given is None or given.itemsize > 1) and _TEXT.fullmatch(head.decode(errors="replace")):
        raise FormatError(IS_TEXT)
    if given is None:
        raise FormatError(
            "It has no header, and no .idx beside it. If it is Megatron's, put its .idx there. If "
            'it is a raw array, say how it is stored, as in dtype="uint16".'
        )
    if size % given.itemsize:
        raise FormatError(
            f"Its {size:,} bytes are not a whole number of {given.name}s. Check dtype=, and that "
            "the file is whole."
        )
    if (first := np.frombuffer(head, given, len(head) // given.itemsize)).min(initial=0) < -100:
        raise FormatError(
            f"Read as {given.name}, it holds {first.min()}, which is no token. Check dtype=."
        )
    return TokenArray(RAW, given, 0, size // given.itemsize)
