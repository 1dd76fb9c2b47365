"""No secret is stored, and a cached file is read with the credentials of today's pipeline."""

import base64
import os
import pickle
import shutil
import zlib
from contextlib import suppress

import pytest
from helpers import ROOT, check_strictly
from hubs import TOKEN, Hub
from released_files import pipeline as released_pipeline
from stores import AZURE_KEY, SECRET, on

import asyncpipe as ap

OLD, NEW, OTHER = "dummy-old-secret", "dummy-new-secret", "dummy-other-secret"


def stored(folder):
    """The names, attributes and bytes of all files, and what zlib makes of any part of them."""
    found = []
    for path in folder.rglob("*"):
        found.append(os.fsencode(path))
        with suppress(OSError, AttributeError):
            found += [os.getxattr(path, name) for name in os.listxattr(path)]
        if path.is_file():
            found.append(data := path.read_bytes())
            for at in (at for at, byte in enumerate(data) if byte == 0x78):
                with suppress(zlib.error):
                    found.append(zlib.decompressobj().decompress(data[at:]))
    return b"\n".join(found).decode("latin-1")


def entries(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("*.items")}


def bearer(secret, **settings):
    return ap.Storage({"headers": {"Authorization": secret}}, **settings)


def guard(server, **secrets):
    """Serves each name as its own content, only for its secret. Gives the URLs."""

    def fault(request):
        secret = secrets[request.path.partition("?")[0][1:]]
        basic = "Basic " + base64.b64encode(f"me:{secret}".encode()).decode()
        given = request.headers.get("Authorization")
        return None if given in (secret, basic) or request.path.endswith(f"={secret}") else 403

    server.fault = fault
    return [server.put(name, name.encode()) for name in secrets]


def read(file):
    return ap.run(ap.read(file))


def in_a_row(file):
    return {"files": [file]}


def read_row(row):
    return read(row["files"][0])


@pytest.mark.parametrize(
    ("executor", "host"), [("inline", "here"), ("process", "here"), ("process", "process")]
)
def test_a_cached_file_has_todays_credentials(server, tmp_path, executor, host):
    kept, where = [], {"executor": executor} | ({"concurrency": 1} if executor != "inline" else {})
    for secret in (OLD, NEW):
        files = ap.files(guard(server, a=secret, b=secret), storage=bearer(secret))
        pipe = files.map(in_a_row, **where).cache(tmp_path).map(read_row, **where)
        with pipe.repeat(2).loader(host=host) as loader:
            assert list(loader) == [b"a", b"b"] * 2
        assert secret not in stored(tmp_path)
        kept.append(entries(tmp_path))
    assert kept[0] == kept[1] != {}


@on("http", "moto-obstore", "minio-s3fs", "azure", quick=["http", "moto-obstore"])
def test_nothing_that_is_stored_has_a_secret(store, tmp_path):
    store.put(**{"a.jsonl": b"1\n2\n"})
    storage = ap.Storage(store.options or {"headers": {"X-Mine": OLD}}, cache=tmp_path / "bytes")
    files = ap.files(f"{store.root}/*.jsonl", storage=storage).cache(tmp_path / "files")
    pipes = [
        files.cache(tmp_path / "again").read_jsonl().cache(tmp_path / "rows"),
        files.download(tmp_path / "copies").cache(tmp_path / "local").read_jsonl(),
        ap.files(f"{store.root}/*.jsonl", storage=storage).read_jsonl().index(tmp_path / "index"),
    ]
    for number, pipe in enumerate(pipes * 2):
        with pipe.loader(trace=tmp_path / f"trace-{number}.json") as loader:
            rows = iter(loader)
            assert next(rows) == 1
            (tmp_path / f"state-{number}").write_bytes(pickle.dumps(loader.state_dict()))
            assert list(rows) == [2]
    assert [file.storage for file in files] == [storage]
    assert all(entries(tmp_path / name) for name in ("files", "again", "rows", "local"))
    text = stored(tmp_path)
    assert [secret for secret in (OLD, SECRET, AZURE_KEY) if secret in text] == []


@pytest.mark.parametrize("form", [f"http://me:{OLD}@HOST/a", f"http://HOST/a?token={OLD}"])
def test_nothing_that_is_stored_has_the_secret_of_a_url(server, tmp_path, form):
    guard(server, a=OLD)
    url = form.replace("HOST", server.url.removeprefix("http://"))
    files = ap.files([url], storage=ap.Storage(cache=tmp_path / "bytes"))
    pipes = [
        files.cache(tmp_path / "files").read_lines().cache(tmp_path / "rows"),
        files.download(tmp_path / "copies").read_lines(),
        files.read_lines().index(tmp_path / "index"),
    ]
    for number, pipe in enumerate(pipes):
        with pipe.loader(trace=tmp_path / f"trace-{number}.json") as loader:
            assert list(loader) == ["a"]
            (tmp_path / f"state-{number}").write_bytes(pickle.dumps(loader.state_dict()))
    assert all(entries(tmp_path / name) for name in ("files", "rows"))
    assert OLD not in stored(tmp_path)


