"""AAC and the sound of videos, and spans of any recording."""

import io
from datetime import timedelta

import numpy as np
import pytest
import soundfile
from recordings import copied, sound_bytes, steady, tone, video_bytes

import asyncpipe as ap
from asyncpipe.decoders import audio

RATE, SECONDS = 48_000, 12


def written(format, subtype=None, channels=1, seconds=SECONDS):
    with soundfile.SoundFile(
        file := io.BytesIO(), "w", RATE, channels, subtype, format=format
    ) as f:
        for block in np.array_split(tone(seconds, RATE, channels), 12):
            f.write(block)
    return file.getvalue()


def excerpt(format, codec, shift=-3):
    """The last 12 seconds of 15, with their packets as they were."""
    return copied([(sound_bytes(format, codec, 15), shift)], format, lambda p: p.pts >= 3 * RATE)


# Each with the most by which a span's samples may differ from the whole's.
RECORDINGS = {
    "wav": (lambda: written("WAV", channels=2), 0),
    "adpcm": (lambda: written("WAV", "IMA_ADPCM"), 0),
    "gsm": (lambda: written("WAV", "GSM610"), 0),
    "aiff": (lambda: written("AIFF"), 0),
    "au": (lambda: written("AU"), 0),
    "flac": (lambda: written("FLAC", channels=2), 0),
    "vorbis": (lambda: written("OGG"), 1e-5),
    "opus": (lambda: written("OGG", "OPUS"), 2e-3),
    "mp3": (lambda: sound_bytes("mp3", "libmp3lame"), 1e-5),
    "joined wav": (lambda: written("WAV", seconds=7) + written("WAV", seconds=5), 0),
    "joined flac": (lambda: written("FLAC", seconds=7) + written("FLAC", seconds=5), 0),
    "flac excerpt": (lambda: excerpt("flac", "flac"), 0),
    "5.1 opus": (lambda: sound_bytes("ogg", "libopus", channels=6), 5e-3),
    "joined mp3": (lambda: 3 * sound_bytes("mp3", "libmp3lame", 4), 1e-5),
    "chained ogg": (lambda: written("OGG", seconds=4) + written("OGG", seconds=8), 1e-5),
    "m4a": (lambda: sound_bytes("ipod", "aac", channels=2), 2e-3),
    "alac": (lambda: sound_bytes("ipod", "alac", channels=2), 0),
    "aac": (lambda: sound_bytes("adts", "aac"), 0),
    "tagged aac": (lambda: b"ID3\3\0\0\0\0\0\4abcd" + sound_bytes("adts", "aac"), 0),
    "mp4": (lambda: video_bytes(steady(25 * SECONDS), sound="aac"), 2e-3),
    "webm": (lambda: sound_bytes("webm", "libopus"), 2e-3),
    "mka": (lambda: sound_bytes("matroska", "aac", rate=44_100), 2e-3),
    "mka of flac": (lambda: sound_bytes("matroska", "flac", rate=44_100), 0),
}
SPANS = [(0, 1), (0.25, 0.5), (1.234, 2.5), (3.9, 8.1), (7.777, 7.8), (11.5, 12.4), (9.01, None)]


@pytest.mark.parametrize("kind", RECORDINGS)
def test_a_span_has_the_samples_of_the_whole(kind):
    make, tolerance = RECORDINGS[kind]
    whole, rate = audio()(data := make())
    assert len(whole) == pytest.approx(SECONDS * rate, rel=0.01)
    for start, end in SPANS:
        count = None if end is None else round((end - start) * rate)
        part = audio(start=start, end=end)(data)
        assert (part.sample_rate, part.samples.dtype) == (rate, np.float32)
        expected = whole[round(start * rate) :][:count]
        np.testing.assert_allclose(part.samples, expected, atol=tolerance, err_msg=f"at {start}")
    with pytest.raises(ap.FormatError, match=r"lasts 1[12].* starts at 13 s"):
        audio(start=13, end=14)(data)


@pytest.mark.parametrize("kind", ["m4a", "alac", "mp4", "webm"])
def test_the_whole_is_what_was_recorded_to_the_sample(kind):
    samples, rate = audio()(RECORDINGS[kind][0]())
    recorded = tone(SECONDS, RATE, samples.ndim).squeeze()
    assert (samples.shape, rate) == (recorded.shape, RATE)
    errors = [np.abs(np.roll(samples, lag, 0) - recorded).mean() for lag in (-1, 0, 1)]
    assert errors[1] == min(errors) < 0.02


def test_an_opus_excerpt_that_starts_before_zero():
    assert len(audio()(data := excerpt("ogg", "libopus", -3.3)).samples) > 11.5 * RATE
    assert len(audio(start=5, end=6)(data).samples) == RATE


