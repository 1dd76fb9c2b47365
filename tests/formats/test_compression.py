import gzip
import sys

import pytest
import zstandard
from helpers import check_strictly, noise
from hypothesis import given
from hypothesis import strategies as st
from sample_files import CHUNK_SIZES, CODECS, flipped, in_chunks, seeded

import asyncpipe as ap

NAMES = {"gzip": "a.gz", "zstd": "a.zst", "bz2": "a.bz2", "xz": "a.xz"}
TEXT = b"".join(b"%d %s\n" % (n, noise(20, n).hex().encode()) for n in range(30_000))


@pytest.mark.parametrize("codec", NAMES)
def test_any_frames_survive_any_chunk_borders(file_of, codec):
    @seeded
    @given(st.lists(st.text("ab\n", max_size=50), min_size=1, max_size=5), CHUNK_SIZES)
    def check(frames, sizes):
        source = file_of(b"".join(CODECS[codec](frame.encode()) for frame in frames))
        with in_chunks(sizes):
            assert list(source.read_lines()) == "".join(frames).splitlines()

    check()


@pytest.mark.parametrize("codec", NAMES)
def test_every_truncation_raises(file_of, codec):
    data = CODECS[codec](b"one\ntwo\n")
    for size in range(len(data)):
        for name in (NAMES[codec], "nameless") if size > 3 else (NAMES[codec],):
            with pytest.raises(ap.FormatError, match=f"{codec} stream is cut short at byte {size}"):
                list(file_of(data[:size], name).read_lines())


@pytest.mark.parametrize("codec", NAMES)
@pytest.mark.slow
def test_damage_raises_and_what_comes_before_it_does_not_depend_on_chunks(file_of, codec):
    source = file_of(flipped(CODECS[codec](TEXT), -100_000))
    with pytest.raises(ap.FormatError):
        list(source.read_lines())
    whole = list(source.read_lines(on_error="skip").loader(max_skips=10**6))
    with in_chunks([70_001, 9000]):
        assert list(source.read_lines(on_error="skip").loader(max_skips=10**6)) == whole


def test_content_counts_for_more_than_the_name(file_of):
    assert list(file_of(b"undone by the store\n", "a.gz").read_lines()) == ["undone by the store"]
    assert list(file_of(CODECS["xz"](b"a"), "a.gz").read_lines()) == ["a"]
    assert list(file_of(b"BZh").read_lines()) == ["BZh"]


def test_zstd_with_a_long_window_and_skippable_frames(file_of):
    wide = zstandard.ZstdCompressionParameters(window_log=30)
    compressor = zstandard.ZstdCompressor(compression_params=wide).compressobj()
    frame = compressor.compress(TEXT) + compressor.flush()
    skippable = b"\x50*M\x18\x04\0\0\0abcd"
    assert list(file_of((skippable + frame) * 2).read_lines()) == TEXT.decode().splitlines() * 2


@pytest.mark.parametrize("codec", CODECS)
def test_a_compressed_file_resumes(file_of, codec):
    pipe = file_of(CODECS[codec](b'1\n"' + b"x" * 600_000 + b'"\n3\n')).read_jsonl()
    assert check_strictly(lambda on: pipe, executors=["inline"]) == [1, "x" * 600_000, 3]


def test_trailing_rubbish_is_damage(file_of):
    with pytest.raises(ap.FormatError, match="gzip stream is damaged"):
        list(file_of(gzip.compress(b"a\n") + b"rubbish").read_lines())


def test_a_missing_package_is_named_and_never_skipped(file_of, monkeypatch):
    source = file_of(CODECS["zstd"](b"a"))
    monkeypatch.setitem(sys.modules, "backports.zstd", None)
    with pytest.raises(ap.MissingPackageError, match=r"pip install backports\.zstd"):
        list(source.read_lines(on_error="skip"))


def lines_before_the_damage(source, other_inputs):
    """In a mix with many other inputs, files are read in small pieces."""
    others = [source.read_lines().take(0)] * other_inputs
    mixed = ap.mix([source.read_lines(on_error="skip"), *others])
    return len(list(mixed.loader(memory=64 << 20)))


@pytest.mark.parametrize("other_inputs", [0, 70])
@pytest.mark.parametrize(("blocks", "released"), [(3, 600), (12, 1600), (30, 5242)])
def test_damaged_zstd_gives_the_lines_that_saved_states_count(
    file_of, blocks, released, other_inputs
):
    """`released` is what release 0.1.0 gave, for raw blocks and a wrong checksum."""
    block = (20_000 << 3).to_bytes(3, "little") + (b"x" * 99 + b"\n") * 200
    frame = b"\x28\xb5\x2f\xfd\x04\x58" + block * blocks + b"\x01\0\0" + b"junk"
    assert lines_before_the_damage(file_of(frame), other_inputs) == released


def test_damaged_gzip_in_a_wide_mix_ends_an_old_epoch_as_it_began(file_of, monkeypatch):
    source = file_of(flipped(gzip.compress(TEXT[:600_000]), -6))
    alone = lines_before_the_damage(source, 0)
    monkeypatch.setattr("asyncpipe.engine.context.Context.in_format_2_epoch", True)
    assert lines_before_the_damage(source, 70) == alone
