"""A decoder that is given something else says what it is."""

import io
import zipfile

import numpy as np
import pytest

import asyncpipe as ap

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 123\n"
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99)


def decoded(item):
    return list(ap.source([item]).decode(executor="inline"))


def saved(save):
    save(file := io.BytesIO(), np.arange(3))
    return file.getvalue()


@pytest.mark.parametrize("field", ["jpg", "tif", "mp3", "npy", "npz", None])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (LFS, "Git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html>\n<html><title>Sign in</title>", "an HTML page"),
        (HEIC, "HEIC image, which asyncpipe does not support"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        (b"", "it is empty"),
    ],
    ids=["lfs", "html", "heic", "hdf5", "empty"],
)
def test_every_decoder_names_the_cause(field, data, cause):
    for kind in (bytes, memoryview):
        with pytest.raises(ap.FormatError, match=cause):
            decoded({field: kind(data)} if field else kind(data))


@pytest.mark.parametrize(
    ("field", "data", "cause"),
    [
        ("npz", saved(np.save), "a NumPy array, and needs another decoder"),
        ("npy", saved(np.savez), r"ap.decoders.npz\(\)"),
        ("wav", b"\x89PNG\r\n\x1a\n", "a PNG image, and needs another decoder"),
        ("png", b"\x89PNG\r\n\x1a\n", "cut short or damaged"),
        ("tif", b"II*\0\x08\0\0\0", "cut short or damaged"),
    ],
    ids=range(5),
)
def test_a_file_for_another_decoder_is_told_from_a_damaged_one(field, data, cause):
    with pytest.raises(ap.FormatError, match=cause):
        decoded({field: data})


def test_a_zip_of_other_files_is_no_npz():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.npy", LFS)
    with pytest.raises(ap.FormatError, match=r"member 'a.npy'.*Git LFS"):
        decoded({"npz": file.getvalue()})


def test_json_in_another_encoding_names_the_option_that_reads_it():
    data = '["žluťoučký"]'.encode("cp1250")
    with pytest.raises(ap.FormatError, match="encoding"):
        ap.decoders.json()(data)
    assert ap.decoders.json("cp1250")(data) == ["žluťoučký"]
