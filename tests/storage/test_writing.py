import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import asyncpipe as ap


@pytest.mark.parametrize("message", ["reset", "reset, with the token hush0123456789hush"])
def test_an_outage_does_not_hide_an_earlier_write(message):
    class Flaky(MemoryFileSystem):
        down = False

        def ls(self, path, **options):
            if Flaky.down:
                raise ConnectionResetError(message)
            return super().ls(path, **options)

        def exists(self, path, **options):
            return not Flaky.down and super().exists(path, **options)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("flaky-list://"))

    fsspec.register_implementation("flaky-list", Flaky, clobber=True)
    storage = ap.Storage({"token": "hush0123456789hush"}, retries=0)
    pattern = f"flaky-list://flaky-{len(message)}/%d"
    ap.run(ap.source([1, 2]).write_jsonl(pattern, max_count=1, storage=storage))
    Flaky.down = True
    with pytest.raises(ap.StorageError, match="Could not list") as caught:
        ap.run(ap.source([3]).write_jsonl(pattern, max_count=1, storage=storage))
    assert "hush" not in repr((caught.value, caught.value.__cause__))
