"""Opens a recording with PyAV, and refuses one that is cut, which FFmpeg reads as a shorter one."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from asyncpipe.decoders._clips.source import Source
from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError
from asyncpipe.formats.signatures import SIGNATURE_BYTES, wrong_kind
from asyncpipe.storage.sparse import NotFetchedError

# Not playlists, such as HLS, with which a file could make FFmpeg open others.
_FORMATS = (
    "mov,matroska,avi,flv,mpegts,mpeg,mpegvideo,m4v,h264,hevc,obu,ivf,asf,ogg,mxf,nut,dv,"
    "yuv4mpegpipe,gif,apng,aac,ac3,eac3"
)
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# An MP4's index says all that FFmpeg would otherwise learn by parsing and decoding.
_MP4_OPTIONS = {"fflags": "+noparse+nofillin", "codec_whitelist": "none", "probesize": "32"}
_MP4 = re.compile(rb"\0.{3}(?:ftyp(?!avi[fs]|he[iv]|m[is]f1)|moov|wide|free|skip)|.{4}mdat", re.S)
_EDITS = re.compile(rb"edts.{4}elst([\0\1])\0\0\0(.{4})", re.S)
_BOX = re.compile(rb"[a-z]{4}")
_MATROSKA, _SEGMENT = b"\x1aE\xdf\xa3", b"\x18S\x80g"


class NoTrackError(FormatError):
    """The file is valid, and has no stream of the kind that was asked for."""


class Opened(NamedTuple):
    container: Any
    stream: Any  # The first of the kind that was asked for.
    seeks: bool  # Whether an index leads to any time. If not, the whole file is at hand.

    @property
    def is_mp4(self) -> bool:
        return bool(self.container.format.name.startswith("mov"))

    def packets(self) -> Iterator[Any]:
        """From the container's position on. An empty packet would end a decoder's input."""
        # There the mark only says that a counter has jumped, as it does where two were joined.
        trusts_marks = self.container.format.name != "mpegts"
        with closing(self.container.demux(self.stream)) as packets:  # It leaks if it is dropped.
            for packet in packets:
                if trusts_marks and packet.is_corrupt:
                    raise damaged("a frame's data is incomplete")
                if packet.size:
                    yield packet


def is_mp4(head: bytes) -> bool:
    return bool(_MP4.match(head))


def is_matroska(head: bytes) -> bool:
    return head.startswith(_MATROSKA)


@contextmanager
def opened(source: Source, kind: str) -> Iterator[Opened]:
    """`kind` is "video" or "audio"."""
    av = need("av", f"Decoding {'video' if kind == 'video' else 'this audio'}")
    head = source.slice(0, SIGNATURE_BYTES)
    if by_index := is_mp4(head):
        seeks = not _is_spliced(_index_of(source))
    elif seeks := is_matroska(head):
        _check_segment(source, head)
    if not seeks:
        source.require((0, source.size))
        _check_riff(source)
    container = None
    try:
        source.seek(0)
        container = av.open(
            source,
            container_options=_OPTIONS | (_MP4_OPTIONS if by_index else {}),
            format="mov" if by_index else None,
            metadata_errors="replace",
        )
        if by_index and isinstance(source.failure, NotFetchedError):
            source.failure = None  # It has looked at the first packet, and does not need it.
        source.check()
        yield Opened(container, _stream_of(av, container, kind, head), seeks)
    except av.FFmpegError as error:
        source.check()
        cause = None if container else wrong_kind(head, kind, "video", kind)
        raise cause or FormatError(
            f"It is not {kind}, is cut short or damaged, or has a codec that FFmpeg lacks "
            f"({error.strerror}). It starts {head[:16]!r}."
        ) from None
    finally:
        if container is not None:
            container.close()


def damaged(what: str) -> FormatError:
    return FormatError(f"It is cut short or damaged: {what}.")


def _stream_of(av: Any, container: Any, kind: str, head: bytes) -> Any:
    cover = av.stream.Disposition.attached_pic
    streams = [each for each in getattr(container.streams, kind) if not each.disposition & cover]
    if not streams or (head[4:8] == b"ftyp" and not is_mp4(head)):
        if kind == "video" and container.streams.audio:
            raise NoTrackError("It has sound and no video. Decode it with ap.decoders.audio().")
        raise wrong_kind(head, kind, "video", kind) or NoTrackError(f"It has no {kind} track.")
    if streams[0].codec_context is None:
        raise FormatError(f"Its {kind} has a codec that FFmpeg lacks, or is damaged.")
    for other in container.streams:
        if other is not streams[0]:
            other.discard = av.stream.Discard.all
    streams[0].codec_context.thread_count = 1
    return streams[0]


def _index_of(source: Source) -> bytes:
    """An MP4's moov box, once all of its boxes are seen to fit in the file."""
    at, index = 0, b""
    while at + 8 <= source.size:
        header = source.slice(at, at + 16)
        size, name = int.from_bytes(header[:4]), header[4:8]
        size = int.from_bytes(header[8:]) if size == 1 else size or source.size - at
        if size < 8 or not _BOX.fullmatch(name):
            break  # Cameras and phones append data of their own.
        if at + size > source.size and name in (b"moov", b"moof", b"mdat"):
            raise _cut(source, at + size)
        if name == b"moov":
            index = source.slice(at, at + size + 16)
        elif name == b"moof":  # Each fragment has an index of its own, and FFmpeg reads them all.
            source.require((0, source.size))
        at += size
    if not index:
        raise damaged("it has no index (a moov box), as when a recording was not finished")
    return index


def _is_spliced(index: bytes) -> bool:
    """Whether an edit list has several stretches. FFmpeg's index is then out of order."""
    for found in _EDITS.finditer(index):
        width = 8 if found[1] == b"\1" else 4
        rows = range(found.end(), len(index), 2 * width + 4)[: int.from_bytes(found[2])]
        if sum(index[at + width : at + 2 * width] != b"\xff" * width for at in rows) > 1:
            return True
    return False


def _check_segment(source: Source, head: bytes) -> None:
    at = head.find(_SEGMENT) + len(_SEGMENT)
    if not len(_SEGMENT) < at < len(head) or not head[at]:
        return
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1  # As a live recording states it.
    size = int.from_bytes(head[at : at + width]) & unknown
    if size != unknown and at + width + size > source.size:
        raise _cut(source, at + width + size)


def _check_riff(source: Source) -> None:
    at = 0
    while (header := source.slice(at, at + 8))[:4] == b"RIFF":
        if (size := int.from_bytes(header[4:], "little")) in (0, 2**32 - 1):
            return  # It was written to a pipe.
        if (at := at + 8 + size) > source.size:
            raise _cut(source, at)


def _cut(source: Source, stated: int) -> FormatError:
    return FormatError(
        f"It is cut short at byte {source.size}: its header says that it ends at byte {stated}."
    )
