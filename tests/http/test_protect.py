import pytest

from stallwatch import HttpLimits
from stallwatch.http import CircuitOpen, DeadlineExceeded, protect
from support import http_server as does
from support.http_clients import in_step

pytestmark = pytest.mark.usefixtures("quick_backoff")


def test_an_sdks_client_is_protected_outside_any_run(server, connect):
    limits = HttpLimits(first_byte=0.3, attempts=2)
    sdk = connect(server, adapt=lambda client: protect(client, limits))
    server.play(does.keep_alives())
    with pytest.raises(Exception, match=f"{server.host} passed its first_byte deadline"):
        sdk.ask(True)
    assert len(server.requests) == 2


def test_inside_a_run_its_limits_take_the_place_of_the_watchdogs(watch, server, connect):
    sdk = connect(server, adapt=lambda client: protect(client, HttpLimits(attempts=2)))
    server.play(does.refuse(500))
    with pytest.raises(sdk.module.InternalServerError):
        in_step(watch(http=HttpLimits(attempts=5)), sdk.ask)
    assert len(server.requests) == 2


async def test_a_transport_is_protected(server, library):
    server.play(does.dripped_spaces)
    limits = HttpLimits(first_byte=0.2)
    transport = protect(library.AsyncHTTPTransport(verify=False), limits)
    async with library.AsyncClient(transport=transport) as client:
        with pytest.raises(DeadlineExceeded):
            await client.post(server.url)
    assert len(server.requests) == 1


def test_any_kind_of_transport_gets_the_retries(library):
    statuses = [500, 200]
    mock = library.MockTransport(lambda request: library.Response(statuses.pop(0), text="fine"))
    client = protect(library.Client(transport=mock), HttpLimits())
    assert client.post("http://127.0.0.1/v1/chat/completions").text == "fine"
    assert statuses == []


def test_a_proxy_that_never_answers_meets_the_connect_deadline(library):
    with does.Deaf() as proxy:
        plain = library.Client(proxy=f"http://{proxy.host}", verify=False, timeout=None)
        with protect(plain, HttpLimits(connect=0.2, attempts=1)) as client:  # noqa: SIM117
            with pytest.raises(library.ConnectTimeout, match="connect deadline"):
                client.get(proxy.url)


def test_without_limits_it_shares_the_watchdogs_breakers(watch, server, library, client):
    server.play(does.refuse(500))
    watchdog = watch(http=HttpLimits(breaker_failures=1))
    with protect(library.Client(verify=False), watchdog=watchdog) as protected:
        protected.post(server.url)
    with pytest.raises(CircuitOpen):
        in_step(watchdog, client.get, server.url)
    assert [incident.kind for incident in watchdog.opened] == ["breaker"]


def test_anything_else_is_refused_clearly(client):
    with pytest.raises(TypeError, match="client or transport of httpx or httpx2, got str"):
        protect("https://127.0.0.1")
    with pytest.raises(TypeError, match="limits: expected"):
        protect(client, {"idle": 1})
