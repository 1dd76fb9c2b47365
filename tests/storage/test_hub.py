"""hf:// URLs, and links that redirect as the Hub's do."""

import asyncio
import io
import json
import pickle
import re
import shutil
import socket
import threading
import time
import traceback
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, noise, record, run_ranks, through_json
from hubs import TOKEN, Hub
from huggingface_hub import constants
from sample_files import zip_bytes
from servers import CUT, RESET, Server

import asyncpipe as ap

MB = 1 << 20
SET = "hf://datasets/own/set"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        hub.stand_in(monkeypatch, tmp_path)
        yield hub


@pytest.fixture(params=["hf", "link"])
def root(request, hub):
    return SET if request.param == "hf" else f"{hub.site.url}/datasets/own/set/resolve/main"


def lines(name, count):
    return "".join(f"{name} {n}\n" for n in range(count)).encode()


def read(url, *span, **settings):
    return ap.run(ap.read(url, *span, storage=ap.Storage(**settings)))


def parquet(rows):
    file = io.BytesIO()
    table = pa.table({"n": range(rows), "noise": [noise(20_000, n) for n in range(rows)]})
    pq.write_table(table, file, row_group_size=2)
    return file.getvalue()


def test_a_large_file_costs_one_resolve(hub, root):
    hub.push({"a": (data := noise(21 * MB))})
    hub.cdn.bytes_per_second = 40 * MB
    assert read(f"{root}/a") == data
    assert (hub.api_calls, hub.resolves) == (0, 1)
    assert len(hub.cdn.requests) > 2


@pytest.mark.parametrize("signs_ranges", [False, True])
def test_the_ranges_of_a_parquet_file_share_a_link(hub, root, signs_ranges):
    hub.push({"a.parquet": parquet(20)})
    hub.signs_ranges = signs_ranges
    assert [row["n"] for row in ap.files([f"{root}/a.parquet"]).read_parquet()] == list(range(20))
    assert hub.resolves == 1 + signs_ranges


def test_epochs_and_slices_share_a_link(hub):
    hub.push({"a": (data := noise(5000))})

    async def part(n):
        return await ap.read(f"{SET}/a", 100 * n, 100 * n + 100)

    with ap.source(range(50)).map(part).loader() as loader:
        assert b"".join(loader) == b"".join(loader) == data
    assert (hub.api_calls, hub.resolves) == (0, 1)


@pytest.mark.parametrize(
    "refusal", [None, 400, 410, (200, {}, b"<html>"), (302, {"Location": "/"})]
)
def test_a_link_that_expires_is_renewed_once(hub, root, refusal):
    hub.push({"a.parquet": parquet(20)})

    def expire(request):
        hub.signature = int(len(hub.cdn.requests) > 4)
        return refusal if hub.signature and request.path.endswith("=0") else None

    hub.cdn_fault = expire
    rows = ap.files([f"{root}/a.parquet"], storage=ap.Storage(retries=0)).read_parquet()
    assert [row["n"] for row in rows] == list(range(20))
    assert hub.resolves == 2


def test_links_that_are_good_for_one_request(server):
    server.put("b", parquet(8))
    used = set()

    def once_only(request):
        if request.path == "/a":
            return 302, {"Location": f"/b?ticket={id(request)}"}
        return 403 if request.path in used else used.add(request.path)

    server.fault = once_only
    assert [row["n"] for row in ap.files(f"{server.url}/a").read_parquet()] == list(range(8))


@pytest.mark.slow
def test_a_link_that_keeps_failing_gives_way_to_another(server):
    server.put("b", data := noise(5 * MB))
    faults = iter([CUT])

    def mirrors(request):
        if request.path == "/a":
            return 302, {"Location": f"/b?mirror={len(server.requests)}"}
        return next(faults, 503) if request.path.endswith("=1") else None

    server.fault = mirrors
    assert read(f"{server.url}/a") == data


def test_a_redirect_that_moves_is_followed_in_the_next_epoch(hub):
    hub.push({"a.parquet": parquet(6)})
    url = f"{hub.site.url}/datasets/own/set/resolve/main/a.parquet"
    with ap.files(url).read_parquet().loader() as loader:
        assert len(list(loader)) == 6
        hub.push({"a.parquet": parquet(8)})
        list(loader)  # It may have had a head start.
        assert len(list(loader)) == 8


