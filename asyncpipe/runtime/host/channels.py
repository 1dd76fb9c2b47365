"""A host process's sockets. It serves its parent until that closes the loader."""

import os
import pickle
import socket
import threading
import traceback
from contextlib import suppress
from typing import Any

import numpy as np

from asyncpipe.bridge.arrays import Stack
from asyncpipe.bridge.pools.fork_server import closed_in_forks, end_spare_servers
from asyncpipe.bridge.transport import wire
from asyncpipe.bridge.transport.relay import Announcements, Lender
from asyncpipe.bridge.transport.serialization import joined
from asyncpipe.bridge.worker.lifecycle import end_process
from asyncpipe.engine.concurrency.threads import NAME
from asyncpipe.runtime.host.collector import Collector
from asyncpipe.runtime.host.feed import Feed
from asyncpipe.runtime.host.server import HostServer
from asyncpipe.runtime.hosting.messages import CLOSE, DRAIN, MORE, REPORT, RETURN

_POLL_SECONDS = 0.02  # While a feed waits for an item, it looks this often for a command.
_MOST_BY_SOCKET = 16 << 10  # Larger pickles go by shared memory, so that no read of one blocks.


def serve(control: int, collector: Collector) -> None:
    server, lender = HostServer(), Lender()
    sock = _socket(control)
    with suppress(EOFError, ConnectionError):
        while True:
            command, body, fd = wire.receive(sock)
            if command == REPORT:
                wire.send(sock, server.news(), [])
                continue
            if command == RETURN:
                lender.take_back(pickle.loads(body))
                continue
            assert fd is not None, "The host has too many open files."
            channel = _FeedSender(_socket(fd), server.open(pickle.loads(body)), lender)
            threading.Thread(
                target=channel.serve, args=(collector,), name=NAME, daemon=True
            ).start()
            del body, channel
    server.close()
    end_spare_servers()
    with suppress(OSError):
        wire.send(sock, server.news(last=True), [])
    end_process(server.jobs)


class _FeedSender:
    """Sends one feed's messages, each when it is asked for."""

    def __init__(self, sock: socket.socket, feed: Feed, lender: Lender) -> None:
        self._socket = sock
        self._feed = feed
        self._lender = lender
        self._segments = Announcements()

    def serve(self, collector: Collector) -> None:
        feed, asked, last_read = self._feed, False, 0
        try:
            while True:
                if asked and not feed.ended and not wire.wait_for(self._socket.fileno()):
                    if feed.wait(_POLL_SECONDS):
                        asked = False
                        with suppress(ConnectionError):  # Its last command says what it has read.
                            self._send(*feed.message())
                        collector.after_message(feed.runs_users_code)
                    continue
                command, argument = wire.receive(self._socket)[0]
                if command == MORE:
                    self._lender.take_back(argument)
                    asked = True
                elif command == DRAIN:
                    feed.drain()
                elif command == CLOSE:
                    last_read, returned = argument
                    self._lender.take_back(returned)
                    self._lender.take_back_unread(self._segments, last_read)
                    return
        except (EOFError, ConnectionError):
            pass  # Without a word of what it has read, all that it was lent stays lent.
        except Exception:
            traceback.print_exc()
            os._exit(1)
        finally:
            feed.close()
            self._socket.close()
            collector.after_feed(feed.failed)

    def _send(self, parts: list[Any], shared: list[Stack]) -> None:
        if len(body := joined(parts)) > _MOST_BY_SOCKET:
            shared.append(Stack(np.frombuffer(body, np.uint8), np.dtype("u1"), None))
            body = b""
        loan = self._lender.lend(shared, self._segments)
        for segment, fd in self._segments.new():
            wire.send(self._socket, segment, [], fd)
        wire.send(self._socket, loan, [body])


def _socket(fd: int) -> socket.socket:
    """The parent learns of this process's death from it, so no child may hold it open."""
    sock = socket.socket(fileno=fd)
    sock.set_inheritable(False)
    sock.setblocking(True)
    closed_in_forks.add(sock)
    return sock