@pytest.mark.parametrize("check_files", [True, False])
def test_storages_that_differ_only_in_secrets_are_kept_apart(server, tmp_path, check_files):
    def entries_after(*secrets):
        urls = guard(server, a=secrets[0], b=secrets[1])
        storages = {secret: bearer(secret) if secret else ap.Storage() for secret in secrets}
        parts = (ap.files([url], storage=storages[s]) for url, s in zip(urls, secrets, strict=True))
        pipe = ap.concat(*parts).cache(tmp_path, check_files=check_files)
        for _ in ("cold", "warm"):
            assert [file.storage for file in pipe] == [storages[each] for each in secrets]
            assert list(pipe.read_bytes()) == [b"a", b"b"]
        return entries(tmp_path)

    entries_after(OLD, OLD)
    assert entries_after(OLD, OTHER) == entries_after(OTHER, NEW)
    entries_after(None, NEW)
    entries_after(NEW, None)
    assert "-secret" not in stored(tmp_path)


def test_a_version_is_looked_up_with_its_own_credentials(server, tmp_path):
    urls = guard(server, a=OLD, b=OTHER)
    names = ap.source(["a", "b"])
    storages, site = {"a": bearer(OLD), "b": bearer(OTHER)}, server.url
    files = names.map(lambda name: ap.File(f"{site}/{name}", None, storages[name]))
    pipe = files.read_bytes().cache(tmp_path)
    assert list(pipe) == list(pipe) == [b"a", b"b"]
    assert server.put("a", b"new") == urls[0]
    assert list(pipe) == [b"new", b"b"]
    sent = {(each.path, each.headers["Authorization"]) for each in server.requests}
    assert sent == {("/a", OLD), ("/b", OTHER)}


def test_a_file_without_credentials_is_given_none(server, tmp_path):
    for secret in (None, NEW):
        storage = bearer(secret) if secret else None
        files = ap.files(guard(server, a=secret), storage=storage)
        pipe = files.map(lambda file: (file, ap.File(file.url))).cache(tmp_path, check_files=False)
        for _ in ("cold", "warm"):
            ((listed, made),) = pipe
            assert (listed.storage, made.storage) == (storage or ap.Storage(), ap.Storage())


def test_settings_are_todays_unless_a_function_chose_them(server, tmp_path):
    def with_own(file):
        return file.storage, ap.Storage(file.storage.options, retries=7)

    kept = []
    for secret, retries in ((OLD, 1), (NEW, 2)):
        first, second = guard(server, a=secret, b=secret)
        storages = bearer(secret), bearer(secret, retries=retries)
        parts = ap.files([first], storage=storages[0]), ap.files([second], storage=storages[1])
        pipe = ap.concat(*parts).map(with_own).cache(tmp_path)
        assert list(pipe) == [(each, bearer(secret, retries=7)) for each in storages]
        kept.append(entries(tmp_path))
    assert kept[0] == kept[1] != {}


class Signed(ap.Storage):
    pass


def test_a_storage_is_found_inside_any_item(server, tmp_path):
    (url,) = guard(server, a=OLD)
    for storage in (bearer(OLD), Signed(bearer(OLD).options)):
        items = [ap.files([url], storage=storage), lambda s=storage: ap.File(url, None, s)]
        pipe = ap.source(items).cache(folder := tmp_path / type(storage).__name__)
        for _ in ("cold", "warm"):
            inner, make = pipe
            assert [*inner.read_bytes(), read(make())] == [b"a", b"a"]
        assert entries(folder)
    assert OLD not in stored(tmp_path)


class LazilyLoaded:
    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        return {"data": pickle.dumps(self.value)}


def test_a_storage_that_is_unpickled_after_its_item_is_an_error(tmp_path):
    pipe = ap.source([bearer(OLD)]).map(LazilyLoaded).cache(tmp_path)
    list(pipe)
    (item,) = pipe
    with pytest.raises(ap.Error, match="stores no credentials"):
        pickle.loads(item.data)
    assert OLD not in stored(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda url: ap.File(url, None, ap.Storage({"headers": {"Authorization": OLD}})),
        lambda url: ap.File(url.replace("://", f"://me:{OLD}@")),
        lambda url: ap.File(f"{url}?sig={OLD}"),
    ],
)
def test_a_pass_with_credentials_that_a_function_made_is_not_kept(server, tmp_path, make):
    files = ap.files(guard(server, a=OLD) * 70, storage=bearer(OTHER))
    late = iter(range(10**6))  # After a frame has been written.
    pipe = files.map(lambda file: make(file.url) if next(late) % 70 == 69 else None)
    pipe = pipe.cache(tmp_path, version=1, check_files=False)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="does not keep this pass.*below the cache") as seen:
            *rest, file = pipe
        assert (rest, read(file)) == ([None] * 69, b"a")
        assert OLD not in stored(tmp_path) + str(seen[0].message)
        assert not entries(tmp_path)


