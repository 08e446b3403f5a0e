"""aiohttp and urllib3, and the SDKs on top of them, get what httpx gets."""

import asyncio
import socket
import threading
import time

import pytest

from stallwatch import HttpLimits, StallError
from stallwatch.http import DeadlineExceeded
from support import http_server as does
from support import until
from support.http_clients import SECRET, in_step, in_thread, open_exchange, stall
from support.other_clients import CLIENTS, PATH, Aiohttp, Bedrock, aiohttp_session

pytestmark = pytest.mark.usefixtures("quick_backoff")

LIMIT = 0.3
# What the server does, whether the call streams, the deadline that ends it, and the incident.
HANGS = {
    "silence": (does.silence, False, "first_byte", "waiting for a reply"),
    "dripped headers": (does.dripped_headers, False, "first_byte", "waiting for a reply"),
    "dripped spaces": (does.dripped_spaces, False, "first_byte", "keep-alives only"),
    "half a body": (does.half_body, False, "idle", "stopped mid-body"),
    "empty deltas": (does.empty_deltas(), True, "first_byte", "keep-alives only"),
    "empty deltas after a word": (does.empty_deltas("Well"), True, "idle", "keep-alives only"),
}


@pytest.fixture(params=CLIENTS)
def connect(request):
    made = []

    def make(server):
        made.append(CLIENTS[request.param](server.url, getattr(server, "authority", None)))
        return made[-1]

    yield make
    for client in made:
        client.close()


def ask(watchdog, client, stream=False):
    return in_step(watchdog, client.ask, stream, kind="model")


@pytest.mark.parametrize("limits", [None, HttpLimits()])
def test_a_healthy_call_is_unchanged_and_keeps_its_connection(watch, server, connect, limits):
    words = [f"{n} " * 2000 for n in range(30)]
    client, watchdog = connect(server), watch(http=limits)
    server.play(does.say(*words), does.say("a", "b", gzip=True), does.say("c"))
    assert [ask(watchdog, client, stream) for stream in (0, 1, 0)] == ["".join(words), "ab", "c"]
    assert server.requests[0]["port"] == server.requests[1]["port"]
    assert client.ask() == "c"
    signed = ("Authorization", "X-Amz-Date", "amz-sdk-invocation-id")
    watched, bare = ([h for h in r["headers"] if h[0] not in signed] for r in server.requests[2:])
    assert watched == bare


@pytest.mark.parametrize("hang", HANGS)
def test_an_incident_gives_the_host_and_the_phase(simulate, server, connect, hang):
    reply, stream, _, said = HANGS[hang]
    server.play(reply)
    watchdog = simulate(stall_after=10)
    in_thread(ask, watchdog, connect(server), stream)
    phase = "reply" if said == "waiting for a reply" else "body"
    beats = 2 * (said == "keep-alives only")
    incident = stall(watchdog, lambda e: e.phase == phase and e.keep_alives >= beats)
    assert incident.culprits[0].detail.startswith(f"POST {server.host}: ")
    assert said in incident.culprits[0].detail


def test_real_content_is_progress(simulate, server, connect):
    watchdog, client = simulate(stall_after=10), connect(server)
    server.play(does.slowly("abcdef", client, lambda: watchdog.advance(6, tick=1)))
    assert ask(watchdog, client, True) == "abcdef"
    assert watchdog.opened == []


@pytest.mark.parametrize("hang", HANGS)
def test_a_deadline_ends_a_hang_and_leaves_the_client_usable(watch, server, connect, hang):
    reply, stream, deadline, _ = HANGS[hang]
    client, watchdog = connect(server), watch(http=HttpLimits(attempts=1, **{deadline: LIMIT}))
    server.play(does.say("fine"), reply, does.say("fine"))
    client.ask()
    with pytest.raises(Exception, match=f"{server.host} passed its {deadline} deadline") as caught:
        ask(watchdog, client, stream)
    assert SECRET not in str(getattr(caught.value, "body", caught.value))
    assert (client.ask(), len(server.requests)) == ("fine", 3)


