"""Files of each format, and a way to hand them to a reader in chunks of any size."""

import bz2
import gzip
import io
import itertools
import lzma
import tarfile
import zipfile
from unittest import mock

import zstandard
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from asyncpipe.storage.backends import local

CODECS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}
CHUNK_SIZES = st.lists(st.sampled_from([1, 2, 3, 7, 100, 511, 512, 513, 5000]), min_size=1)
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)


def in_chunks(sizes):
    """Local files come in pieces of these sizes, as from a network, even at their very start."""
    turns, read = itertools.cycle(sizes), local._LocalFile.read
    return mock.patch.object(
        local._LocalFile, "read", lambda file, size: read(file, min(size, next(turns)))
    )


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def zip_bytes(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return buffer.getvalue()


def tar_with_links(*members):
    """Each is a name, and then bytes, or the type and the target of a link."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, *rest in members:
            info = tarfile.TarInfo(name)
            if len(rest) == 2:
                info.type, info.linkname = rest
            else:
                info.size = len(rest[0])
            tar.addfile(info, io.BytesIO(rest[0]))
    return buffer.getvalue()
