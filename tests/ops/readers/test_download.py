"""Local copies: made once, verified, and unpacked inside their folder."""

import gzip
import hashlib
import io
import os
import stat
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
from helpers import check_strictly, eventually, noise, record, script, tar_bytes
from sample_files import tar_with_links, zip_bytes
from servers import RESET, STALL_IN_BODY, Server

import asyncpipe as ap

MEMBERS = [("b.txt", b"B"), ("./sub/a.txt", b"A" * 2000), ("sub/empty", b"")]


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def files_in(folder):
    """Without the notes that lie beside copies where there are no extended attributes."""
    paths = [Path(top, name) for top, _, names in os.walk(folder) for name in names]
    return [path for path in paths if ".asyncpipe-" not in path.name]


def fetches(server):
    return sum(request.method == "GET" for request in server.requests)


def contents(files):
    return {file.url.partition(".extracted/")[2]: Path(file.url).read_bytes() for file in files}


def test_copies_are_made_once_and_again_when_they_change(store, tmp_path):
    objects = {"a.bin": noise(9 << 20), "x/0.txt": b"x", "y/0.txt": b"y", "z": b""}
    store.put(**objects)
    pipe = store.files("{a.bin,x/0.txt,y/0.txt,z}").download(tmp_path / "copies")
    copies = list(pipe)
    assert [(Path(f.url).name, f.size) for f in copies] == [
        (Path(name).name, len(data)) for name, data in objects.items()
    ]
    assert sorted(files_in(tmp_path / "copies")) == sorted(Path(file.url) for file in copies)
    made = [os.stat(file.url).st_mtime_ns for file in copies]
    store.put(**{"x/0.txt": b"X"})
    assert list(pipe.read_bytes()) == list((objects | {"x/0.txt": b"X"}).values())
    kept = [os.stat(file.url).st_mtime_ns == date for file, date in zip(copies, made, strict=True)]
    assert kept == [True, False, True, True]
    assert len(pipe.shuffle().loader()) == 4


def test_ranks_fetch_and_extract_once_between_them(server, tmp_path):
    url = server.put("a.tar", tar_bytes([("a", noise(2 << 20))]))
    server.bytes_per_second = 2 << 20
    source = f'print(*(f.url for f in ap.files("{url}").download("{tmp_path}/d", extract=True)))'
    ranks = [subprocess.Popen(script(tmp_path, source), stdout=subprocess.PIPE) for _ in range(3)]
    (path,) = {rank.communicate()[0].decode().strip() for rank in ranks}
    assert Path(path).read_bytes() == noise(2 << 20)
    assert fetches(server) == 1
    assert len(files_in(tmp_path / "d")) == 2


def test_a_killed_download_is_not_trusted_and_holds_no_lock(server, tmp_path):
    url, folder = server.put("a", noise(6 << 20)), tmp_path / "d"
    server.fail_next(STALL_IN_BODY)
    source = f'list(ap.files("{url}", storage=ap.Storage(timeout=100)).download("{folder}"))'
    with subprocess.Popen(script(tmp_path, source)) as process:
        eventually(lambda: any(path.stat().st_size for path in files_in(folder)))
        process.kill()
    server.put("a", b"shorter")
    assert list(ap.files(url).download(folder).read_bytes()) == [b"shorter"]
    assert len(files_in(folder)) == 1


@pytest.mark.parametrize("attributes", [True, False])
@pytest.mark.parametrize("header", ["ETag", "Last-Modified"])
def test_a_copy_is_checked_in_every_epoch(server, tmp_path, monkeypatch, header, attributes):
    if not attributes:
        monkeypatch.delattr(os, "setxattr", raising=False)
    server.headers = {"ETag": None, header: "1"}
    url = server.put("a.tar", tar_bytes([("old", b"1")]))
    with ap.files(url).download(tmp_path, extract=True).loader() as loader:
        assert contents(loader) == contents(loader) == {"old": b"1"}
        assert fetches(server) == 1
        server.put("a.tar", tar_bytes([("new", b"2")]))
        server.headers[header] = "2"
        assert contents(loader) == contents(loader) == {"new": b"2"}
        assert fetches(server) == 2


