import socket
import sys
import threading

import httpx
import pytest

from stallwatch import StallError
from support import PATIENCE, run_program, until
from support import http_server as does
from support.http_clients import SECRET, Sdk, in_step, in_thread, open_exchange, stall

# What the server does, whether the call streams, and what the incident says.
HANGS = {
    "silence": (does.silence, False, "connected, waiting for a reply"),
    "half a body": (does.half_body, False, "stopped mid-body"),
    "dripped spaces": (does.dripped_spaces, False, "keep-alives only"),
    "comments": (does.keep_alives("Well"), True, "keep-alives only"),
    "compressed comments": (does.keep_alives("Well", gzip=True), True, "keep-alives only"),
}


def answered(exchange):
    return exchange.phase in ("reply", "body")


@pytest.mark.parametrize("hang", HANGS)
def test_an_incident_gives_the_host_phase_attempt_and_timeout(simulate, server, connect, hang):
    reply, stream, phase = HANGS[hang]
    server.play(reply)
    watchdog = simulate(stall_after=10)
    in_thread(in_step, watchdog, connect(server, timeout=None, max_retries=0).ask, stream)
    detail = stall(watchdog, lambda e: e.phase == ("reply" if hang == "silence" else "body"))
    detail = detail.culprits[0].detail
    assert detail.startswith(f"POST {server.host}: ")
    assert phase in detail
    assert detail.endswith("attempt 1, and no timeout is set")


def test_a_reader_that_is_caught_between_two_keep_alives_still_waits_for_the_server(
    simulate, server, monkeypatch
):
    monkeypatch.setattr("stallwatch.http.exchange.SKIPPING", PATIENCE)
    server.play(does.keep_alives("Well"))
    watchdog, url = simulate(stall_after=10), f"http://{server.host}/v1/chat/completions"
    with watchdog.run("job") as run, httpx.stream("POST", url, json={"stream": True}) as response:
        [exchange], chunks = run.io.exchanges, response.iter_raw()
        while exchange.keep_alives < 2:
            next(chunks)
        assert not exchange.busy
        assert "keep-alives only" in run.io.describe(watchdog.clock()).detail


@pytest.mark.parametrize(("policy", "advised"), [("alert", True), ("recover", False)])
def test_recovery_is_advised_only_where_it_is_off(simulate, server, connect, policy, advised):
    server.play(does.silence)
    watchdog = simulate(stall_after=10, on_stall=policy)
    in_thread(in_step, watchdog, connect(server, timeout=None, max_retries=0).ask)
    advice = stall(watchdog, answered).advice
    assert "first_byte" in advice
    assert ("on_stall" in advice) == advised


def test_an_incident_counts_the_sdks_attempts_and_gives_its_timeout(simulate, server, connect):
    server.play(does.say("fine"), does.refuse(500, retry_after_ms=1), does.silence)
    watchdog, sdk = simulate(stall_after=10), connect(server, timeout=90)
    sdk.ask()
    in_thread(in_step, watchdog, sdk.ask)
    incident = stall(watchdog, lambda e: e.attempt == 2 and answered(e))
    assert incident.culprits[0].detail.endswith("attempt 2, and the read timeout is 1m 30s")
    assert len({request["port"] for request in server.requests[:2]}) == 1


def test_a_stuck_handshake_is_named_and_gets_no_patience(simulate, connect):
    with does.Deaf() as deaf:
        watchdog = simulate()
        in_thread(in_step, watchdog, connect(deaf, timeout=None, max_retries=0).ask, kind="model")
        incident = stall(watchdog, lambda e: e.phase == "tls", seconds=302)
    assert "TLS handshake" in incident.culprits[0].detail


def test_a_leaked_stream_that_exhausts_the_pool_is_named(simulate, server, connect):
    server.play(does.keep_alives("Well"))
    watchdog, sdk = simulate(stall_after=10), connect(server, connections=1, timeout=3)
    sdk.client.max_retries = 0
    leaked = in_step(watchdog, sdk.open_stream)
    in_thread(in_step, watchdog, sdk.ask)
    incident = stall(watchdog, lambda e: e.phase == "pool")
    assert "a leaked stream, opened in ask and never read" in incident.culprits[0].detail
    assert "close each stream" in incident.advice
    assert not leaked.response.is_closed


def test_an_sdk_call_in_any_step_gets_a_models_patience(simulate, server, connect):
    server.play(does.silence)
    watchdog = simulate()
    in_thread(in_step, watchdog, connect(server, max_retries=0).ask, kind="tool")
    until(lambda: (exchange := open_exchange(watchdog)) and answered(exchange))
    watchdog.advance(595, tick=5)
    assert watchdog.opened == []
    assert stall(watchdog, answered).kind == "stall"


def test_other_requests_get_no_such_patience(simulate, server, client):
    server.play(does.silence)
    watchdog = simulate()
    in_thread(in_step, watchdog, client.get, f"{server.url}/{SECRET}?key={SECRET}")
    assert stall(watchdog, answered, seconds=302).kind == "stall"


