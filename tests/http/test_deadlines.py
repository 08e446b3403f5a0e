import asyncio
import pickle
import time

import pytest

from stallwatch import HttpLimits
from stallwatch.http import DeadlineExceeded
from support import http_server as does
from support.http_clients import SECRET, in_step, no_certificates

LIMIT = 0.3

# What the server does, whether the call streams, and the deadline that ends it.
HANGS = {
    "silence": (does.silence, False, "first_byte"),
    "half a body": (does.half_body, False, "idle"),
    "dripped spaces": (does.dripped_spaces, False, "first_byte"),
    "dripped headers": (does.dripped_headers, False, "first_byte"),
    "comments": (does.keep_alives(), True, "first_byte"),
    "pings after a word": (does.keep_alives("Well", beat=does.PING), True, "idle"),
}


def limited(watch, **limits):
    return watch(http=HttpLimits(**{"attempts": 1, **limits}))


@pytest.mark.parametrize("hang", HANGS)
def test_a_deadline_ends_a_hang_on_a_fresh_and_on_a_reused_connection(watch, server, connect, hang):
    reply, stream, deadline = HANGS[hang]
    sdk, watchdog = connect(server), limited(watch, **{deadline: LIMIT})
    if hang.startswith("pings") and sdk.name == "openai":
        reply = does.keep_alives("Well")  # its SDK would hand a ping on as a chunk
    server.play(reply, does.say("fine"), reply)
    for turn in range(2):
        with pytest.raises(Exception, match=f"{server.host} passed its {deadline} deadline") as e:
            in_step(watchdog, sdk.ask, stream)
        assert SECRET not in str(getattr(e.value, "body", e.value))
        if not turn:
            assert sdk.ask() == "fine"
    assert len(server.requests) == 3
    assert server.requests[1]["port"] == server.requests[2]["port"]


def test_a_stuck_handshake_ends_at_the_connect_deadline(watch, connect):
    with does.Deaf() as deaf:
        said = f"{deaf.host} passed its connect deadline .* TLS handshake"
        with pytest.raises(Exception, match=said):
            in_step(limited(watch, connect=LIMIT), connect(deaf).ask)


def test_deadlines_hold_over_tls(watch, tls_server, connect):
    tls_server.play(does.keep_alives("Well"), does.say("fine"))
    sdk, watchdog = connect(tls_server), limited(watch, idle=LIMIT)
    with pytest.raises(DeadlineExceeded, match="idle"):
        in_step(watchdog, sdk.ask, True)
    assert in_step(limited(watch, idle=30), sdk.ask, True) == "fine"


def test_an_endless_stream_ends_at_the_total_deadline(watch, server, connect):
    server.play(does.endless)
    with pytest.raises(Exception, match="total deadline of 1s"):
        in_step(limited(watch, total=1), connect(server).ask, True)


@pytest.mark.parametrize("options", [{"chunked": False, "beat": b""}, {"gzip": True}])
def test_a_cut_stream_raises_and_is_never_replayed(watch, server, connect, options):
    server.play(does.keep_alives("Well", **options))
    sdk = connect(server)
    with pytest.raises(DeadlineExceeded, match="idle"):
        in_step(limited(watch, idle=LIMIT, attempts=3), sdk.ask, True)
    assert ("".join(sdk.heard), len(server.requests)) == ("Well", 1)


def test_a_preamble_does_not_start_the_idle_clock(watch, server, connect):
    def thinks(http):
        http.begin()
        http.preamble()
        time.sleep(1.5)
        http.word("done")
        http.finish_stream()

    server.play(thinks)
    assert in_step(limited(watch, idle=1), connect(server).ask, True) == "done"


def test_a_slow_reader_is_not_a_silent_server(watch, server, client):
    server.play(does.say("a", "b", "c", gap=0.05))

    def read():
        with client.stream("POST", server.url, json={"stream": True}) as response:
            lines = response.iter_lines()
            next(line for line in lines if '"a"' in line)
            time.sleep(1.3)
            return list(lines)

    assert "data: [DONE]" in in_step(limited(watch, idle=1), read)


def test_a_plain_client_gets_its_own_kind_of_timeout(watch, server, library, client):
    server.play(does.silence)
    with pytest.raises(library.ReadTimeout, match="first_byte") as caught:
        in_step(limited(watch, first_byte=LIMIT), client.get, f"{server.url}/{SECRET}?k={SECRET}")
    assert SECRET not in str(caught.value)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), DeadlineExceeded)


def test_a_shorter_timeout_of_the_client_stays_in_force(watch, server, library, client):
    server.play(does.silence)
    with pytest.raises(library.ReadTimeout) as caught:
        in_step(limited(watch, first_byte=60), client.get, server.url, timeout=0.1)
    assert not isinstance(caught.value, DeadlineExceeded)


def test_an_upload_that_nobody_reads_meets_a_deadline(watch, client):
    with does.Deaf() as deaf, pytest.raises(DeadlineExceeded, match="sending"):
        in_step(
            limited(watch, first_byte=LIMIT),
            client.post,
            f"http://{deaf.host}",
            content=bytes(30_000_000),
        )


def test_a_pool_lost_to_a_leaked_stream_meets_a_deadline_that_says_so(watch, server, connect):
    server.play(does.keep_alives("Well"))
    sdk, watchdog = connect(server, connections=1), limited(watch, first_byte=1)
    leaked = in_step(watchdog, sdk.open_stream)
    with pytest.raises(Exception, match="a leaked stream, opened in ask"):
        in_step(watchdog, sdk.ask)
    assert not leaked.response.is_closed


async def test_a_cancellation_stays_a_cancellation(watch, server, library):
    server.play(does.silence)
    async with library.AsyncClient(verify=no_certificates(), timeout=None) as client:
        with limited(watch, first_byte=60).run("job"), pytest.raises(TimeoutError) as caught:
            await asyncio.wait_for(client.get(server.url), 0.2)
    assert type(caught.value) is TimeoutError


def test_requests_outside_a_run_are_left_alone(watch, server, client):
    watchdog = limited(watch, first_byte=0.05)
    in_step(watchdog, lambda: None)
    server.play(lambda http: (time.sleep(0.3), http.whole(200, "late")))
    assert client.get(server.url).json() == "late"


def test_a_feed_of_events_may_be_quiet(watch, server, client):
    server.play(lambda http: (time.sleep(0.3), http.whole(200, "late")))
    feed = {"Accept": "text/event-stream"}
    assert in_step(limited(watch, first_byte=0.05), client.get, server.url, headers=feed).is_success
