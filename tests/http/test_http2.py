import asyncio
import socket
import threading

import pytest

from stallwatch import HttpLimits
from stallwatch.http import DeadlineExceeded, protect

h2 = pytest.importorskip("h2")


@pytest.fixture
def url():
    """A server of one HTTP/2 connection, which answers every path but /silent."""
    import h2.config
    import h2.connection
    import h2.events

    def serve():
        peer, _ = listener.accept()
        connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        connection.initiate_connection()
        with peer:
            while data := peer.recv(65536):
                for event in connection.receive_data(data):
                    asked = isinstance(event, h2.events.RequestReceived)
                    if asked and (b":path", b"/silent") not in event.headers:
                        connection.send_headers(event.stream_id, [(":status", "200")])
                        connection.send_data(event.stream_id, b"fine", end_stream=True)
                peer.sendall(connection.data_to_send())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
async def test_a_deadline_spares_the_connection_that_other_streams_share(library, url, kind):
    plain = getattr(library, kind)(http1=False, http2=True, verify=False, timeout=None)
    client = protect(plain, HttpLimits(first_byte=1, attempts=1))

    def get(path):
        return asyncio.to_thread(client.get, path) if kind == "Client" else client.get(path)

    with pytest.raises(DeadlineExceeded, match="first_byte"):
        await get(f"{url}/silent")
    assert (await get(url)).text == "fine"
    await (asyncio.to_thread(client.close) if kind == "Client" else client.aclose())
