import gc
import ssl

import anyio
import pytest
import trustme

from support.http_clients import FLAVOURS, Sdk
from support.http_server import Server


@pytest.fixture(scope="session", autouse=True)
def anyio_is_loaded():
    """Or the first request that is awaited spends its short deadline on imports."""
    anyio.run(anyio.sleep, 0)


@pytest.fixture(autouse=True)
def no_collector():
    """With the frameworks loaded, one full collection takes longer than these tests' deadlines."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def server():
    with Server() as made:
        yield made


@pytest.fixture
def tls_server(tmp_path):
    authority = trustme.CA()
    theirs, ours = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    authority.configure_trust(ours)
    with Server(theirs) as made:
        made.trust, made.authority = ours, str(tmp_path / "authority.pem")
        authority.cert_pem.write_to_path(made.authority)
        yield made


@pytest.fixture(params=FLAVOURS)
def connect(request):
    """`connect(server)` makes a client of each SDK in turn, sync and async."""
    made = []

    def make(server, **options):
        made.append(Sdk(request.param, server.url, getattr(server, "trust", None), **options))
        return made[-1]

    yield make
    for sdk in made:
        sdk.close()


@pytest.fixture(params=["httpx", "httpx2"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def client(library):
    with library.Client(verify=False, timeout=None) as made:
        yield made


@pytest.fixture
def quick_backoff(monkeypatch):
    monkeypatch.setattr("stallwatch.http.rules.FIRST_BACKOFF", 0.01)