@pytest.mark.parametrize(
    ("url", "repo", "branch"),
    [
        ("hf://own/net", "models/own/net", "main"),
        ("hf://models/own/net@v1.0", "models/own/net", "v1.0"),
        ("hf://spaces/own/app", "spaces/own/app", "main"),
        (f"{SET}@refs/convert/parquet", "datasets/own/set", "refs/convert/parquet"),
        (f"{SET}@refs%2Fconvert%2Fparquet", "datasets/own/set", "refs/convert/parquet"),
        (f"{SET}@refs/pr/12", "datasets/own/set", "refs/pr/12"),
        (f"{SET}@COMMIT", "datasets/own/set", "old"),
    ],
)
def test_kinds_of_repository_revision_and_name(hub, url, repo, branch):
    files = {"d e/100% é#@+.txt": b"small", "d e/empty": b"", "large": noise(2000)}
    hub.push({"other": b""}, repo)
    url = url.replace("COMMIT", hub.push(files, repo, branch))
    expected = [(f"{url}/{name}", len(data)) for name, data in files.items()]
    assert [(file.url, file.size) for file in ap.files(url)] == expected
    assert list(ap.files(f"{url}/d e").read_bytes()) == [b"small", b""]
    for name, data in files.items():
        assert [(file.url, file.size) for file in ap.files(f"{url}/{name}")] == [
            (f"{url}/{name}", len(data))
        ]
        assert read(f"{url}/{name}", 1, 4) == data[1:4]


@pytest.mark.slow
def test_the_examples_in_the_docs(hub):
    hub.push({"data/0.parquet": parquet(2)}, "datasets/owner/name")
    card = b"---\nconfigs: [{config_name: de}]\n---"
    hub.push({"README.md": card, "test.parquet": parquet(3)}, "datasets/owner/name", "v2")
    hub.push({"de/train/0000.parquet": parquet(4)}, "datasets/owner/name", "refs/convert/parquet")
    page = (ROOT / "docs/hub.md").read_text().replace("https://mirror.example", hub.site.url)
    names = {"ap": ap, "token": TOKEN}
    for block in re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(block, names)
    assert [len(list(names[name])) for name in ("pipe", "train", "german", "copy")] == [2, 2, 3, 4]
    hub.guarded["datasets/owner/name"] = "GatedRepo"
    assert len(list(ap.files("hf://datasets/owner/name", storage=names["storage"]))) == 1


def test_a_renamed_private_repository(hub):
    hub.push({"a": b"small", "b": noise(2000)}, "datasets/new/name")
    hub.renamed["datasets/own/set"], hub.guarded["datasets/new/name"] = "new/name", "RepoNotFound"
    files = ap.files(SET, storage=ap.Storage({"token": TOKEN}))
    assert list(files.read_bytes()) == [b"small", noise(2000)]


@pytest.mark.parametrize(
    ("pattern", "count", "calls"),
    [
        ("", 120, 1 + 4),
        ("/data/**/*.txt", 120, 1 + 4),
        ("/data/*/train/*.txt", 60, 1 + 1 + 4),
        ("/data/l0[12]/train/*", 4, 1 + 1 + 4),
        ("/data/l07*/train/*", 2, 1 + 3),
        ("/data/l07/test/*", 2, 1 + 1),
    ],
)
def test_a_listing_takes_few_calls(hub, pattern, count, calls):
    parts = [(n, split, k) for n in range(30) for split in ("test", "train") for k in range(2)]
    hub.push({f"data/l{n:02}/{split}/{k}.txt": b"" for n, split, k in parts})
    hub.page_size = 60
    urls = [file.url for file in ap.files(SET + pattern)]
    assert (len(set(urls)), len(urls), urls) == (count, count, sorted(urls))
    assert (hub.api_calls, hub.resolves) == (calls, 0)


@pytest.mark.parametrize("pattern", ["/*", "/{0..3}"])
def test_a_push_changes_neither_a_run_nor_its_resumption(hub, pattern):
    def push(version):
        hub.push({str(n): lines(f"{version} {n}", 200) for n in range(4)})

    def push_after_one_file(request):
        if hub.resolves > 1:
            push("new")

    push("old")
    hub.fault = push_after_one_file
    pipe = ap.files(SET + pattern).read_lines()
    expected = [f"old {n} {k}" for n in range(4) for k in range(200)]
    loader = pipe.loader()

    async def epoch():  # Without `async with`, each has its own connections.
        return [(line, through_json(loader.state_dict())) async for line in loader]

    for _ in range(2):
        got, states = zip(*asyncio.run(epoch()), strict=True)
        assert list(got) == expected
    with pipe.loader() as other:
        assert {line[:3] for line in other} == {"new"}
        other.load_state_dict(states[250])
        assert list(other) == expected[251:]
    hub.revisions["datasets/own/set"].pop(next(iter(hub.commits)))
    with pipe.loader() as other:
        other.load_state_dict(states[250])
        with pytest.raises(ap.StorageError, match="no longer has the commit"):
            list(other)