def test_deadlines_hold_over_tls(watch, tls_server, connect):
    tls_server.play(does.empty_deltas("Well"), does.say("fine"))
    client = connect(tls_server)
    with pytest.raises(Exception, match="idle deadline"):
        ask(watch(http=HttpLimits(idle=LIMIT)), client, True)
    assert ("".join(client.heard), client.ask(True)) == ("Well", "fine")


def test_a_stuck_handshake_ends_at_the_connect_deadline(watch, connect):
    with does.Deaf() as deaf, pytest.raises(Exception, match="passed its connect deadline"):
        ask(watch(http=HttpLimits(connect=LIMIT, attempts=1)), connect(deaf))


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_gets_over_one_fault_of_each_kind(watch, server, connect, stream):
    faults = [does.refuse(503), does.hang_up, does.overloaded() if stream else does.refuse(429)]
    server.play(*faults, does.say("a", "b"))
    assert ask(watch(http=HttpLimits(attempts=4)), connect(server), stream) == "ab"
    assert len(server.requests) == 4


@pytest.mark.parametrize("reply", [does.refuse(500), does.overloaded(), does.overloaded("Well")])
def test_the_breaker_opens_and_fails_fast_with_its_message(watch, server, connect, reply):
    server.play(reply)
    client, watchdog = connect(server), watch(http=HttpLimits(attempts=1, breaker_failures=2))
    for said in ["says no", "says no", f"circuit breaker for {server.url} is open"]:
        with pytest.raises(Exception, match=said):
            ask(watchdog, client, True)
    assert ([each.kind for each in watchdog.opened], len(server.requests)) == (["breaker"], 2)


def test_whole_replies_end_a_row_of_failures(watch, server, connect):
    server.play(*[does.refuse(500), does.say("fine")] * 3)
    client, watchdog = connect(server), watch(http=HttpLimits(attempts=2, breaker_failures=2))
    assert [ask(watchdog, client, stream) for stream in (0, 1, 0)] == ["fine"] * 3


def test_an_abort_ends_a_stream_with_an_error_and_no_further_request(simulate, server, connect):
    server.play(does.keep_alives("Well", chunked=False, beat=b""))
    watchdog, client = simulate(stall_after=10, on_stall="abort"), connect(server)
    call = in_thread(ask, watchdog, client, True)
    until(lambda: (exchange := open_exchange(watchdog)) and exchange.pieces)
    until(lambda: watchdog.advance(1, tick=1) or call.done())
    assert isinstance(call.exception(), StallError)
    assert len(server.requests) == 1


@pytest.mark.parametrize("reply", [does.silence, does.refuse(500)])
def test_attempts_is_the_total_whatever_botocore_adds(watch, server, reply):
    server.play(reply)
    watchdog = watch(http=HttpLimits(attempts=2, first_byte=1 if reply is does.silence else None))
    with pytest.raises(Exception, match=r"DeadlineExceeded.*first_byte|says no"):
        ask(watchdog, Bedrock(server.url, None, tries=3))
    until(lambda: len(server.requests) == 2)


def test_a_request_whose_signature_is_old_is_left_to_botocore_to_repeat(watch, server, monkeypatch):
    monkeypatch.setattr("stallwatch.http.target.SIGNATURE_LASTS", 0)
    server.play(does.silence, does.say("fine"))
    assert ask(watch(http=HttpLimits(first_byte=2)), Bedrock(server.url, None, tries=2)) == "fine"
    assert "attempt=2" in dict(server.requests[-1]["headers"])["amz-sdk-request"]


def test_each_library_raises_its_own_kind_of_timeout(watch, server):
    requests, aiohttp = pytest.importorskip("requests"), pytest.importorskip("aiohttp")
    server.play(does.silence)
    watchdog, client = watch(http=HttpLimits(first_byte=LIMIT)), Aiohttp(server.url, None)
    with pytest.raises(requests.ReadTimeout, match="first_byte"):
        in_step(watchdog, requests.get, server.url)
    with pytest.raises(requests.ReadTimeout, match=r"read timeout=0\.1"):
        in_step(watch(http=HttpLimits(first_byte=60)), requests.get, server.url, timeout=0.1)
    with pytest.raises(aiohttp.ServerTimeoutError) as caught:
        in_step(watchdog, client.ask)
    assert isinstance(caught.value, DeadlineExceeded)
    client.close()