def test_an_object_without_a_version_is_compared(server, tmp_path, caplog):
    server.headers["ETag"] = None
    pipe = ap.files(server.put("a", b"A")).download(tmp_path)
    (first,) = pipe
    made = os.stat(first.url).st_mtime_ns
    assert [os.stat(file.url).st_mtime_ns for file in pipe] == [made]
    assert "has no ETag or date" in caplog.text
    server.put("a", b"B")
    assert list(pipe.read_bytes()) == [b"B"]


@pytest.mark.parametrize("fault", [503, 403, RESET])
def test_a_store_that_cannot_be_reached_gives_the_copies(server, tmp_path, fault):
    urls = [server.put(str(n), b"%d" % n) for n in range(100)]
    pipe = ap.files(urls, storage=ap.Storage(retries=0)).download(tmp_path).read_bytes()
    expected = list(pipe)
    server.fault = lambda request: fault
    server.requests.clear()
    with pytest.warns(RuntimeWarning, match="may be out of date") as caught:
        assert list(pipe) == expected
    assert len(caught) == 1
    assert fault == 403 or len(server.requests) < 100


def test_the_copy_of_a_deleted_object_needs_a_checksum(server, tmp_path):
    files = ap.files(server.put("a", b"A"))
    list(files.download(tmp_path))
    server.objects.clear()
    with pytest.raises(ap.StorageError, match=r"no longer exists.*checksum="):
        list(files.download(tmp_path))
    server.requests.clear()
    assert list(files.download(tmp_path, checksum=sha256(b"A")).read_bytes()) == [b"A"]
    assert server.requests == []


@pytest.mark.parametrize(("etag", "needed"), [({}, 0), ({"ETag": '"v1"'}, 1)])
def test_a_copy_without_a_note_is_checked_by_its_bytes(server, tmp_path, etag, needed):
    """As an earlier release left them."""

    def forget(data):
        (copy,) = files_in(tmp_path)
        for path in copy.parent.iterdir():
            path.unlink()
        copy.write_bytes(data)
        server.requests.clear()

    server.headers = etag
    list(pipe := ap.files(server.put("a", b"new")).download(tmp_path).read_bytes())
    forget(b"new")
    assert list(pipe) == list(pipe) == [b"new"]
    assert fetches(server) == needed
    forget(b"old")
    assert list(pipe) == [b"new"]


def test_a_resume_notices_a_newer_archive_of_the_same_size(server, tmp_path):
    url = server.put("a.tar", tar_bytes([("a", b"1"), ("b", b"1")]))
    pipe = ap.files(url).download(tmp_path, extract=True)
    states = record(pipe.loader())[2]
    server.put("a.tar", tar_bytes([("c", b"1"), ("d", b"1")]))
    (loader := pipe.loader()).load_state_dict(states[1])
    with pytest.raises(ap.StateError, match="has changed since"):
        list(loader)


def test_a_wrong_checksum_keeps_nothing(server, tmp_path):
    pipe = ap.files(server.put("a", b"A")).download(tmp_path, checksum=sha256(b"B"))
    with pytest.raises(ap.StorageError, match=f"checksum {sha256(b'A')}, not {sha256(b'B')}"):
        list(pipe)
    assert files_in(tmp_path) == []


def test_a_copy_that_no_longer_fits_its_checksum_is_fetched_again(server, tmp_path):
    def fetch(data):
        url = server.put("a.tar", archive := tar_bytes([("m", data)]))
        return list(ap.files(url).download(tmp_path, checksum=sha256(archive), extract=True))

    assert contents(fetch(b"old")) == contents(fetch(b"old")) == {"m": b"old"}
    assert len(server.requests) == 1
    next(tmp_path.glob("*/a.tar")).write_bytes(b"damaged")
    assert contents(fetch(b"old")) == {"m": b"old"}
    assert contents(fetch(b"new")) == {"m": b"new"}
    assert len(server.requests) == 3


def test_checksums_by_name_or_url(server, tmp_path):
    urls = [server.put(name, name.encode()) for name in "abc"]
    checksums = {"a": f"MD5:{hashlib.md5(b'a').hexdigest().upper()}", urls[1]: sha256(b"b")}
    pipe = ap.files(urls).download(tmp_path, checksum=checksums)
    assert list(pipe.take(2).read_bytes()) == [b"a", b"b"]
    with pytest.raises(ap.StorageError, match="no entry for 'c'"):
        list(pipe)