@pytest.mark.slow
def test_ranks_that_meet_different_commits_say_so(hub, tmp_path):
    files = {str(n): lines(n, 50) for n in range(4)}
    hub.push(files)
    lock = threading.Lock()

    def push_after_each_answer(request):
        with lock:
            if "/revision/" in request.path:
                commit = hub.push(files)
                return 200, {}, json.dumps({"sha": commit}).encode()
        return None

    hub.fault = push_after_each_answer
    source = """
        import json, os, sys
        os.environ.update(HF_ENDPOINT=sys.argv[1], HF_HOME=".", HF_TOKEN="hf_dummy")
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="0")
        import torch.distributed as dist
        dist.init_process_group("gloo")
        pipe, errors = ap.files("hf://datasets/own/set").read_lines(), []
        for make in (pipe.shard().loader, pipe.to_torch):
            try:
                errors.append(len(list(iter(make()))))
            except ap.RankError as error:
                errors.append(str(error))
            dist.barrier()
        with open(f"{dist.get_rank()}.json", "w") as file:
            json.dump(errors, file)
        dist.destroy_process_group()
    """
    for outcomes in zip(*run_ranks(tmp_path, source, 2, hub.site.url), strict=True):
        assert "The repository changed while they were starting" in str(outcomes)


@pytest.mark.slow
def test_kept_results_go_stale_with_their_files(hub, tmp_path):
    pipe = ap.files(f"{SET}/*.txt").read_lines().cache(tmp_path / "kept")
    for text, readme, resolves in [(b"a", b"", 1), (b"a", b"new", 0), (b"b", b"new", 1)]:
        hub.push({"a.txt": text * 1000, "README.md": readme})
        hub.site.requests.clear()
        assert list(pipe) == [text.decode() * 1000]
        assert hub.resolves == resolves


@pytest.mark.slow
def test_a_copy_is_used_until_its_file_changes(hub, tmp_path):
    storage = ap.Storage(cache=tmp_path / "cache")
    cached = ap.files(SET, storage=storage).read_bytes()
    for pipe in (cached, ap.files(SET).download(tmp_path / "copies").read_bytes()):
        hub.push({"a": noise(5000), "b": noise(5000, 1)})
        assert list(pipe) == [noise(5000), noise(5000, 1)]
        hub.push({"a": noise(5000), "b": noise(5000, 2)})
        hub.cdn.requests.clear()
        assert list(pipe) == [noise(5000), noise(5000, 2)]
        assert sum(r.headers.get("Range") != "bytes=0-0" for r in hub.cdn.requests) == 1


@pytest.mark.parametrize("source", ["option", "variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, source, monkeypatch, tmp_path):
    hub.push({"a.parquet": parquet(8), "b": b"small"})
    hub.guarded["datasets/own/set"] = "GatedRepo"
    if source == "variable":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    elif source == "file":
        (tmp_path / "token").write_text(TOKEN + "\n")
    storage = ap.Storage({"token": TOKEN} if source == "option" else {}, retries=0)
    assert len(list(ap.files(f"{SET}/*.parquet", storage=storage).read_parquet())) == 8
    assert ap.run(ap.read(f"{SET}/b", -2, storage=storage)) == b"ll"
    assert hub.resolves == 2
    assert {request.headers["Authorization"] for request in hub.cdn.requests} == {None}
    for fault in (401, 403, 503, RESET, (307, {"Location": "/"})):
        hub.fault = lambda request, fault=fault: fault
        with pytest.raises(ap.StorageError) as caught:
            list(ap.files([f"{SET}/b"], storage=storage).read_bytes())
        assert TOKEN not in "".join(traceback.format_exception(caught.value))
    hub.fault = lambda request: None
    with pytest.raises(ap.StorageError, match="gated"):
        read(f"{SET}/b", options={"token": False})


@pytest.mark.parametrize("in_session", [False, True])
def test_a_reused_link_gets_none_of_the_first_hosts_credentials(hub, in_session):
    hub.push({"a.parquet": parquet(8)})
    hub.guarded["datasets/own/set"] = "GatedRepo"
    options = {"headers": {"Authorization": f"Bearer {TOKEN}", "Cookie": "a=b", "X-Own": "1"}}
    storage = ap.Storage({"client_kwargs": options} if in_session else options)
    url = f"{hub.site.url}/datasets/own/set/resolve/main/a.parquet"
    assert len(list(ap.files(url, storage=storage).read_parquet())) == 8
    sent = {tuple(map(r.headers.get, options["headers"])) for r in hub.cdn.requests}
    assert (sent, hub.resolves) == ({(None, None, "1")}, 1)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://datasets/own/gated/*", "gated: accept its terms.*HF_TOKEN"),
        ("hf://datasets/own/gated/a", "gated: accept its terms.*HF_TOKEN"),
        ("hf://own/set/a", "no such repository, or it is private.*hf://datasets/"),
        (f"{SET}@typo/*", "no such revision"),
        (f"{SET}/b", "No files match"),
        (f"{SET}/b/*", "No files match"),
        ("hf://datasets/squad", "looks like hf://datasets/owner/name"),
        ("hf://datasets/own/*/a", "only the path may have wildcards"),
    ],
)
def test_errors_name_the_cause(hub, url, message):
    hub.push({"a": b""})
    hub.push({"a": b""}, "datasets/own/gated")
    hub.guarded["datasets/own/gated"] = "GatedRepo"
    with pytest.raises(ap.StorageError, match=message):
        list(ap.files(url))