def test_urllib3s_own_retries_and_errors_are_as_ever(watch, server):
    urllib3, watchdog = pytest.importorskip("urllib3"), watch()
    server.play(does.refuse(503), does.hang_up, does.say("fine"))
    retries = urllib3.Retry(2, status_forcelist=[503])
    assert in_step(watchdog, urllib3.request, "GET", server.url, retries=retries).status == 200
    server.play(lambda http: (http.head(200, {"Content-Length": 9}), does.hang_up(http)))
    with pytest.raises(urllib3.exceptions.ProtocolError, match="IncompleteRead"):
        in_step(watchdog, urllib3.request, "GET", server.url, retries=False)


def test_a_dropped_response_closes_its_socket_without_the_collector(watch, server):
    requests = pytest.importorskip("requests")
    server.play(does.keep_alives("Well", chunked=False))
    response = in_step(watch(), requests.post, server.url, stream=True)
    sock = response.raw._fp.fp.raw._sock
    del response
    assert sock.fileno() == -1


@pytest.mark.parametrize("limits", [None, HttpLimits(idle=60)])
def test_a_client_that_takes_over_the_socket_finds_it_as_ever(watch, server, limits):
    """As Docker's client does for a container's output, and botocore for a body's timeout."""
    requests, started = pytest.importorskip("requests"), threading.Event()

    def reply(http):
        http.begin("application/vnd.docker.raw-stream", chunked=False)
        started.wait()
        http.chunk(b"output")

    server.play(reply)
    with watch(http=limits).run("job"), requests.post(server.url, stream=True) as response:
        raw = response.raw._fp.fp.raw
        assert isinstance(raw, socket.SocketIO)
        raw._sock.setblocking(False)
        assert raw.read(9) is None
        raw._sock.settimeout(30)
        started.set()
        assert (raw.read(9), raw.read(9), raw._sock.gettimeout()) == (b"output", b"", 30)


def test_a_retry_through_a_proxy_goes_through_the_proxy_again(watch, tls_server):
    requests = pytest.importorskip("requests")
    tls_server.play(does.hang_up, does.say("fine"))
    with does.Server() as proxy, requests.Session() as session:
        session.trust_env, session.proxies = False, {"https": proxy.url}
        options = {"json": {}, "verify": tls_server.authority, "kind": "model"}
        assert in_step(watch(http=HttpLimits()), session.post, tls_server.url + PATH, **options).ok
    assert [request["tunnel"] for request in proxy.requests] == [tls_server.host] * 2


async def test_a_wait_in_aiohttps_pool_is_not_a_slow_connection(watch, server):
    server.play(lambda http: (time.sleep(1.5), does.say("fine")(http)), does.say("fine"))
    async with await aiohttp_session(None, limit=1) as session:

        async def status():
            async with session.get(server.url) as response:
                return response.status, (await response.read())[:1]

        with watch(http=HttpLimits(connect=1)).run("job"):
            assert await asyncio.gather(status(), status()) == [(200, b"{")] * 2


async def test_aiohttps_own_middlewares_timeouts_and_cancellations_are_as_ever(watch, server):
    aiohttp, seen = pytest.importorskip("aiohttp"), []

    async def middleware(request, handler):
        seen.append(request.method)
        return await handler(request)

    server.play(does.half_body)
    with watch(http=HttpLimits(idle=60)).run("job"):
        async with aiohttp.ClientSession(middlewares=[middleware]) as session:
            async with session.get(server.url) as response:
                with pytest.raises(TimeoutError) as cancelled:
                    await asyncio.wait_for(response.read(), 0.1)
            with pytest.raises(TimeoutError) as timed_out:
                await (await session.get(server.url, timeout=aiohttp.ClientTimeout(1))).read()
    assert (type(cancelled.value), type(timed_out.value)) == (TimeoutError, TimeoutError)
    assert seen == ["GET", "GET"]