@pytest.mark.parametrize("checksum", ["ab" * 32, "sha256:abc", "crc:00", {"a": "sha256"}])
def test_a_malformed_checksum_is_refused_at_the_call(checksum):
    with pytest.raises(ValueError, match="A checksum looks like"):
        ap.files("a").download("d", checksum=checksum)


def test_names_come_from_the_path_and_stay_inside(server, tmp_path):
    server.fault = lambda request: (200, {}, request.path.encode())
    paths = ["/get?id=1&sig=hush", "/get?id=2", "/a%20b.txt", "/..%2F..%2Fup", "/a", "/a.part"]
    copies = list(ap.source([server.url + path for path in paths]).download(tmp_path))
    assert [Path(file.url).name for file in copies[:4]] == ["get", "get", "a b.txt", ".._.._up"]
    assert len({Path(file.url).read_bytes() for file in copies}) == len(files_in(tmp_path)) == 6
    assert "hush" not in repr([file.url for file in copies])


def test_other_objects_never_share_a_copy(server, tmp_path, monkeypatch):
    server.fault = lambda request: (200, {}, request.path.encode())
    paths = [f"/export?skip={n}&signature=s{n}" for n in (1, 2)]
    pipe = ap.source([server.url + path for path in paths]).download(tmp_path).read_bytes()
    assert list(pipe) == [path.encode() for path in paths]

    with Server() as other:
        for endpoint in (server, other):
            endpoint.fault = lambda request, endpoint=endpoint: (200, {}, endpoint.url.encode())
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint.url)
            pipe = ap.source(["s3://bucket/a"]).download(tmp_path).read_bytes()
            assert list(pipe) == [endpoint.url.encode()]


def test_a_folder_that_cannot_be_written_is_named(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ap.StorageError, match=r"Could not save .*/a as .*Not a directory"):
        list(ap.files(server.put("a", b"A")).download(tmp_path / "file"))