@pytest.mark.parametrize("gzip", [False, True])
def test_real_content_is_progress(simulate, server, connect, gzip):
    watchdog, sdk = simulate(stall_after=10), connect(server)
    server.play(does.slowly("abcdefgh", sdk, lambda: watchdog.advance(6, tick=1), gzip))
    assert in_step(watchdog, sdk.ask, True) == "abcdefgh"
    assert watchdog.opened == []


@pytest.mark.parametrize(("path", "stalls"), [("/job", 1), ("/page/{}", 0)])
def test_polling_for_the_same_answer_is_no_progress(simulate, server, client, path, stalls):
    server.play(lambda http: http.whole(200, "pending"))
    watchdog = simulate(stall_after=10)
    with watchdog.run("job") as run, run.step("fetch"):
        for number in range(5):
            client.get(server.url + path.format(number))
            watchdog.advance(4, tick=1)
    assert len(watchdog.opened) == stalls


def test_observing_changes_no_byte(watch, server, client):
    server.play(does.say("a", "b", gzip=True))
    events = []

    def fetch():
        server.play(does.say("a", "b", gzip=True))
        own = {"trace": lambda name, info: events.append(name)}
        with client.stream("POST", server.url, json={"stream": True}, extensions=own) as response:
            raw = b"".join(response.iter_raw())
        [sent] = server.requests
        traced, events[:] = [name for name in events if name.startswith("http11")], []
        headers = {name: value for name, value in response.headers.items() if name != "date"}
        return sent["headers"], sent["body"], raw, headers, traced, set(response.request.extensions)

    assert in_step(watch(), fetch) == fetch()


@pytest.mark.faults
def test_a_fault_in_reading_a_chunk_does_not_reach_the_program(watch, server, monkeypatch):
    monkeypatch.setattr("stallwatch.http.content.Sieve._has_content", lambda *_: 1 / 0)
    assert in_step(watch(), Sdk("openai", server.url).ask, True) == "hello"


def test_an_abort_ends_a_stream_with_an_error_and_no_further_request(simulate, server, connect):
    server.play(does.keep_alives("Well", chunked=False, beat=b""))
    watchdog, sdk = simulate(stall_after=10, on_stall="abort"), connect(server)

    async def awaited():
        with watchdog.run("job") as run:
            return await run.step("ask").acall(sdk._ask, True, "")

    if sdk.loop:
        call = in_thread(sdk.loop.run_until_complete, awaited())
    else:
        call = in_thread(in_step, watchdog, sdk.ask, True)
    until(lambda: "Well" in sdk.heard)
    until(lambda: watchdog.advance(1, tick=1) or call.done())
    assert isinstance(call.exception(), StallError)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("then", "requests"), [("pay", 1), ("refund", 2)])
def test_an_except_block_may_undo_a_stopped_write_but_not_repeat_it(
    simulate, server, client, then, requests
):
    server.play(does.silence, does.say("ok"))
    watchdog = simulate(stall_after=10, on_stall="abort")

    def pay():
        try:
            client.post(server.url, json={"do": "pay"})
        except Exception:
            client.post(server.url, json={"do": then})

    call = in_thread(in_step, watchdog, pay)
    until(lambda: server.requests and open_exchange(watchdog).phase == "reply")
    until(lambda: watchdog.advance(1, tick=1) or watchdog.opened)
    until(lambda: watchdog.look() or call.done())
    assert isinstance(call.exception(), StallError)
    assert len(server.requests) == requests


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux treats a full backlog")
def test_an_abort_frees_a_thread_that_is_still_connecting(watch, client):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address = full.getsockname()
        with socket.create_connection(address):
            watchdog = watch(stall_after=0.5, on_stall="abort")
            call = in_thread(in_step, watchdog, client.get, f"http://127.0.0.1:{address[1]}")
            assert "still connecting" in str(call.exception(30))
    assert watchdog.having("escalated") == []


def test_an_earlier_refusal_is_not_blamed_for_a_later_wait(simulate, server, client):
    server.play(does.refuse(500))
    watchdog, never = simulate(stall_after=10), threading.Event()
    in_thread(in_step, watchdog, lambda: (client.get(server.url), never.wait()))
    until(lambda: never._cond._waiters)
    watchdog.advance(11, tick=1)
    assert watchdog.wait_for().culprits[0].blocked_on == "event"
    never.set()


def test_a_library_is_neither_imported_unasked_nor_missed_when_it_comes_late(tmp_path, server):
    server.play(does.silence)
    source = f"""
        import sys, stallwatch
        with stallwatch.Watchdog().run("job"):
            libraries = {{"httpx", "httpx2", "aiohttp", "urllib3", "mcp", "anyio"}}
            assert not {{*libraries, "stallwatch.http.sending"}} & set(sys.modules)
            import httpx
            httpx.get("{server.url}", timeout=None)
    """
    done = run_program(tmp_path, source, env={"STALLWATCH_HTTP": '{"first_byte": "0.2s"}'})
    assert "first_byte deadline of 0.2s" in done.stderr