@pytest.mark.parametrize(
    ("options", "is_kept"),
    [
        ({}, True),
        ({"anon": True, "client_kwargs": {"endpoint_url": "http://127.0.0.1:9"}}, True),
        ({"token": "anon", "project": "mine"}, True),
        ({"token": False}, True),
        ({"endpoint_url": f"http://me:{OLD}@127.0.0.1:9"}, False),
        ({"headers": {"profile": OLD}}, False),
        ({"unheard_of": OLD}, False),
        ({"password": 1234}, False),
        ({"pkey": OLD.encode()}, False),
    ],
)
def test_a_functions_storage_is_stored_only_if_it_has_no_secret(
    tmp_path, recwarn, options, is_kept
):
    pipe = ap.source([0]).map(lambda _: ap.Storage(options, retries=2)).cache(tmp_path)
    for _ in ("cold", "warm"):
        assert [(each.options, each.retries) for each in pipe] == [(options, 2)]
    assert bool(entries(tmp_path)) == is_kept == (not recwarn)


@pytest.mark.parametrize(
    "pattern",
    ["http://me:SECRET@HOST/{a,b}", "http://HOST/{a,b}?se=2100-01-01&sig=SECRET"],
)
def test_a_cached_file_has_todays_password_or_signature(server, tmp_path, pattern):
    kept, host = [], server.url.removeprefix("http://")
    for secret in (OLD, NEW):
        guard(server, a=secret, b=secret)
        files = ap.files(pattern.replace("SECRET", secret).replace("HOST", host))
        assert list(files.cache(tmp_path)) == list(files)
        assert list(files.cache(tmp_path).read_bytes()) == [b"a", b"b"]
        assert secret not in stored(tmp_path)
        kept.append(entries(tmp_path))
    assert kept[0] == kept[1] != {}


@pytest.mark.parametrize(
    "url",
    [
        f"http://{OLD}@127.0.0.1:9/a",
        f"http://[::1]:9/a?api_key={OLD}",
        f"zip://a::http://me:{OLD}@127.0.0.1:9/a.zip",
        f"zip://a::http://127.0.0.1:9/a.zip?X-Amz-Signature={OLD}",
        f"ftp://me:p@{OLD}@127.0.0.1:9/a",
        "abfs://container@account/a@b?versionId=1",
    ],
)
def test_a_url_comes_back_whole(tmp_path, url):
    for pipe in (ap.source([ap.File(url, 3)]), ap.source([url]).map(lambda u: ap.File(u, 3))):
        for _ in ("cold", "warm"):
            (file,) = pipe.cache(tmp_path, check_files=False)
            assert (file.url, file.size) == (url, 3)
    assert len(entries(tmp_path)) == 2
    assert OLD not in stored(tmp_path)


def test_a_file_of_the_hub_keeps_its_commit_and_not_its_token(monkeypatch, tmp_path):
    with Hub() as hub:
        hub.stand_in(monkeypatch, tmp_path)
        hub.push({"a.txt": b"old"})

        def cached(token, **options):
            files = ap.hub("own/set", storage=ap.Storage({"token": token}))
            return files.cache(tmp_path / "kept", **options)

        assert list(map(read, cached(OLD))) == [b"old"]
        kept = entries(tmp_path / "kept")
        hub.guarded["datasets/own/set"] = "RepoNotFound"
        assert list(cached(TOKEN).read_bytes()) == [b"old"]
        hub.push({"a.txt": b"new"})
        assert list(map(read, cached(TOKEN, check_files=False))) == [b"old"]
        assert entries(tmp_path / "kept") == kept != {}
        assert list(map(read, cached(TOKEN))) == [b"new"]
    assert [secret for secret in (OLD, TOKEN) if secret in stored(tmp_path / "kept")] == []


def test_files_that_the_release_cached_still_open(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/files-0.1.0", tmp_path / "kept")
    ((mark, file),) = released_pipeline("now", folder)
    assert (mark, read(file), file.storage.options) == ("released", b"a", {"token": "dummy"})


def test_cached_files_keep_the_promises(server, tmp_path):
    files = ap.files(guard(server, a=OLD, b=OLD, c=OLD), storage=bearer(OLD))
    check_strictly(lambda _: files.cache(tmp_path).read_bytes(), executors=["inline"])
    assert OLD not in stored(tmp_path)
