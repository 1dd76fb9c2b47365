"""Many small objects in a row are read by a minimal client, which must act as the full one."""

import asyncio
import gzip
import os
import socket
import ssl

import pytest
import trustme
from helpers import run_script
from servers import CUT, RESET, Server
from stores import on

import asyncpipe as ap
from asyncpipe.storage.backends.small_objects import SmallObjectClient

COUNT = 60
LATE = 40  # By this object, the small-object client has taken over.


def fill(store, name="{}", count=COUNT, **instead):
    contents = [instead.get(f"n{n}", b"object %d" % n) for n in range(count)]
    store.put(**{name.format(n): data for n, data in enumerate(contents)})
    return [f"{store.root}/{name.format(n)}" for n in range(count)], contents


def one_by_one(store, urls, on_error="raise", **settings):
    storage = store.storage(**{"hedge": False, **settings})
    return ap.source(urls).read_bytes(storage=storage, concurrency=1, on_error=on_error)


def at_late(fault, times=1):
    left = [fault] * times
    return lambda request: left.pop() if left and request.path.endswith(f"/{LATE}") else None


@on("minio-obstore")
@pytest.mark.parametrize("name", ["{}", "a b+c=é&%20~*'({})"])
def test_a_real_store_takes_its_signatures(store, name):
    urls, contents = fill(store, name)
    assert list(one_by_one(store, urls)) == contents
    assert len(store.server.requests) == COUNT
    assert store.server.requests[LATE].headers["User-Agent"] == "asyncpipe"


@on("moto-obstore")
def test_a_session_token_and_the_payer_are_signed(store):
    urls, contents = fill(store)
    store.options |= {"token": "dummy-token", "requester_pays": True}
    assert list(one_by_one(store, urls)) == contents
    headers = store.server.requests[LATE].headers
    assert headers["x-amz-security-token"] == "dummy-token"
    assert "x-amz-request-payer;x-amz-security-token, " in headers["Authorization"]


@on("http")
@pytest.mark.parametrize(("name", "query"), [("{}", ""), ("{}", "?sig=a%2Fb"), ("é {}", "")])
def test_requests_are_those_that_the_full_client_makes(store, name, query):
    urls, contents = fill(store, name)
    store.options = {"headers": {"Authorization": "Bearer dummy"}}
    assert list(one_by_one(store, [url + query for url in urls])) == contents
    early, late = store.server.requests[4], store.server.requests[44]
    assert (late.path.replace("44", "4"), dict(late.headers)) == (early.path, dict(early.headers))
    assert store.server.connections == (1 if "é" in name else 2)


def test_a_query_without_a_path_is_not_taken_for_one(server):
    server.put("", b"right")
    server.put("a", b"wrong")
    assert set(ap.source([f"{server.url}?file=/a"] * COUNT).read_bytes(concurrency=1)) == {b"right"}


@on("http")
def test_a_body_that_is_slower_than_the_timeout_is_not_given_up_on_again_and_again(store):
    urls, contents = fill(store, count=22, **{f"n{n}": bytes(400_000) for n in (18, 19, 20)})
    store.server.bytes_per_second = 500_000
    assert list(one_by_one(store, urls, timeout=0.5)) == contents
    assert len(store.server.requests) == 23


