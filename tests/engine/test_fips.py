"""A Python that is built for FIPS refuses some hashes. Results must be the same there."""

import hashlib
import os

import pytest
from helpers import run_script, shard_bytes
from stores import on

# As Red Hat's builds behave, which are the strictest. Workers run it too.
SITE = """
import _blake2, hashlib, hmac

def refusing(real):
    def make(*args, usedforsecurity=True, **options):
        if usedforsecurity:
            raise ValueError("[digital envelope routines] unsupported")
        return real(*args, usedforsecurity=False, **options)
    return make

def openssl(real):
    return lambda data=b"", *, usedforsecurity=True: real(data, usedforsecurity=usedforsecurity)

def new(name, *args, real=hashlib.new, **options):
    approved = not name.lower().startswith(("md5", "blake2"))
    return (real if approved else refusing(real))(name, *args, **options)

hashlib.new, hashlib.md5 = new, refusing(hashlib.md5)
for name in ("blake2b", "blake2s"):
    setattr(_blake2, name, refusing(getattr(_blake2, name)))
    setattr(hashlib, name, openssl(getattr(_blake2, name)))
"""

SOURCE = """
    import hashlib, os, sys

    def draw(sample):
        return sample["__key__"], int(ap.rng().integers(1000))

    def refuses(_):
        try:
            return not hashlib.md5()
        except ValueError:
            return True

    if __name__ == "__main__":
        folder = sys.argv[1]
        assert list(ap.source([0]).map(refuses, executor="process")) == [folder == "fips"]
        files = ap.files({root!r}, storage=ap.Storage({options}, cache=folder + "/cache"))
        samples = files.shuffle().read_tar().shuffle(5).map(draw, executor="process")
        halves = {{"a": 0.5, "b": 0.5}}
        print([list(part) for part in ap.source(range(20)).shuffle().split(halves).values()])
        with samples.loader(seed=1) as loader:
            print(next(iter(loader)), loader.state_dict())
        for _ in range(2):
            print(list(files.read_tar().map(lambda s: s["__key__"]).cache(folder + "/items")))
            copies = files.download(folder, extract=True)
            print([os.path.relpath(copy.url, folder) for copy in copies])
        print(len(list(files.take(1).download(folder + "/2", checksum={checksum!r}))))
        many = ap.files([{root!r} + "/0.tar"] * 40, storage=ap.Storage({options}))
        print(len(list(many.read_bytes(concurrency=1))))  # Enough for the light client to sign.
        ap.run(files.read_tar().write_tar(folder + "/%d.tar"))
"""


@pytest.mark.slow
@on("minio-obstore")
def test_results_are_the_same_on_a_fips_build(store, tmp_path, monkeypatch):
    store.put(**{f"{n}.tar": shard_bytes(n, 3) for n in range(3)})
    checksum = f"md5:{hashlib.md5(shard_bytes(0, 3)).hexdigest()}"
    source = SOURCE.format(root=store.root, options=store.options, checksum=checksum)
    expected = run_script(tmp_path, source, "usual")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SITE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    assert run_script(tmp_path, source, "fips") == expected