@pytest.mark.parametrize("progress", [True, None])
def test_progress_is_shown_when_asked_for(server, tmp_path, capsys, progress):
    list(ap.files(server.put("a", bytes(2_000_000))).download(tmp_path, progress=progress))
    shown = capsys.readouterr().err
    assert "download: 100%" in shown and "2.00M/2.00M" in shown if progress else shown == ""


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.tar", tar_bytes(MEMBERS)),
        ("a.tar.gz", gzip.compress(tar_bytes(MEMBERS))),
        ("a.zip", zip_bytes(MEMBERS)),
        ("nameless-zip", zip_bytes(MEMBERS)),
        ("nameless-tgz", gzip.compress(tar_bytes(MEMBERS))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_extract_gives_the_files_of_an_archive(server, tmp_path, name, data):
    pipe = ap.files(server.put(name, data)).download(tmp_path, extract=True)
    expected = [(name.removeprefix("./"), data) for name, data in MEMBERS]
    assert list(contents(pipe).items()) == expected


def test_extract_undoes_compression_passes_other_files_and_resumes(server, tmp_path):
    objects = {"a.zip": zip_bytes(MEMBERS), "b.csv.gz": gzip.compress(b"b"), "c.npz": zip_bytes([])}
    files = ap.files([server.put(*pair) for pair in objects.items()])
    copies = check_strictly(lambda on: files.download(tmp_path, extract=True), executors=["inline"])
    assert [Path(file.url).name for file in copies] == ["b.txt", "a.txt", "empty", "b.csv", "c.npz"]
    assert Path(copies[3].url).read_bytes() == b"b"


def test_links_inside_the_archive_work(server, tmp_path):
    data = tar_with_links(
        ("soft", tarfile.SYMTYPE, "sub/a"),
        ("sub/a", b"A"),
        ("hard", tarfile.LNKTYPE, "sub/a"),
        ("latest", tarfile.SYMTYPE, "sub"),
        ("again", tarfile.LNKTYPE, "soft"),
        ("sub/a", b"B"),
    )
    pipe = ap.files(server.put("a.tar", data)).download(tmp_path, extract=True)
    assert contents(pipe) == {"hard": b"A", "soft": b"B", "again": b"B", "sub/a": b"B"}


@pytest.mark.parametrize(
    "build",
    [
        lambda out: tar_bytes([("../../../out/x", b"x")]),
        lambda out: tar_bytes([(f"{out}/x", b"x")]),
        lambda out: zip_bytes([("../../../out/x", b"x")]),
        lambda out: tar_with_links(("l", tarfile.SYMTYPE, str(out)), ("l/x", b"x")),
        lambda out: tar_with_links(("l", tarfile.SYMTYPE, "../../../out/kept")),
        lambda out: tar_with_links(("l", tarfile.LNKTYPE, f"{out}/kept"), ("l", b"x")),
        lambda out: tar_with_links(("l", tarfile.SYMTYPE, str(out)), ("l/x", tarfile.SYMTYPE, ".")),
        lambda out: tar_with_links(("l", tarfile.SYMTYPE, "."), ("l/m", tarfile.SYMTYPE, ".")),
        lambda out: tar_with_links(("a", tarfile.SYMTYPE, "b/.."), ("b", tarfile.SYMTYPE, ".")),
    ],
)
def test_extract_writes_nothing_outside_its_folder(server, tmp_path, build):
    (out := tmp_path / "out").mkdir()
    (out / "kept").write_text("kept")
    with pytest.raises(ap.FormatError, match=r"Can't read .*(outside|two things)"):
        list(ap.files(server.put("archive", build(out))).download(tmp_path / "d", extract=True))
    assert (os.listdir(out), (out / "kept").read_text()) == (["kept"], "kept")
    assert [path.name for path in files_in(tmp_path / "d")] == ["archive"]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("between-members.tar", tar_bytes(MEMBERS)[:1024]),
        ("in-a-member.tar", tar_bytes(MEMBERS)[:2000]),
        ("header.tar", tar_bytes(MEMBERS).replace(b"sub/empty", b"sub/emptx")),
        ("joined.tar", tar_bytes(MEMBERS) * 2),
        ("cut.tar.gz", gzip.compress(tar_bytes(MEMBERS))[:-4]),
        ("cut.zip", zip_bytes(MEMBERS)[:-30]),
        ("page.zip", b"<html>Sign in</html>"),
        ("page.tgz", b"<html>Sign in</html>"),
        ("page.gz", b"<html>Sign in</html>"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_archive_is_an_error_every_time(server, tmp_path, name, data):
    pipe = ap.files(server.put(name, data)).download(tmp_path, extract=True)
    for _ in range(2):
        with pytest.raises(ap.FormatError, match=f"Can't read .*{name}"):
            list(pipe)
    assert len(files_in(tmp_path)) == 1


def zip_with_a_link(target):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("cafXX.txt", b"text")
        link, dos = zipfile.ZipInfo("link"), zipfile.ZipInfo("d\\a.txt")
        link.external_attr, dos.create_system = stat.S_IFLNK << 16, 0
        archive.writestr(link, target)
        archive.writestr(dos, b"A")
    return data.getvalue().replace(b"cafXX", "café".encode())  # UTF-8 without its flag.


def test_a_zips_links_and_names_are_extracted_as_they_are_meant(server, tmp_path):
    pipe = ap.files(server.put("a.zip", zip_with_a_link("café.txt")))
    expected = {"café.txt": b"text", "link": b"text", "d/a.txt": b"A"}
    assert contents(pipe.download(tmp_path, extract=True)) == expected


@pytest.mark.parametrize("target", ["", "..", "missing"])
def test_a_zips_link_that_leads_astray_is_a_plain_file(server, tmp_path, target):
    pipe = ap.files(server.put("a.zip", zip_with_a_link(target))).download(tmp_path, extract=True)
    assert contents(pipe)["link"] == target.encode()
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_a_tars_checksum_file_is_no_tar(server, tmp_path):
    pipe = ap.files(server.put("a.tar.sha256", b"12ab")).download(tmp_path, extract=True)
    assert list(pipe.read_bytes()) == [b"12ab"]
