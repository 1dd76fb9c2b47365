"""Identifies a file by its first bytes, so that an error can say what it really is."""

import re

from asyncpipe.errors import FormatError

SIGNATURE_BYTES = 1024

_AGAIN = "Check the link and your access to it, and fetch it again"
_ARCHIVE = "Use read_archive()"
_DECODE = "Use read_bytes().decode()"
_OWN = "Read it with read_bytes() and a function of your own"
_TO_IMAGE = "Convert it to JPEG or PNG, or pass your own decoder"
_TO_AUDIO = "Convert it to FLAC, or pass your own decoder"
_TO_MP4 = "Convert it to MP4, or pass your own decoder"
_TO_CSV, _TO_PARQUET = "Save it as CSV", "Save it as Parquet"
_PROLOG = rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?"


def _unsupported(what: str, way_out: str) -> str:
    return f"{what}, which asyncpipe does not support. {way_out}"


# Binary formats that no reader or decoder takes, as (pattern, what it is, advice).
_UNSUPPORTED = [
    (rb"\x00.{3}ftyp(?:he[iv][cxms]|m[is]f1)", "a HEIC image", _TO_IMAGE),
    (rb"\xff\x0a.*[\x00-\x08]|\x00\x00\x00\x0cJXL ", "a JPEG XL image", _TO_IMAGE),
    (rb"v/1\x01", "an OpenEXR image", _TO_IMAGE),
    (rb".{128}DICM\x02\x00", "a DICOM image", _TO_IMAGE),
    (rb"#!AMR(?:-WB)?\n", "AMR audio", _TO_AUDIO),
    (rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", "Windows Media video or audio", _TO_MP4),
    (rb"\x06\x0e\x2b\x34\x02\x05\x01\x01", "MXF video", _TO_MP4),
    (rb"\x00\x00\x01\xb3", "bare MPEG video", _TO_MP4),
    (rb"\x0b\x77.*[\x00-\x08]", "AC-3 audio", _TO_AUDIO),
    (rb"wvpk.{3}\x00", "WavPack audio", _TO_AUDIO),
    (rb"MAC .[\x0f\x10]", "APE audio", _TO_AUDIO),
    (rb"ajkg[\x01-\x03]", "Shorten audio", _TO_AUDIO),
    (rb"Rar!\x1a\x07", "a RAR archive", "Unpack it first"),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", "Unpack it first"),
    (rb"\x04\x22\x4d\x18", "compressed by LZ4", "Decompress it first"),
    (rb"LZIP\x01", "compressed by lzip", "Decompress it first"),
    (rb"\x1f\x9d", "compressed by `compress`", "Decompress it first"),
    (rb"\xd0\xcf\x11\xe0\xa1\xb1", "an .xls spreadsheet or another Office document", _TO_CSV),
    (rb"\x89HDF\r\n|MATLAB \d\.\d MAT-file", "HDF5 or MATLAB data", _OWN),
    (rb"Obj\x01", "Avro data", _TO_PARQUET),
    (rb"SQLite format 3\x00", "an SQLite database", "Export it as CSV"),
]
# Each row is (kind, pattern, phrase for the error), and the first match wins. A pattern must be
# strict enough that ordinary text which happens to start the same way does not match.
_TEXTS: list[tuple[str, bytes, str]] = [
    (
        "pointer",
        rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n(?:oid |ext-)",
        "a Git LFS pointer, and not the file itself. Run `git lfs pull` in its repository, or "
        "use the link that downloads it (on Hugging Face, /resolve/ in place of /raw/)",
    ),
    (
        "pointer",
        rb"(?:(?:\.\./)*\.git)?/annex/objects/(?:\w+/\w+/)?[A-Z0-9_]+-\S+\s*\Z",
        "a git-annex pointer, and not the file itself. Run `git annex get` or `datalad get`",
    ),
    (
        "dvc",
        rb"outs:\r?\n- (?:md5|hash|etag): ",
        "a DVC pointer, and not the data itself. Run `dvc pull`, and read the file that it names",
    ),
    (
        "error",
        _PROLOG + rb"<Error>\s*<Code>(?P<code>\w+)</Code>",
        f"a store's error message ({{code}}), saved in the file's place. {_AGAIN}",
    ),
    (
        "html",
        _PROLOG + rb"(?:<!--(?:(?!-->).)*-->\s*)*(?i:<!doctype\s+html|<html(?=[\s>])|<head(?=>))"
        rb"[^>]*(?:>\s*<|>[^\n]*\s*\Z|\Z|>.*(?i:</html>))",
        f"an HTML page, such as a sign-in, preview or error page, in the file's place. {_AGAIN}",
    ),
    ("other", rb"%PDF-\d\.\d\s+(?:%|\d+ \d+ obj|\Z)", _unsupported("a PDF", _OWN)),
]
_CONTROLS = bytes([*range(9), *range(14, 32)])
_BINARIES: list[tuple[str, bytes, str]] = [
    ("parquet", rb"PAR1\x15", "Parquet. Use read_parquet()"),
    ("arrow", rb"ARROW1\x00\x00|\xff{4}.{3}\x00.\x00{3}", "Arrow (Feather) data. Use read_arrow()"),
    (
        "zip",
        rb"PK\x03\x04.{26}(?:\[Content_Types\]\.xml|_rels/|docProps/|xl/|mimetypeapplication/vnd)",
        _unsupported("a spreadsheet or another Office document", _TO_CSV),
    ),
    ("zip", rb"PK\x03\x04.{26}[^/]*/data\.pkl", _unsupported("a file of torch.save", _OWN)),
    ("zip", rb"PK(?:\x03\x04|\x05\x06)", f"a zip. {_ARCHIVE}"),
    ("tar", rb".{257}ustar(?:\x0000|  \x00)", f"a tar. {_ARCHIVE}, or read_tar() for WebDataset"),
    ("image", rb"\xff\xd8\xff", f"a JPEG image. {_DECODE}"),
    ("image", rb"\x89PNG\r\n", f"a PNG image. {_DECODE}"),
    ("image", rb"GIF8[79]a.{0,7}[\x00-\x08]", f"a GIF image. {_DECODE}"),
    ("image", rb"II[*+]\x00|MM\x00[*+]", f"a TIFF image. {_DECODE}"),
    ("image", rb"RIFF.{4}WEBP", f"a WebP image. {_DECODE}"),
    ("image", rb"BM.{4}\x00{4}.{3}\x00", f"a BMP image. {_DECODE}"),
    ("image", rb"\x00.{3}ftyp(?:avi[fs]|m[is]f1.{4}(?:.{4}){,3}avif)", f"an AVIF image. {_DECODE}"),
    ("image", rb"\x00\x00\x00\x0cjP  |\xff\x4f\xff\x51\x00", f"a JPEG 2000 image. {_DECODE}"),
    ("image", rb"8BPS\x00", f"a Photoshop image. {_DECODE}"),
    ("audio", rb"(?:RIFF|RIFX|RF64).{4}WAVE", f"WAV audio. {_DECODE}"),
    ("audio", rb"FORM.{4}AIF[FC]", f"AIFF audio. {_DECODE}"),
    ("audio", rb"fLaC[\x00\x80]", f"FLAC audio. {_DECODE}"),
    ("audio", rb"OggS\x00", f"Ogg audio. {_DECODE}"),
    ("audio", rb"ID3[\x02-\x04]\x00", f"MP3 audio. {_DECODE}"),
    ("audio", rb"\x00.{3}ftypM4[AB] |\xff[\xf1\xf9].*[\x00-\x08]", f"M4A or AAC audio. {_DECODE}"),
    ("video", rb"\x00.{3}ftyp(?!he[iv]|m[is]f1)", f"MP4 or QuickTime video or audio. {_DECODE}"),
    ("video", rb"\x1aE\xdf\xa3", f"WebM or Matroska video or audio. {_DECODE}"),
    ("video", rb"RIFF.{4}AVI ", f"AVI video. {_DECODE}"),
    ("video", rb"\x00\x00\x01\xba|(?=.*\x00)(?:G.{187}){4}", f"MPEG video. {_DECODE}"),
    ("video", rb"FLV\x01", f"Flash video. {_DECODE}"),
    (
        "compressed",
        rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\x00|BZh\d1AY&SY",
        "still compressed. Decompress it, or end a field's name in .gz, .zst, .xz or .bz2",
    ),
    ("npy", rb"\x93NUMPY", f"a NumPy array. {_DECODE}"),
    ("svg", _PROLOG + rb"(?:<!DOCTYPE svg|<svg\s)", _unsupported("an SVG image", _TO_IMAGE)),
    *(("other", pattern, _unsupported(what, advice)) for pattern, what, advice in _UNSUPPORTED),
    (
        "pickle",
        rb"\x80(?:[\x04\x05]\x95|[\x02\x03][]}(c\x8a])",
        "a pickle. If you trust it, use read_bytes().decode(ap.decoders.pickle())",
    ),
    # It has no magic number. This is a length, its checksum, and the start of a `tf.Example`.
    (
        "tfrecord",
        rb"(?!\x00{4}).{4}\x00{4}(?!\x00{4}).{4}\n.{1,5}\n",
        "TFRecord. Use read_tfrecord()",
    ),
]


def identify(head: bytes) -> tuple[str | None, str | None]:
    """The file's kind and the phrase that describes it, or two Nones if it is not recognised."""
    head = bytes(head[:SIGNATURE_BYTES])
    is_text = head[:1].isascii() and head.translate(None, _CONTROLS) == head
    for kind, pattern, phrase in _TEXTS if is_text else _TEXTS + _BINARIES:
        if found := re.match(pattern, head, re.DOTALL):
            details = {name: text.decode() for name, text in found.groupdict().items()}
            return kind, phrase.format(**details)
    return None, None


def describe(head: bytes, *expected: str) -> str | None:
    """A phrase to complete "It is ...", with advice and no full stop. None if not recognised.

    It is also None for the `expected` kinds, such as "image", so that the error for a damaged JPEG
    does not recommend the decoder that has just failed on it.
    """
    kind, phrase = identify(head)
    return None if kind in expected else phrase


def wrong_kind(data: bytes, wanted: str, *expected: str) -> FormatError | None:
    """A decoder's error for another format. None if it is unknown, or of an `expected` kind."""
    if not len(data):
        return FormatError(f"It is not {wanted}: it is empty.")
    if (cause := describe(data, *expected)) is None:
        return None
    if "not support" in cause:  # Such as HEIC, for which "it is not an image" would be wrong.
        return FormatError(f"It is {cause}.")
    if (
        describe(data, "image", "audio", "video", "npy") is None
    ):  # Drop their advice to call decode().
        cause = f"{cause.partition('. ')[0]}, and needs another decoder"
    return FormatError(f"It is not {wanted}: it starts {bytes(data[:16])!r}. It is {cause}.")


def is_markup(name: str, head: bytes = b"") -> bool:
    """Whether HTML is the intended content: the name says so, or it is a corpus of many pages."""
    if b"<html" in head.lower().partition(b"</html>")[2]:
        return True
    return re.search(r"(?i)(^|\.)([sx]?html?|xml|md)(\.|$)", name) is not None
