"""One HTTP/2 connection carries many requests, so ending one must leave it alone."""

import asyncio
import socket
import threading

import pytest

from stallwatch import HttpLimits, StallError
from stallwatch.http import DeadlineExceeded, protect
from support import PATIENCE, until
from support.http_clients import in_thread
from support.idle_time import settle

pytest.importorskip("h2")

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived


class Server:
    """Takes one connection. It answers / at once, and other paths when it is told to."""

    def __init__(self, listener):
        self.url, self.waiting = f"http://127.0.0.1:{listener.getsockname()[1]}", {}
        self._h2, self._lock = H2Connection(H2Configuration(client_side=False)), threading.RLock()
        threading.Thread(target=self._serve, args=[listener], daemon=True).start()

    def _serve(self, listener):
        self._peer, _ = listener.accept()
        self._h2.initiate_connection()
        with self._peer:
            while data := self._peer.recv(65536):
                with self._lock:
                    for event in self._h2.receive_data(data):
                        if isinstance(event, RequestReceived):
                            self.waiting[dict(event.headers)[b":path"].decode()] = event.stream_id
                    if "/" in self.waiting:
                        self.answer("/")
                    self._peer.sendall(self._h2.data_to_send())

    def answer(self, path):
        with self._lock:
            stream = self.waiting.pop(path)
            self._h2.send_headers(stream, [(":status", "200")])
            self._h2.send_data(stream, b"fine", end_stream=True)
            self._peer.sendall(self._h2.data_to_send())


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Server(listener)


@pytest.fixture(params=["Client", "AsyncClient"])
def client(request, library, server):
    kind = getattr(library, request.param)
    return kind(http1=False, http2=True, verify=False, timeout=None, base_url=server.url)


async def get(client, path, step=None):
    if hasattr(client, "aclose"):
        return await (step.acall(client.get, path) if step else client.get(path))
    call = in_thread(step.call, client.get, path) if step else in_thread(client.get, path)
    return await asyncio.wrap_future(call)


async def started(server, path, request):
    task = asyncio.ensure_future(request)
    await asyncio.to_thread(until, lambda: path in server.waiting)
    await asyncio.to_thread(settle)  # so that it is the one that reads the socket
    return task


async def test_a_deadline_spares_the_connection_that_other_streams_share(client):
    protect(client, HttpLimits(first_byte=1, attempts=1))
    with pytest.raises(DeadlineExceeded, match="first_byte"):
        await get(client, "/silent")
    protect(client, HttpLimits(first_byte=PATIENCE))
    assert (await get(client, "/")).text == "fine"


@pytest.mark.parametrize("order", [("/stuck", "/healthy"), ("/healthy", "/stuck")])
async def test_stopping_one_run_spares_its_neighbours_stream(watch, server, client, order):
    watchdog = watch()

    async def job(path):
        with watchdog.run(path, id=path) as run:
            return await get(client, path, run.step("call"))

    await get(client, "/")
    tasks = {path: await started(server, path, job(path)) for path in order}
    await asyncio.to_thread(watchdog.cancel, "/stuck")
    with pytest.raises(StallError):
        await asyncio.wait_for(tasks["/stuck"], PATIENCE)
    server.answer("/healthy")
    assert (await asyncio.wait_for(tasks["/healthy"], PATIENCE)).text == "fine"
