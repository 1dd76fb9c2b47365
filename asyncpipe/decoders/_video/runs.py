"""Decodes a run of packets into the frames that are wanted from it."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from asyncpipe.decoders._clips.container import damaged
from asyncpipe.decoders._video.plan import PacketRun, is_in_order, run_of
from asyncpipe.decoders._video.track import Track

# Each of their packets gives one frame. With others, a packet may only repeat the frame before it.
_FRAME_FOR_PACKET = {"h264", "hevc", "av1", "vp9"}
_MAX_PIXELS = 1 << 27  # Above 16K.
_MAX_REPEATS = 2


class _FalseKeyframeError(Exception):
    """The run's first frame refers to earlier ones, as with intra refresh."""


class RunDecoder:
    def __init__(self, track: Track) -> None:
        self._track = track
        self._decoder = decoder = track.stream.codec_context
        codec = decoder.codec.canonical_name
        self._exact = track.file.seeks and codec in _FRAME_FOR_PACKET
        self._skips = track.file.seeks and _can_skip(codec, decoder.extradata)
        # H.264 marks its damaged frames, and would take a harmless oddity after a seek for damage.
        checks = {} if codec == "h264" else {"err_detect": "explode"}
        decoder.options = {"max_pixels": str(_MAX_PIXELS), **checks}

    def frames(self, run: PacketRun) -> Iterator[tuple[int, Any]]:
        """The stamp and the frame, for each of `run.wanted`."""
        back = 1
        while True:
            try:
                yield from self._wanted(run)
                return
            except _FalseKeyframeError:
                run, back = self._from_earlier(run, back), 4 * back

    def _wanted(self, run: PacketRun) -> Iterator[tuple[int, Any]]:
        stamps, wanted, done = run.stamps, run.wanted, 0
        previous: tuple[int, Any] | None = None
        for place, frame in self._decoded(run):
            if stamps[place] < stamps[0]:  # It refers to the frames before the keyframe.
                continue
            if previous is None and place not in run.hidden and self._is_false(run, place, frame):
                raise _FalseKeyframeError
            if frame.is_corrupt:
                raise damaged("a frame could be decoded only in part")
            while done < len(wanted) and stamps[wanted[done]] < stamps[place]:
                yield self._repeated(previous)
                done += 1
            previous = stamps[place], frame
            while done < len(wanted) and wanted[done] == place:
                yield previous
                done += 1
            if done == len(wanted):
                return
        if previous is None:
            raise _FalseKeyframeError
        if sum(stamp > previous[0] for stamp in stamps[: run.needed]) > _MAX_REPEATS:
            raise damaged("some of its frames are missing")
        for _ in wanted[done:]:
            yield self._repeated(previous)

    def _repeated(self, previous: tuple[int, Any] | None) -> tuple[int, Any]:
        if previous is None or self._exact:
            raise damaged("a frame that it lists can't be decoded")
        return previous

    def _is_false(self, run: PacketRun, place: int, frame: Any) -> bool:
        """Whether the first frame that came out shows that decoding began too late."""
        if run.is_first:
            return False
        return bool(frame.is_corrupt or (0 not in run.hidden and (place or frame.pict_type != 1)))

    def _decoded(self, run: PacketRun) -> Iterator[tuple[int, Any]]:
        """Each frame that comes out, and its place in the run."""
        decoder, stamps, wanted = self._decoder, run.stamps, set(run.wanted)
        # Then the frames come out in their true order, and take the stamps one after another.
        counted = is_in_order(stamps) and (self._exact or decoder.has_b_frames)
        in_turn = (place for place in range(len(stamps)) if place not in run.hidden)
        packets = islice(self._track.packets(run.key), len(stamps))
        if decoder.is_open:
            decoder.flush_buffers()
        for place, packet in enumerate(chain(packets, [None])):
            if packet is not None:
                packet.pts = place  # Which the decoder hands on to the packet's frame.
                if self._skips:
                    decoder.skip_frame = "DEFAULT" if counted or place in wanted else "NONREF"
            for frame in decoder.decode(packet):
                found = next(in_turn, None) if counted else frame.pts
                if found is not None:
                    yield found, frame

    def _from_earlier(self, run: PacketRun, frames: int) -> PacketRun:
        """The same run, from a keyframe that is at least so many frames earlier."""
        if run.is_first:
            raise damaged("none of its first frames can be decoded")
        stamps = [run.stamps[place] for place in run.wanted]
        window = self._track.window(run.stamps[0], stamps[-1], before=frames)
        key = window.key_for(window.shown[max(0, window.on_show(run.stamps[0]) - frames)])
        places = [window.shown[window.on_show(stamp)] for stamp in stamps]
        earlier = run_of(self._track, window, key, places)
        return earlier if earlier.key != run.key else run_of(self._track, window, 0, places)


def _can_skip(codec: str, header: bytes | None) -> bool:
    """Whether no frame needs those that FFmpeg takes for unreferenced."""
    if codec == "hevc":  # With several temporal layers, a higher one may refer to them.
        return header is not None and len(header) > 21 and header[21] >> 3 & 7 == 1
    return codec == "h264"