def test_offline_mode_sends_nothing_and_uses_a_download(hub, monkeypatch, tmp_path):
    hub.push({"a": b"a"})
    pipe = ap.files([f"{SET}/a", f"{SET}/a"]).download(tmp_path).read_bytes()
    assert list(pipe) == [b"a", b"a"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.site.requests.clear()
    with pytest.warns(RuntimeWarning, match="HF_HUB_OFFLINE"):
        assert list(pipe) == [b"a", b"a"]
    assert not hub.site.requests


@pytest.mark.slow
def test_network_errors_are_retried(hub):
    hub.push({"a": noise(5000)})
    cut = 200, {"Content-Length": 100, "Connection": "close"}, b"["
    faults = iter([RESET, None, cut, None, 502, RESET])
    hub.fault = lambda request: next(faults, None)
    cdn_faults = iter([CUT, 503])
    hub.cdn_fault = lambda request: next(cdn_faults, None)
    assert list(ap.files(f"{SET}/*").read_bytes()) == [noise(5000)]


@pytest.mark.parametrize("route", ["/tree/", "/resolve/"])
def test_a_wait_may_be_longer_than_the_timeout_and_the_backoff(hub, route, monkeypatch, caplog):
    hub.push({"a": noise(5000)})
    limits = [(429, {"RateLimit": '"api";r=0;t=290'})]
    hub.fault = lambda request: limits.pop() if limits and route in request.path else None
    waits, sleep = [], asyncio.sleep

    def hurried(seconds):
        waits.append(seconds)
        return sleep(0 if seconds > 100 else seconds)

    monkeypatch.setattr(asyncio, "sleep", hurried)
    assert list(ap.files(SET, storage=ap.Storage(retries=1)).read_bytes()) == [noise(5000)]
    assert 290 <= max(waits) < 291
    assert "in 290 s" in caplog.text
    assert "HF_TOKEN" in caplog.text


@pytest.mark.slow
def test_waiting_for_the_allowance_uses_up_no_tries(hub, root):
    hub.push(files := {str(n): noise(1000, n) for n in range(12)})
    lock, served = threading.Lock(), []

    def three_a_second(request):
        with lock:
            if sum(at > time.monotonic() - 1 for at in served) >= 3:
                return 429, {"RateLimit": '"resolvers";r=0;t=1'}
            return served.append(time.monotonic())

    hub.fault = three_a_second
    pipe = ap.files(f"{root}/{{0..11}}", storage=ap.Storage(retries=2)).read_bytes(concurrency=12)
    assert list(pipe) == list(files.values())


def test_an_allowance_that_is_never_renewed_is_an_error(hub, root):
    hub.fault = lambda request: (429, {"RateLimit": '"resolvers";r=0;t=0'})
    with pytest.raises(ap.StorageError, match=r"after 3 tries.*429"):
        read(f"{root}/a", retries=2)


@pytest.mark.slow
def test_hedges_spend_none_of_the_allowance(hub, root):
    hub.push({str(n): noise(1000, n) for n in range(44)})
    hub.fault = lambda request: time.sleep(0.2 * request.path.endswith(("/41", "/42")))
    storage = ap.Storage(hedge=0.02, timeout=60)
    assert len(list(ap.files(f"{root}/{{0..43}}", storage=storage).read_bytes(concurrency=1))) == 44
    assert hub.resolves == 44


def test_a_proxy_from_the_environment_is_used(hub, monkeypatch):
    hub.push({"a": b"a"})
    with Server() as proxy, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy.fault = lambda request: hub.answer(request)
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "elsewhere")
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert [
            file.size for file in ap.files(SET, storage=ap.Storage({"endpoint": endpoint}))
        ] == [1]


