"""The filesystems that a loader makes, and their finalizers."""

import pytest
from helpers import run_script
from stores import on


@pytest.mark.slow
@pytest.mark.parametrize("subclass", [False, True])
@on("gcs", "azure")
def test_no_finalizer_is_detached_and_no_filesystem_is_left_alive(store, tmp_path, subclass):
    store.put(a=b"abc")
    source = f"""
        import gc, weakref
        import fsspec

        def detach(finalizer, real=weakref.finalize.detach):
            if isinstance((finalizer.peek() or [None])[0], kind):
                print("detached")
            return real(finalizer)

        scheme = "{store.root}".partition("://")[0]
        kind, weakref.finalize.detach = fsspec.get_filesystem_class(scheme), detach

        class Tidy(kind):
            def __init__(self, **options):
                super().__init__(**options)
                weakref.finalize(self, print, "tidied")

        if {subclass}:
            fsspec.register_implementation(scheme, Tidy, clobber=True)
        storage = ap.Storage({store.options})
        print(*ap.source(["{store.root}/a"]).read_bytes(storage=storage))
        gc.collect()
        print(sum(issubclass(type(each), kind) for each in gc.get_objects()))
    """
    lines = run_script(tmp_path, source).splitlines()
    assert sorted(lines) == ["0", "b'abc'", *["tidied"] * subclass]
