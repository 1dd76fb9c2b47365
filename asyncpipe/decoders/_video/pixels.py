"""Turns decoded frames into upright RGB, scaled in the same step."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError

Size: TypeAlias = int | tuple[int, int] | None


class Converter:
    """Every frame gets the size and the orientation of the clip's first."""

    def __init__(self, first: Any, stream: Any, size: Size) -> None:
        self._scaler = need("av.video.reformatter", "Decoding video").VideoReformatter()
        self._transposes, self._down, self._across = _orientation(first)
        height, width = first.height, first.width
        if isinstance(size, int):
            stretch = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio
            width *= float(stretch or 1)
            scale = size / min(height, width)
            height, width = max(1, round(height * scale)), max(1, round(width * scale))
        elif size is not None:
            height, width = size[::-1] if self._transposes else size
        self._stored = height, width
        self.shape = (width, height, 3) if self._transposes else (height, width, 3)

    def __call__(self, frame: Any) -> npt.NDArray[np.uint8]:
        height, width = self._stored
        scaled = self._scaler.reformat(frame, width, height, "rgb24", threads=1)
        pixels: npt.NDArray[np.uint8] = scaled.to_ndarray()
        return (pixels.swapaxes(0, 1) if self._transposes else pixels)[
            :: self._down, :: self._across
        ]


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """Whether to swap its axes, and then the direction of its rows and of its columns."""
    # Not `frame.side_data`, whose cycle would keep the frame until the next garbage collection.
    sides = need("av.sidedata.sidedata", "Decoding video").SideDataContainer(frame)
    if (matrix := sides.get("DISPLAYMATRIX")) is None:
        return False, 1, 1
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    straight, swapped = abs(a) + abs(d), abs(b) + abs(c)
    if min(straight, swapped) > max(straight, swapped) / 50:
        raise FormatError(
            f"It is to be shown at an angle of {frame.rotation} degrees, and only quarter turns "
            "are supported. Encode it again, upright."
        )
    down, across = (b, c) if swapped > straight else (d, a)
    return swapped > straight, -1 if down < 0 else 1, -1 if across < 0 else 1