@pytest.mark.slow
def test_a_chain_retries_the_clients_network_errors(hub):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("inner", noise(2000))
    hub.push({"a.zip": file.getvalue()})
    faults = iter([RESET, (429, {"RateLimit": '"api";r=0;t=0'})])
    hub.fault = lambda request: next(faults, None) if "own/set" in request.path else None
    assert read(f"zip://inner::{SET}/a.zip") == noise(2000)


@pytest.mark.slow
@pytest.mark.parametrize(("repo", "url"), [("datasets/own/set", SET), ("models/a/b", "hf://a/b")])
def test_an_archives_members_are_of_one_commit_and_cost_no_call_each(hub, repo, url):
    old, new = (zip_bytes([(str(n), data) for n in range(40)]) for data in (b"old", b"new"))

    async def push(file):
        hub.push({"a.zip": new}, repo)
        return file

    hub.push({"a.zip": old}, repo)
    hub.guarded[repo], storage = "GatedRepo", ap.Storage({"hf": {"token": TOKEN}})
    files = ap.files(f"zip://*::{url}/a.zip", storage=storage)
    pipe = files.map(push).read_bytes()
    with pipe.loader() as loader:
        got, _, states = record(loader)
    assert got == [b"old"] * 40
    assert hub.api_calls < 10
    with pipe.loader() as loader:
        loader.load_state_dict(states[10])
        assert list(loader) == [b"old"] * 30
    assert set(files.read_bytes()) == {b"new"}


@pytest.mark.slow
def test_a_copy_of_a_dataset_keeps_its_commit(hub):
    hub.push({str(n): b"old" for n in range(4)})
    with ap.files(SET).read_bytes().to_torch() as dataset:
        next(iter(dataset))
        hub.push({str(n): b"new" for n in range(4)})
        with pickle.loads(pickle.dumps(dataset)) as copy:
            assert set(copy) == {b"old"}


RELEASED = {"data/a.txt": lines("a", 20), "data/b.txt": lines("b", 300)}


@pytest.mark.parametrize("name", ["small", "large", "unusual pointer"])
def test_a_state_of_the_release_resumes(hub, name):
    state = json.loads((ROOT / "tests/fixtures/hub/states.json").read_text())[name]["state"]
    hub.line_end = "\r\n" if name == "unusual pointer" else "\n"
    hub.push(RELEASED)
    pipe = ap.files(f"{SET}/data/*.txt").read_lines()
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        assert (
            list(loader) == b"".join(RELEASED.values()).decode().splitlines()[state["delivered"] :]
        )
    assert (hub.api_calls <= 3) == (name != "unusual pointer")
    hub.push({name: data.upper() for name, data in RELEASED.items()})
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError, match="has changed since"):
            list(loader)


def test_a_cache_of_the_release_opens(hub, tmp_path):
    hub.push(RELEASED)
    storage = ap.Storage(cache=shutil.copytree(ROOT / "tests/fixtures/hub/cache", tmp_path / "c"))
    assert list(ap.files(f"{SET}/data", storage=storage).read_bytes()) == list(RELEASED.values())
    requests = [r for r in hub.site.requests + hub.cdn.requests if "/api/datasets" not in r.path]
    assert {request.headers["Range"] for request in requests} == {"bytes=0-0"}


def test_a_host_asks_the_same_hub_with_the_same_token_and_keeps_the_commit(
    hub, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")  # What a new process would take.
    hub.push({"a": b"first"})
    hub.guarded["datasets/own/set"] = "GatedRepo"
    (tmp_path / "token").write_text(TOKEN)
    pipe = ap.files(f"{SET}/*", storage=ap.Storage(retries=0)).read_bytes().repeat(2)
    with pipe.to_torch() as dataset:
        assert "in a host process" in dataset.graph()
        assert next(iter(dataset)) == b"first"
        state = dataset.state_dict()
    hub.push({"a": b"second", "b": b"new"})
    with pipe.to_torch() as dataset:
        dataset.load_state_dict(state)
        assert list(dataset) == [b"first"]
