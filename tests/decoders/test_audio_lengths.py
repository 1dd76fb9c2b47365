"""A whole sound is decoded whole, whoever wrote it, and a cut one is an error."""

import io
import struct
from functools import cache
from itertools import accumulate, permutations, product

import av
import numpy as np
import pytest
import soundfile
from helpers import plain

import asyncpipe as ap

decode = ap.decoders.audio()
LENGTH = 30_000
JUNK = np.random.default_rng(0).bytes(3000)
PICTURE = b"\xff\xd8\xff\xe2" + JUNK + b"\xff\xfb\x90\xc4" * 9
ID3V1 = b"TAG" + b"title".ljust(125)
ID3V2 = b"ID3\3\0\0\0\0" + bytes(divmod(len(PICTURE), 128)) + PICTURE
LYRICS = b"LYRICSBEGININD0000210000021LYRICS200" + ID3V1


def ape(flags):
    return b"APETAGEX" + struct.pack("<IIII8x", 2000, len(PICTURE) + 32, 1, flags)


ENDINGS = [
    *(bytes(512), b"\xff" * 512, b"\n", b"OK", JUNK, ID3V1, ID3V2, LYRICS),
    ape(5 << 29) + PICTURE + ape(4 << 29) + ID3V1,
    JUNK + ape(0),
]


class Pipe:
    def __init__(self):
        self.write = (file := io.BytesIO()).write
        self.getvalue = file.getvalue


