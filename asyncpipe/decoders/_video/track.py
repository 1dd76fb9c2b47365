"""Which frames a video has, and when, from its packets alone. A header's count may be wrong.

A stamp is a frame's presentation time, in the stream's time base. A packet's place in the file is
its place in the order of decoding, which with B-frames is not the order of showing.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate, chain, dropwhile, pairwise
from typing import Any

from asyncpipe.decoders._clips.container import Opened, damaged, opened
from asyncpipe.decoders._clips.source import Source

MAX_REORDERING = 16  # The most frames that are decoded before another and shown after it.
_FAR = 1 << 52


@dataclass
class PacketWindow:
    """Consecutive packets, from a keyframe on."""

    stamps: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)  # The keyframes' places in `stamps`.
    hidden: set[int] = field(default_factory=set)  # Those that an edit list leaves out.
    ranges: list[tuple[int, int]] = field(default_factory=list)  # Each packet's bytes.
    is_first: bool = False
    is_last: bool = False
    shown: list[int] = field(default_factory=list)  # The places of its frames, in order of time.
    times: list[int] = field(default_factory=list)  # Their stamps.

    def add(self, packet: Any) -> None:
        if packet.is_keyframe:
            self.keys.append(len(self.stamps))
        if packet.is_discard:
            self.hidden.add(len(self.stamps))
        self.stamps.append(packet.pts)
        self.ranges.append((at := packet.pos or 0, at + packet.size))

    def sort(self) -> None:
        """What is shown before the first keyframe refers to packets outside the window."""
        stamps, hidden = self.stamps, self.hidden
        whole = (at for at, stamp in enumerate(stamps) if stamp >= stamps[0] and at not in hidden)
        self.shown = sorted(whole, key=stamps.__getitem__)
        self.times = [stamps[at] for at in self.shown]

    def on_show(self, time: float) -> int:
        """That frame's place in `shown`."""
        return max(0, bisect_right(self.times, time) - 1)

    def covers(self, low: float, high: float, before: int) -> bool:
        later = len(self.times) - bisect_right(self.times, high)
        begins = self.is_first or bisect_right(self.times, low) > before
        return begins and (self.is_last or later > MAX_REORDERING)

    def key_for(self, place: int) -> int:
        """The keyframe to decode it from. A frame may come after one and be shown before it."""
        at = bisect_right(self.keys, place) - 1
        is_leading = at > 0 and self.stamps[place] < self.stamps[self.keys[at]]
        return self.keys[at - is_leading]


class Track:
    """A video stream whose container has an index, so only the packets that matter are read."""

    def __init__(self, file: Opened) -> None:
        self.file, self.stream = file, file.stream
        self.read: list[tuple[int, int]] = []  # The bytes of the packets that a seek passed.
        self._windows: list[PacketWindow] = []
        self._first_key: int | None = None

    def window(self, low: float, high: float, before: int = 0) -> PacketWindow:
        """With the frames on show from `low` to `high`, and so many before those."""
        for window in self._windows:
            if window.covers(low, high, before):
                return window
        for packets, is_first in self._seeks(low):
            window = self._read(packets, low, high, is_first)
            if is_first and window.stamps:
                self._first_key = window.stamps[0]
            window.is_first = is_first or window.stamps[:1] == [self._first_key]
            if window.covers(low, high, before):
                break
        if not window.shown:
            raise damaged("it has no frame that can be decoded")
        self._windows = [window, *self._windows[:3]]
        return window

    def name_of(self, window: PacketWindow, key: int) -> int:
        """What `packets` knows a keyframe by."""
        return window.stamps[key]

    def packets(self, name: int) -> Iterator[Any]:
        """From that keyframe on."""
        for packets, _ in self._seeks(name):
            for packet in packets:
                self.read.append((at := packet.pos or 0, at + packet.size))
                if packet.is_keyframe and packet.pts >= name:
                    if packet.pts == name:
                        return chain([packet], packets)
                    break
        raise damaged("its index does not lead to its keyframes")

    def _seeks(self, time: float) -> Iterator[tuple[Iterator[Any], bool]]:
        """The packets from ever earlier keyframes, and whether that is the first one.

        An MP4's index holds the times of decoding, so the first seek may land too late.
        """
        target, step, landed = int(max(-_FAR, min(time, _FAR))), 1, None
        while True:
            entries = self.stream.index_entries
            start = entries[0].timestamp if len(entries) else 0
            self.file.container.seek(max(target, start), stream=self.stream)
            packets = dropwhile(lambda each: not each.is_keyframe, self._timed())
            first = next(packets, None)
            if target <= start:
                yield chain([] if first is None else [first], packets), True
                return
            if first is not None and first.pts != landed:
                landed = first.pts
                target = min(target, first.pts if first.dts is None else first.dts)
                yield chain([first], packets), False
            elif first is None and len(entries):
                target = min(target, entries[len(entries) - 1].timestamp)
            target, step = target - step, 4 * step

    def _timed(self) -> Iterator[Any]:
        for packet in self.file.packets():
            if packet.pts is None:
                raise damaged("a frame has no time")
            yield packet

    @staticmethod
    def _read(packets: Iterator[Any], low: float, high: float, is_first: bool) -> PacketWindow:
        window, later = PacketWindow(is_first=is_first), 0
        for packet in packets:
            window.add(packet)
            if window.stamps[0] > low and not is_first:
                break
            later += packet.pts > high and packet.pts >= window.stamps[0] and not packet.is_discard
            if later > MAX_REORDERING:
                break
        else:
            window.is_last = True
        window.sort()
        return window