@pytest.mark.parametrize("limit", [128, 256, 512])
def test_several_sites_under_a_low_limit_on_open_files(tmp_path, limit):
    source = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[1]),) * 2)
        urls = [url for url in sys.argv[2:] for _ in range(400)]
        storage = ap.Storage(retries=0, hedge=False)
        print(len(list(ap.source(urls).read_bytes(storage=storage))))
    """
    with Server() as first, Server() as second, Server() as third:
        urls = [server.put("a", b"a") for server in (first, second, third)]
        assert run_script(tmp_path, source, str(limit), *urls) == "1200\n"


@on("http", "moto-obstore")
def test_large_empty_and_missing_objects_among_them(store):
    odd = {"n30": b"", "n31": os.urandom(1 << 20), "n50": os.urandom(3 << 20)}
    urls, contents = fill(store, count=120, **odd)
    urls.insert(LATE, f"{store.root}/missing")
    errors = []
    assert list(one_by_one(store, urls, errors.append)) == contents
    assert [type(error.__cause__) for error in errors] == [FileNotFoundError]


@on("http", "moto-obstore")
@pytest.mark.parametrize("fault", [503, CUT, RESET, (500, {"Content-Length": None}, b"oh")])
def test_a_fault_is_retried(store, fault):
    urls, contents = fill(store)
    store.server.fault = at_late(fault, times=2)
    with one_by_one(store, urls).loader() as loader:
        assert list(loader) == contents
        assert loader.stats()["read_bytes"].retries in (1, 2)  # A kept connection may just drop.


@on("http")
def test_the_tries_run_out_and_retry_after_is_obeyed(store):
    urls, _ = fill(store)
    store.server.fault = at_late((429, {"Retry-After": "0.5"}), times=9)
    with pytest.raises(ap.StorageError, match=f"/{LATE} after 2 tries.*429"):
        list(one_by_one(store, urls, retries=1))
    first, second = store.server.requests[LATE:]
    assert second.time - first.time >= 0.5


@on("http")
@pytest.mark.parametrize(
    "reply",
    [
        (302, {"Location": "/data/elsewhere"}),
        (200, {"Content-Encoding": "gzip"}, gzip.compress(b"other")),
        (200, {"Content-Length": None}, b"other"),
        (200, {"Content-Length": None, "Transfer-Encoding": "chunked"}, b"5\r\nother\r\n0\r\n\r\n"),
        (200, {"Connection": "close"}, b"other"),
    ],
)
def test_replies_of_other_kinds(store, reply):
    urls, contents = fill(store)
    store.put(elsewhere=b"other")
    store.server.fault, contents[LATE] = at_late(reply, times=2), b"other"
    assert list(one_by_one(store, urls, retries=0)) == contents


@on("http")
@pytest.mark.parametrize("settings", [{"hedge": 0.05, "timeout": 600}, {"timeout": 0.3}])
def test_a_stalled_request_is_made_again(store, settings):
    urls, contents = fill(store)
    store.server.fault = at_late("stall in body")
    assert list(one_by_one(store, urls, **settings)) == contents


@pytest.mark.parametrize("name", ["127.0.0.1", "another.invalid"])
def test_certificates_are_checked(tmp_path, monkeypatch, name):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    source = """
        import sys
        print(len(list(ap.source(sys.argv[1:] * 60).read_bytes(concurrency=1))))
    """
    with Server(tls=tls) as server:
        # From the first request on, new connections are shown this certificate.
        server.fault = lambda request: authority.issue_cert(name).configure_cert(tls)
        assert run_script(tmp_path, source, server.put("a", b"a")) == "60\n"
        assert (server.connections > 1) == (name == "127.0.0.1")


@on("http", "moto-obstore")
def test_the_two_clients_share_one_count_of_retries(store):
    urls, _ = fill(store)
    store.server.fault = at_late((500, {}), times=99)
    with pytest.raises(ap.StorageError, match="after 3 tries"):
        list(one_by_one(store, urls, retries=2))
    assert sum(request.path.endswith(f"/{LATE}") for request in store.server.requests) == 3


@pytest.fixture
def small_replies(monkeypatch):
    """What the small-object client made of each request."""
    replies, get = [], SmallObjectClient.get

    async def noting(self, request):
        replies.append(reply := await get(self, request))
        return reply

    monkeypatch.setattr(SmallObjectClient, "get", noting)
    return replies


@on("http")
@pytest.mark.parametrize("status", [400, 403])
def test_refused_objects_do_not_turn_it_off(store, status, small_replies):
    urls, contents = fill(store)
    bad = (16, 30, 31, 45)
    store.server.statuses = {f"/data/{n}": status for n in bad}
    assert list(one_by_one(store, urls, "skip")) == [
        c for n, c in enumerate(contents) if n not in bad
    ]
    assert len(small_replies) == COUNT - 16


@on("http")
def test_a_store_that_refuses_only_this_client_costs_few_requests(store, small_replies):
    urls, contents = fill(store)
    seen = {f"/data/{n}" for n in range(16)}
    store.server.fault = lambda request: (
        None if request.path in seen else seen.add(request.path) or 400
    )
    pipe = one_by_one(store, urls[:19] + urls[:16])
    assert list(pipe) == contents[:19] + contents[:16]
    assert small_replies == [None] * 3


def test_an_address_that_does_not_answer_is_passed_over(server, monkeypatch, small_replies):
    url = server.put("a", b"a").replace("127.0.0.1", "localhost")
    server.headers["Connection"] = "close"
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.socket() as filler:
        filler.connect(full.getsockname())  # Further connections now get no answer.
        good = socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", server.server_port)
        silent = *good[:4], full.getsockname()
        tried = []

        async def read():
            loop = asyncio.get_running_loop()
            connect = loop.sock_connect
            loop.sock_connect = lambda sock, address: (
                tried.append(address) or connect(sock, address)
            )
            storage = ap.Storage(retries=0, hedge=False)
            return await ap.source([url] * 30).read_bytes(storage=storage, concurrency=1).to_list()

        # The full client looks it up first, and keeps the answer.
        answers = iter([[good]])
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: next(answers, [silent, good]))
        assert asyncio.run(read()) == [b"a"] * 30
    assert small_replies == [b"a"] * 14
    assert 1 <= tried.count(silent[4]) < 7