def signal(length=LENGTH, channels=1):
    """Loud and then quiet, so that a guess from the first frame's size is far too short."""
    samples = np.random.default_rng(0).normal(0, 3000, (length, channels)).astype(np.int16)
    samples[length // 5 :] //= 1000
    return samples


@cache
def ffmpeg(form, codec, pipe=False, rate=48_000, channels=1, length=LENGTH, tracks=1, **options):
    file, layout = Pipe() if pipe else io.BytesIO(), ["mono", "stereo"][channels - 1]
    with av.open(file, "w", format=form, options=options) as output:
        streams = [
            output.add_stream(codec, rate, {"strict": "-2"}, layout=layout) for _ in range(tracks)
        ]
        for stream in streams:
            samples = signal(length, channels).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(samples, "s16", layout)
            frame.sample_rate, frame.pts = rate, 0
            output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def copied(data, form, part=slice(None)):
    """As `ffmpeg -c copy` does it."""
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", form) as output:
        stream = output.add_stream_from_template(source.streams.audio[0])
        for packet in [packet for packet in source.demux() if packet.size][part]:
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def reference(data):
    with av.open(io.BytesIO(data)) as file:
        frames = [frame.to_ndarray()[0] for frame in file.decode(audio=0)]
    samples = np.concatenate(frames)
    return samples / 2**15 if samples.dtype == np.int16 else samples


def packets(data):
    with av.open(io.BytesIO(data)) as file:
        return [bytes(packet) for packet in file.demux() if packet.size]


@cache
def libsndfile(form, rate=48_000, channels=1, length=LENGTH, **options):
    soundfile.write(file := io.BytesIO(), signal(length, channels), rate, format=form, **options)
    return file.getvalue()


def vbr(**options):
    return libsndfile("MP3", bitrate_mode="VARIABLE", compression_level=0.2, **options)


def same(data, expected):
    samples = decode(data).samples
    expected = decode(expected).samples if isinstance(expected, bytes) else expected
    assert samples.shape == expected.shape
    assert np.abs(samples - expected).max() < 1e-3


def is_cut(data):
    with pytest.raises(ap.FormatError, match="cut short"):
        decode(data)


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


LOSSLESS = [
    ("wav", "pcm_s16le", {}),
    ("wav", "pcm_s24le", {}),
    ("wav", "pcm_s16le", {"rf64": "always"}),
    ("w64", "pcm_s16le", {}),
    ("aiff", "pcm_s16be", {}),
    ("aiff", "pcm_f32be", {}),
    ("au", "pcm_s16be", {}),
    ("caf", "pcm_s16le", {}),
    ("flac", "flac", {}),
    ("ogg", "flac", {}),
]


@pytest.mark.parametrize(("form", "codec", "options"), LOSSLESS)
def test_what_ffmpeg_writes_to_a_file_or_a_pipe(form, codec, options):
    expected = signal()[:, 0] / 2**15
    same(piped := ffmpeg(form, codec, pipe=True, **options), expected)
    assert len(next(iter(ap.source([piped]).decode(executor="inline"))).samples) == LENGTH
    data = ffmpeg(form, codec, **options)
    for whole in (data, ID3V2 + data, *(data + ending for ending in ENDINGS)):
        same(whole, expected)
    for end in (*range(5, 200, 7), *range(200, len(data), 4999), len(data) - 1):
        with pytest.raises(ap.FormatError):
            decode(data[:end])


@pytest.mark.parametrize("form", ["WAV", "AIFF", "RF64", "W64", "FLAC", "OGG"])
def test_joined_files_are_all_decoded(form):
    data = libsndfile(form)
    same(data * 3, np.tile(decode(data).samples, 3))
    is_cut((data * 2)[:-99])


@pytest.mark.parametrize(
    ("outer", "inner"),
    [(0, 0), (36, 0), (None, 0), (2**32 - 1, 0), (None, 4096), (None, 60_036), (60_044, 60_044),
     (0, None), (36, None), (99_999, None), (0x7FFFF024, 0x7FFFF000), (2**31 + 36, 2**31)],
)  # fmt: skip
def test_a_wav_with_wrong_sizes(outer, inner):
    data = whole = libsndfile("WAV")
    for at, size in ((4, outer), (40, inner)):
        data = data if size is None else patched(data, at, struct.pack("<I", size))
    same(data, whole)


def test_a_wav_without_sound_is_not_filled_with_its_tags():
    data = libsndfile("WAV", length=0) + b"LIST\4\0\0\0INFO"
    assert decode(patched(data, 4, struct.pack("<I", len(data) - 8))).samples.shape == (0,)


@pytest.mark.parametrize("padding", [b"\0", b" ", b""])
def test_chunks_of_odd_size(padding):
    whole = libsndfile("WAV", length=1001, subtype="PCM_U8")
    data = whole[:36] + b"note\3\0\0\0abc" + padding + whole[36:-1] + padding
    for ending in (b"", b"note\xd0\7\0\0" + JUNK[:2000]):
        same(patched(data, 4, struct.pack("<I", len(data + ending) - 8)) + ending, whole)
    is_cut(data[:-2])


def test_a_big_endian_wav_and_a_little_endian_au():
    for data in (libsndfile("WAV", endian="BIG"), libsndfile("AU", endian="LITTLE")):
        same(data, signal()[:, 0] / 2**15)
        is_cut(data[:-2])


@pytest.mark.parametrize("pipe", [False, True])
@pytest.mark.parametrize(
    ("form", "codec", "rate"),
    [
        *(("mp3", "libmp3lame", rate) for rate in (8000, 22_050, 44_100)),
        *(("mp2", "mp2", rate) for rate in (22_050, 44_100)),
        ("wav", "libmp3lame", 44_100),
        ("wav", "mp2", 44_100),
        ("ogg", "libopus", 48_000),
    ],
)
def test_lossy_sound_is_what_ffmpeg_decodes(form, codec, rate, pipe):
    data = ffmpeg(form, codec, pipe, rate)
    same(data, reference(data))
    same(data + ID3V1, data)
    is_cut(data[:-9])


@pytest.mark.parametrize("has_xing", [False, True])
@pytest.mark.parametrize("options", [{}, {"rate": 16_000, "channels": 2}])
def test_tags_and_junk_anywhere_in_an_mp3(has_xing, options, capfd):
    frames = packets(data := vbr(**options))
    if has_xing:
        frames.insert(0, data[: data.index(frames[0])])
    clean = b"".join(frames)
    if not options:
        assert len(decode(clean).samples) == (LENGTH if has_xing else 1152 * len(frames))
    for junk in ENDINGS:
        for at in (0, 1, 2, 9, len(frames) - 1, len(frames)):
            same(b"".join([*frames[:at], junk, *frames[at:]]), clean)
    same(b"\0\0".join(frames), clean)
    assert not capfd.readouterr().err


def test_an_mp3_cut_anywhere_but_between_bare_frames():
    data, frames = vbr(), packets(vbr())
    bare, between = b"".join(frames), set(accumulate(map(len, frames)))
    for end in (*range(40, len(bare), 97), *(at + n for at in between for n in (-1, 1, 2, 3, 4))):
        if end < len(bare) and end not in between:
            is_cut(bare[:end])
    for end in (0, *between - {len(bare)}):
        is_cut(data[: len(data) - len(bare) + end])
    is_cut(ID3V2[:-9])


@pytest.mark.parametrize("count", [0, 1, 10, 99, 2**31])
def test_a_wrong_xing_count(count):
    data = patched(vbr(), vbr().index(b"Xing") + 8, struct.pack(">I", count))
    same(data, b"".join(packets(vbr())))


def test_a_xing_header_that_counts_itself_and_the_tag():
    counts = struct.pack(">II", len(packets(vbr())) + 1, len(vbr() + ID3V1))
    data = patched(vbr(), vbr().index(b"Xing") + 8, counts) + ID3V1
    assert plain(decode(data).samples[:LENGTH]) == plain(decode(vbr()).samples)


@pytest.mark.slow
def test_every_format_of_libsndfile_is_as_it_reads_it():
    for form in sorted(soundfile.available_formats().keys() - {"RAW", "SD2"}):
        for subtype in soundfile.available_subtypes(form):
            try:
                data = libsndfile(form, 8000, length=3001, subtype=subtype)
                expected, _ = soundfile.read(io.BytesIO(data), 9999, dtype="float32")
            except soundfile.LibsndfileError:  # It lists some that it can't write.
                continue
            same(data, expected)


def test_a_vbri_header():
    frames = packets(vbr())
    bare = b"".join(frames)
    header = frames[0][:4] + bytes(32) + b"VBRI\0\1\0\0\0\0"
    header += struct.pack(">II", len(frames[0] + bare), len(frames))
    same(data := header.ljust(len(frames[0]), b"\0") + bare, bare)
    is_cut(data[: -len(frames[-1])])


def test_joined_mp3s():
    one, frames = vbr(), len(packets(vbr()))
    assert len(decode(ID3V2 + one + ID3V1 + ID3V2 + one + ID3V1).samples) == 2 * frames * 1152
    is_cut(one[: -sum(map(len, packets(one)[-5:]))] + one)
    mixed = one + vbr(rate=24_000, channels=2)
    with pytest.raises(ap.FormatError, match=r"different rates or channels.*mono=True"):
        decode(mixed)
    assert len(ap.decoders.audio(48_000, mono=True)(mixed).samples) == 3 * LENGTH


def test_one_xing_header_for_mono_and_then_stereo():
    rest = packets(vbr(channels=2))
    count = len(packets(vbr())) + len(rest)
    data = vbr() + b"".join(rest)
    data = patched(data, data.index(b"Xing") + 8, struct.pack(">II", count, len(data)))
    assert len(ap.decoders.audio(mono=True)(data).samples) == count * 1152


def test_an_mp3_in_free_format():
    frames = packets(ffmpeg("mp3", "libmp3lame", True, 44_100))
    free = b"".join(patched(frame, 2, bytes([frame[2] & 15])) for frame in frames)
    for data in (free, free + ID3V1, ID3V2 + free + JUNK):
        same(data, b"".join(frames))
    is_cut(free[:-9])


def test_a_recording_of_a_stream_that_starts_inside_a_frame():
    frames = packets(vbr())
    assert len(decode(b"".join(frames)[99:]).samples) == (len(frames) - 1) * 1152


def test_samples_without_a_header_are_not_taken_for_an_mp3():
    for data in (signal(300_000).tobytes(), (signal(300_000) // 3).byteswap().tobytes(), JUNK * 99):
        with pytest.raises(ap.FormatError, match="not audio"):
            decode(data)


@pytest.mark.parametrize("total", [0, 1000, 4608, LENGTH + 1, 2**31])
def test_a_flac_with_a_wrong_length(total):
    data = patched(ffmpeg("flac", "flac"), 22, struct.pack(">I", total))
    for ending in (b"", *ENDINGS):
        same(data + ending, signal()[:, 0] / 2**15)
    is_cut(data[:-9])


def test_a_flac_that_lacks_frames():
    data = ffmpeg("flac", "flac")
    frames = packets(data)
    is_cut(data.removesuffix(frames[-1]))
    same(excerpt := copied(data, "flac", slice(2, 5)), reference(excerpt))
    for frame in frames[1:-1]:
        is_cut(data.replace(frame, b""))


def test_flacs_that_were_joined_under_one_header():
    """As by `ffmpeg -f concat -c copy`, which leaves each frame its number."""
    files = libsndfile("FLAC", length=8192), ffmpeg("flac", "flac"), libsndfile("FLAC", length=5000)
    for first, *rest in permutations(files):
        data = first + b"".join(frame for file in rest for frame in packets(file))
        same(data, np.concatenate([reference(file) for file in (first, *rest)]))


@pytest.mark.parametrize("length", [5, 1000, 4096])
def test_a_joined_flac_of_one_frame(length):
    short, long = libsndfile("FLAC", length=length), libsndfile("FLAC", length=9000)
    for first, *rest in product([short, long], repeat=3):
        data = first + b"".join(frame for file in rest for frame in packets(file))
        same(data, np.concatenate([reference(file) for file in (first, *rest)]))


@pytest.mark.parametrize("length", [1, 4096, 4096 * 130 + 7])
def test_flacs_of_one_frame_and_of_many(length):
    data = libsndfile("FLAC", rate=11_025, length=length)
    same(patched(data, 22, bytes(4)), signal(length)[:, 0] / 2**15)


def ogg_pages(data):
    return [b"OggS" + page for page in data.split(b"OggS")[1:]]


def flagged(page, flags):
    page, crc = patched(patched(page, 5, bytes([flags])), 22, bytes(4)), 0
    for byte in page:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    return patched(page, 22, struct.pack("<I", crc))


@pytest.mark.parametrize(("codec", "channels"), [("libopus", 1), ("vorbis", 2), ("flac", 1)])
def test_ogg_as_recorders_leave_it(codec, channels):
    data = ffmpeg("ogg", codec, channels=channels, page_duration="100000")
    *pages, last = ogg_pages(data)
    unfinished = b"".join([*pages, flagged(last, 0)])
    for ending in (b"", *ENDINGS):
        same(data + ending, data)
        same(unfinished + ending, data)
    same(JUNK.join([*pages, last]), data)
    same(b"".join([*pages[:3], flagged(pages[3], 4), *pages[4:], last]), data)
    same(ffmpeg("ogg", codec, channels=channels, tracks=2), data)
    assert len(decode(unfinished + ID3V1 + data).samples) == 2 * len(decode(data).samples)
    for broken in (
        data[:-1],
        data[:-9] + JUNK,
        b"".join(pages[:2]),
        b"".join(pages) + b"Ogg",
    ):
        is_cut(broken)
    if codec != "flac":
        is_cut(b"".join([*pages[:3], *pages[4:], last]))


@pytest.mark.slow
@pytest.mark.parametrize(("codec", "channels"), [("libopus", 1), ("vorbis", 2)])
def test_ogg_that_was_copied_from_webm_or_joined_late(codec, channels):
    options = {"channels": channels, "length": 200_001}
    ogg = ffmpeg("ogg", codec, page_duration="100000", **options)
    pages = ogg_pages(ogg)
    for data in (
        copied(ffmpeg("webm", codec, **options), "ogg"),
        copied(ogg, "ogg", slice(60, 170)),
        b"".join(pages[:2] + pages[9:]),
    ):
        assert abs(len(decode(data).samples) - len(reference(data))) <= 1024


def test_max_bytes_covers_all_parts_of_a_chain():
    for data in (libsndfile("OGG"), b"".join(packets(vbr())), libsndfile("FLAC")):
        limited = ap.decoders.audio(max_bytes=6 * LENGTH)
        assert len(limited(data).samples) >= LENGTH
        with pytest.raises(ap.FormatError, match="over the limit"):
            limited(data * 2)


@pytest.mark.parametrize(
    ("form", "codec"),
    [("adts", "aac"), ("ipod", "aac"), ("matroska", "libmp3lame"), ("mpeg", "libmp3lame")],
)
def test_a_tag_does_not_hide_a_format_that_ffmpeg_decodes(form, codec):
    plain, tagged = (decode(tag + ffmpeg(form, codec)).samples for tag in (b"", ID3V2))
    assert len(plain) == pytest.approx(len(decode(ffmpeg("wav", "pcm_s16le")).samples), abs=3000)
    assert np.array_equal(plain, tagged)


def test_a_format_that_is_not_supported_is_named():
    for tag in (b"", ID3V2):
        with pytest.raises(ap.FormatError, match=r"WavPack.* not support"):
            decode(tag + ffmpeg("wv", "wavpack"))