class ScannedTrack(Track):
    """For any other container. It is read once for the stamps, and again for the packets."""

    def __init__(self, file: Opened, source: Source, stack: ExitStack) -> None:
        super().__init__(file)
        self._source, self._stack = source, stack
        self._left: Iterator[Any] = iter(())
        self._next = math.inf  # The number of the packet that `_left` gives next.
        window, decoded_at = PacketWindow(is_first=True, is_last=True), []
        for packet in self._from_the_start(file):
            window.add(packet)
            decoded_at.append(packet.dts)
        if not window.stamps:
            raise damaged("it has no frame that can be decoded")
        goes_on = all(a < b for a, b in pairwise(at for at in decoded_at if at is not None))
        # An AVI has only the times of decoding, and FFmpeg guesses the others.
        is_timed = file.container.format.name != "avi" and None not in window.stamps
        if is_timed and file.is_mp4:
            self._close_splices(window)
        elif not (is_timed and goes_on):
            window.stamps = self._paced(decoded_at)
            if self.stream.codec_context.has_b_frames:  # A keyframe's place is then not its time.
                del window.keys[1:]
        window.sort()
        self._all = window

    def window(self, low: float, high: float, before: int = 0) -> PacketWindow:
        return self._all

    def name_of(self, window: PacketWindow, key: int) -> int:
        return key

    def packets(self, name: int) -> Iterator[Any]:
        if name < self._next:
            again = self._stack.enter_context(opened(self._source, "video"))
            self._left, self._next = self._from_the_start(again), 0
        for packet in self._left:
            self._next += 1
            if self._next > name:
                yield packet

    @staticmethod
    def _from_the_start(file: Opened) -> Iterator[Any]:
        return dropwhile(lambda each: not each.is_keyframe, file.packets())

    @property
    def _usual_gap(self) -> int:
        rate = self.stream.guessed_rate or self.stream.average_rate or 25
        return max(1, round(1 / float(rate * self.stream.time_base)))

    def _close_splices(self, window: PacketWindow) -> None:
        """With B-frames, FFmpeg starts each stretch of an edit list a few frames early or late."""
        stamps, end = window.stamps, None
        starts = [b for a, b in pairwise(window.keys) if stamps[b] <= max(stamps[a:b])]
        for start, stop in pairwise([0, *starts, len(stamps)]):
            if shown := [stamps[at] for at in range(start, stop) if at not in window.hidden]:
                shift = 0 if end is None else end + self._usual_gap - min(shown)
                shift *= shift >= -MAX_REORDERING * self._usual_gap  # Or the list has a pause.
                stamps[start:stop] = [stamp + shift for stamp in stamps[start:stop]]
                end = max(shown) + shift

    def _paced(self, decoded_at: list[int | None]) -> list[int]:
        """Rising stamps, with the usual gap wherever the file gives none or goes back in time."""
        usual = self._usual_gap
        gaps = (0 if a is None or b is None else b - a for a, b in pairwise(decoded_at))
        return list(accumulate((gap if gap > 0 else usual for gap in gaps), initial=0))


def open_track(source: Source, stack: ExitStack) -> Track:
    file = stack.enter_context(opened(source, "video"))
    if file.is_mp4:
        if not len(entries := file.stream.index_entries):
            raise damaged("it has no frames")
        if (last := entries[len(entries) - 1]).pos + last.size > source.size:
            raise damaged(f"it ends at byte {source.size}, before its last frame")
    return Track(file) if file.seeks else ScannedTrack(file, source, stack)
