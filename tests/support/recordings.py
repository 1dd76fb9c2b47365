"""Videos whose frames show their own numbers, and sounds that differ all along."""

import io
import struct
from fractions import Fraction
from functools import cache

import av
import numpy as np

BITS, WIDTH, HEIGHT = 12, 96, 64
RATE = 25
QUIET = {"libx265": {"x265-params": "log-level=none:pools=none:frame-threads=1"}}


def picture(number, noise=0, width=WIDTH, height=HEIGHT):
    """Its upper half is the number's bits. A red square at the lower left tells the way up."""
    pixels = np.full((height, width, 3), 128, np.uint8)
    bits = np.array([number >> bit & 1 for bit in range(BITS)], np.uint8)
    pixels[: height // 2] = (255 * bits)[np.arange(width) * BITS // width, None]
    if noise:
        shape = height - height // 2, width, 1
        pixels[height // 2 :] = np.random.default_rng(number).integers(0, noise, shape)
    pixels[-height // 4 :, : width // 4] = 220, 30, 30
    return pixels


def numbers_of(frames):
    height, width = frames.shape[1:3]
    middles = ((np.arange(BITS) + 0.5) * width / BITS).astype(int)
    return ((frames[:, height // 4, middles, 1] > 128) @ (1 << np.arange(BITS))).tolist()


@cache
def video_bytes(
    times=tuple(n / RATE for n in range(60)),
    format="mp4",
    codec="libx264",
    gop=12,
    b_frames=3,
    rate=RATE,
    noise=0,
    sound=None,
    matrix=None,
    muxing=(),
    **options,
):
    """Frame n is shown at `times[n]`. `sound` names a codec, and `matrix` is (a, b, c, d)."""
    muxing = {"max_interleave_delta": "0", **dict(muxing)}  # The sound is encoded first.
    with av.open(file := _Seekable(), "w", format, container_options=muxing) as container:
        params = {name.replace("_", "-"): value for name, value in options.items()}
        tuning = {"libx264": {"preset": "veryfast", "sc_threshold": "0", "b_strategy": "0"}}
        tuning["libvpx-vp9"] = tuning["libvpx"] = {"deadline": "realtime", "cpu-used": "8"}
        params = QUIET.get(codec, {}) | tuning.get(codec, {}) | params
        stream = container.add_stream(codec, rate=rate, options=params)
        stream.width, stream.height, stream.gop_size = WIDTH, HEIGHT, gop
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.max_b_frames, stream.codec_context.thread_count = b_frames, 1
        is_steady = all(abs(time * rate - round(time * rate)) < 1e-6 for time in times)
        base = 1 / Fraction(rate) if is_steady else Fraction(1, 1000)
        stream.codec_context.time_base = base
        if sound is not None:
            _add_sound(container, sound, tone(times[-1] + 1 / rate, 48_000), 48_000)
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(picture(number, noise), "rgb24")
            frame.pts, frame.time_base = round(time / base), base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    data = file.getvalue()
    if matrix is not None:
        a, b, c, d = (round(value * 65536) for value in matrix)
        at = data.rindex(b"tkhd") + 44
        data = data[:at] + struct.pack(">5i", a, b, 0, c, d) + data[at + 20 :]
    return data


def steady(count, start=0.0, rate=RATE):
    return tuple(float(start + number / rate) for number in range(count))


def index_first(data, folder):
    """The same MP4, as `-movflags faststart` writes it."""
    path, options = folder / "moved.mp4", {"movflags": "faststart"}
    with av.open(io.BytesIO(data)) as old, av.open(path, "w", options=options) as new:
        streams = [new.add_stream_from_template(stream) for stream in old.streams]
        for packet in old.demux():
            if packet.size:
                packet.stream = streams[packet.stream_index]
                new.mux(packet)
    moved = path.read_bytes()
    path.unlink()
    return moved


def copied(parts, format, keep=lambda packet: True):
    """As `ffmpeg -c copy` joins or trims. A part is bytes, and the seconds to move it by."""
    with av.open(file := _Seekable(), "w", format) as new:
        streams, latest = None, {}
        for data, shift in parts:
            with av.open(io.BytesIO(data)) as old:
                streams = streams or [new.add_stream_from_template(each) for each in old.streams]
                for packet in filter(keep, (each for each in old.demux() if each.size)):
                    ticks, number = round(shift / packet.time_base), packet.stream_index
                    packet.dts = max(packet.dts + ticks, latest.get(number, -1e18) + 1)
                    packet.pts, latest[number] = max(packet.pts + ticks, packet.dts), packet.dts
                    packet.stream = streams[number]
                    new.mux(packet)
    return file.getvalue()


def tone(seconds, rate, channels=1):
    """A rising tone, so that a span in the wrong place is unlike the right one."""
    time = np.arange(round(seconds * rate)) / rate
    waves = [0.4 * np.sin(2 * np.pi * (200 * n + 7 * time) * time) for n in range(1, channels + 1)]
    return np.stack(waves, axis=1).astype(np.float32)


@cache
def sound_bytes(format, codec, seconds=12, rate=48_000, channels=1):
    with av.open(file := _Seekable(), "w", format) as container:
        _add_sound(container, codec, tone(seconds, rate, channels), rate)
    return file.getvalue()


def _add_sound(container, codec, samples, rate):
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[samples.shape[1]]
    stream = container.add_stream(codec, rate=rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    container.mux(stream.encode(frame) + stream.encode())


class _Seekable(io.BytesIO):
    def close(self):
        """The bytes are read after the container has closed."""