@pytest.mark.parametrize(
    ("format", "codec"), [("ogg", "libopus"), ("ipod", "aac"), ("flac", "flac")]
)
def test_surround_channels_are_in_the_order_of_wav(format, codec):
    for decoder in audio(), audio(start=0, end=1):
        samples = decoder(sound_bytes(format, codec, 1, channels=6)).samples
        pitches = np.abs(np.fft.rfft(samples, axis=0)).argmax(0)
        assert (pitches[[0, 1, 2, 4, 5]] // 100).tolist() == [2, 4, 6, 10, 12]


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize(("late", "shift"), [("video", 2), ("audio", -2)])
def test_a_videos_sound_counts_from_its_first_frame(format, late, shift):
    """The late track's first two seconds are left out, as by `ffmpeg -ss 2 -c copy`."""
    data = video_bytes(steady(25 * SECONDS), gop=25, b_frames=0, sound="aac")
    whole = audio()(data).samples
    cut = copied([(data, 0)], format, lambda p: p.stream.type != late or p.pts * p.time_base >= 2)
    for start in 3, 7:
        samples = audio(start=start, end=start + 0.5)(cut).samples
        around = whole[(start + max(0, shift)) * RATE - 100 :][: len(samples) + 200]
        assert np.correlate(around, samples).argmax() == pytest.approx(100, abs=48)
    assert audio(end=1.9)(cut).samples.any() == (late == "video")


def test_sound_that_is_stored_apart_from_its_frames():
    muxing = (("max_interleave_delta", "1"),)
    data = video_bytes(steady(25 * SECONDS), "matroska", sound="flac", muxing=muxing)
    expected = audio()(data).samples[9 * RATE : 10 * RATE]
    assert np.array_equal(audio(start=9, end=10)(data).samples, expected)


def test_a_pause_in_the_stated_times_is_silence():
    def has_sound(packet):
        return not 4 < packet.pts * packet.time_base < 8

    data = copied([(sound_bytes("matroska", "flac"), 0)], "matroska", has_sound)
    recorded = tone(SECONDS, RATE)[:, 0]
    assert np.array_equal(audio(start=5, end=6)(data).samples, np.zeros(RATE))
    samples = audio(start=3, end=10)(data).samples
    np.testing.assert_allclose(samples[:RATE], recorded[3 * RATE : 4 * RATE], atol=1e-4)
    np.testing.assert_allclose(samples[-RATE:], recorded[9 * RATE : 10 * RATE], atol=1e-4)


@pytest.mark.parametrize("kind", ["aac", "webm"])
def test_zeros_in_place_of_sound_are_an_error(kind):
    data = RECORDINGS[kind][0]()
    for size in 8000, len(data) - 20_000:
        with pytest.raises(ap.FormatError, match="damaged"):
            audio()(data[:20_000] + bytes(size) + data[20_000 + size :])


def test_a_span_is_resampled_and_mixed_down():
    for kind in "flac", "m4a":
        assert audio(16_000, mono=True, start=2.1, end=4.1)(RECORDINGS[kind][0]())[0].shape == (
            32_000,
        )


@pytest.mark.parametrize("kind", ["flac", "m4a", "mp3", "joined wav"])
def test_the_limit_counts_only_the_span(kind):
    data = RECORDINGS[kind][0]()
    assert len(audio(start=11, end=13, max_bytes=500_000)(data).samples) == RATE
    with pytest.raises(ap.FormatError, match="max_bytes"):
        audio(start=5, max_bytes=500_000)(data)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "m4a", "aac", "webm"])
def test_a_cut_is_never_a_shorter_span(kind):
    data = RECORDINGS[kind][0]()
    for decoder in audio(), audio(start=2), audio(start=5, end=11):
        with pytest.raises(ap.FormatError, match="cut short"):
            decoder(data[: len(data) // 2 + 1])


def test_decode_knows_them_by_name_and_by_content():
    m4a, mp4 = RECORDINGS["m4a"][0](), RECORDINGS["mp4"][0]()
    sample = {"a.m4a": m4a, "b.AAC": RECORDINGS["aac"][0](), "mp4": mp4}
    (decoded,) = ap.source([sample]).decode({"mp4": audio()}, executor="inline")
    bare = ap.source([m4a, sample["b.AAC"]]).decode(executor="inline")
    assert [each.sample_rate for each in (*decoded.values(), *bare)] == [RATE] * 5
    with pytest.raises(ap.FormatError, match="no audio track"):
        audio()(video_bytes(steady(3)))


def test_spans_come_from_the_fields_of_a_manifest(tmp_path):
    (path := tmp_path / "talk.flac").write_bytes(RECORDINGS["flac"][0]())
    cells = [
        (1.5, 2),
        (" 1.5", "2.0"),
        ("00:00:01.50", "0:02"),
        (timedelta(seconds=1.5), np.float32(2)),
    ]
    rows = [{"path": str(path), "from": start, "to": end} for start, end in cells]
    rows += [{"path": path, "from": 11.5, "to": empty} for empty in (None, "", float("nan"))]
    pipe = ap.source(rows).decode({"path": audio(start="from", end="to")})
    whole = audio()(path.read_bytes()).samples
    expected = [whole[72_000:96_000]] * 4 + [whole[-24_000:]] * 3
    assert np.array_equal([row["path"].samples for row in pipe], expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"from": "1,5"}, "'from' holds '1,5', which is not a time"),
        ({"from": 3}, "from 3 s to 2 s"),
        ({"from": -1}, "from -1 s"),
        ({"begin": 1}, r"no field 'from'.*'begin'"),
    ],
)
def test_a_bad_span_is_named(row, message):
    with pytest.raises(ap.Error, match=message):
        list(ap.source([row | {"wav": b""}]).decode(audio(start="from", end=2), executor="inline"))


def test_a_field_needs_a_sample():
    with pytest.raises(ap.StageError, match=r"start=sample\['from'\]"):
        audio(start="from")(b"")
