import random
import time
from email.utils import formatdate

import pytest
import tenacity
from hypothesis import given
from hypothesis import strategies as st

from stallwatch import HttpLimits, StallError
from stallwatch.http import DeadlineExceeded
from stallwatch.http.rules import MAX_BACKOFF, backoff
from stallwatch.http.statuses import retry_after
from support import http_server as does
from support import until
from support.http_clients import Sdk, in_step, in_thread, open_exchange

pytestmark = pytest.mark.usefixtures("quick_backoff")


@pytest.mark.parametrize("status", [429, 500, 529])
def test_attempts_is_the_total_whatever_the_sdk_adds(watch, server, connect, status):
    sdk = connect(server, max_retries=5)
    for attempts in (1, 4):
        server.play(does.refuse(status))
        with pytest.raises(sdk.module.APIStatusError, match="the server says no") as caught:
            in_step(watch(http=HttpLimits(attempts=attempts)), sdk.ask)
        assert (caught.value.status_code, len(server.requests)) == (status, attempts)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_gets_over_one_fault_of_each_kind(watch, server, connect, stream):
    stuck = does.keep_alives() if stream else does.half_body
    server.play(does.refuse(503), does.hang_up, stuck, does.say("a", "b"))
    watchdog = watch(http=HttpLimits(first_byte=1.5, idle=1.5, attempts=4))
    assert in_step(watchdog, connect(server, max_retries=0).ask, stream) == "ab"
    assert len(server.requests) == 4


def test_a_lost_connection_keeps_the_sdks_own_error(watch, server, connect):
    server.play(does.hang_up)
    sdk = connect(server, max_retries=1)
    with pytest.raises(sdk.module.APIConnectionError):
        in_step(watch(http=HttpLimits(attempts=2)), sdk.ask)
    assert len(server.requests) == 2


def test_an_sdk_that_would_retry_for_ever_is_told_to_stop(watch, server):
    server.play(does.hang_up)
    sdk = Sdk("openai", server.url, max_retries=1000)
    with pytest.raises(sdk.module.APIStatusError, match="failed on all 2 attempts"):
        in_step(watch(http=HttpLimits(attempts=2)), sdk.ask)
    assert len(server.requests) == 2


def test_a_retry_waits_as_long_as_the_server_asks(watch, server, connect):
    server.play(does.refuse(429, retry_after_ms=400), does.say("fine"))
    assert in_step(watch(http=HttpLimits()), connect(server).ask) == "fine"
    assert server.requests[1]["at"] - server.requests[0]["at"] >= 0.4


@pytest.mark.parametrize(
    "reply",
    [
        does.refuse(400),
        does.refuse(500, x_should_retry="false"),
        does.refuse(429, retry_after=3600),
        does.refuse(429, retry_after=60),  # past the total
    ],
)
def test_a_retry_that_cannot_help_is_not_made(watch, server, connect, reply):
    server.play(reply)
    with pytest.raises(Exception, match="the server says no"):
        in_step(watch(http=HttpLimits(total=50)), connect(server).ask)
    assert len(server.requests) == 1


@pytest.mark.parametrize("path", ["/charge", "/v1/messages", "/v1/chat/completions"])
@pytest.mark.parametrize("reply", [does.refuse(503), does.hang_up, does.silence])
def test_a_tools_own_post_is_never_retried(watch, server, client, path, reply):
    server.play(reply)

    def tool():
        try:
            return client.post(server.url + path, json={}).status_code
        except Exception:
            return 503

    assert in_step(watch(http=HttpLimits(attempts=3, first_byte=0.2)), tool, kind="tool") == 503
    assert until(lambda: len(server.requests)) == 1


def test_the_defaults_leave_a_tools_requests_alone(watch, server, client):
    server.play(does.refuse(503))
    watchdog = watch(http=HttpLimits())
    statuses = in_step(watchdog, lambda: [client.get(server.url).status_code for _ in range(15)])
    assert (statuses, len(server.requests), watchdog.opened) == ([503] * 15, 15, [])


def test_attempts_that_are_given_cover_a_tools_reads(watch, server, client):
    server.play(does.refuse(503), does.say("fine"))
    assert in_step(watch(http=HttpLimits(attempts=2)), client.get, server.url).is_success


def thrice(fn):
    return tenacity.Retrying(stop=tenacity.stop_after_attempt(3), reraise=True)(fn)


@pytest.mark.parametrize("fresh_step", [False, True])
def test_a_frameworks_retries_count_towards_the_same_call(watch, server, connect, fresh_step):
    server.play(does.refuse(500))
    sdk = connect(server)
    with watch(http=HttpLimits(attempts=2)).run("job") as run:

        def ask():
            return run.step("gpt", kind="model").call(sdk.ask) if fresh_step else sdk.ask()

        with pytest.raises(sdk.module.InternalServerError, match="the server says no"):
            run.step("outer", kind="step" if fresh_step else "model").call(thrice, ask)
    assert len(server.requests) == 2


@pytest.mark.parametrize("kind", ["model", "tool"])
def test_the_users_own_second_call_is_a_new_one(watch, server, connect, kind):
    server.play(does.refuse(500), does.say("fine"))
    sdk = connect(server)
    with watch(http=HttpLimits(attempts=1)).run("job") as run:
        with pytest.raises(sdk.module.InternalServerError):
            run.step("gpt", kind=kind).call(sdk.ask)
        assert run.step("gpt", kind=kind).call(sdk.ask) == "fine"


def test_a_retry_by_recovery_is_a_new_call(simulate, server):
    server.play(does.silence, does.say("fine"))
    watchdog = simulate(http=HttpLimits(attempts=1), stall_after=10, on_stall="retry")
    sdk = Sdk("openai", server.url)
    call = in_thread(in_step, watchdog, sdk.ask, kind="model")
    until(lambda: server.requests)
    watchdog.advance(11, tick=11)
    until(lambda: watchdog.advance(0.01) or call.done())
    assert call.result() == "fine"


def test_a_cancel_ends_the_pause_between_attempts(watch, server):
    server.play(does.refuse(429, retry_after=100))
    watchdog = watch(http=HttpLimits(), run_id="r")
    call = in_thread(in_step, watchdog, Sdk("openai", server.url).ask)
    until(lambda: (exchange := open_exchange(watchdog)) and exchange.phase == "backoff")
    watchdog.cancel("r")
    assert isinstance(call.exception(30), StallError)
    assert len(server.requests) == 1


@given(st.integers(1, 10_000), st.floats(0, 120))
def test_backoff_is_bounded_and_never_shorter_than_asked(failures, asked):
    assert asked <= backoff(failures, asked) <= max(asked + 1, MAX_BACKOFF)


def test_backoff_has_jitter_and_leaves_the_programs_random_numbers_alone():
    before = random.getstate()
    assert len({backoff(3, 0) for _ in range(10)}) > 1
    assert random.getstate() == before


@pytest.mark.parametrize("text", ["", "soon", "-3", "nan", "inf", formatdate(0, usegmt=True)])
def test_a_senseless_retry_after_asks_for_nothing(text):
    assert retry_after({"retry-after": text}) == 0


def test_retry_after_may_be_a_date():
    assert 50 < retry_after({"retry-after": formatdate(time.time() + 100, usegmt=True)}) <= 100


def test_an_overload_inside_a_200_is_retried_until_content_has_come(watch, server, connect):
    sdk, watchdog = connect(server), watch(http=HttpLimits(attempts=3))
    server.play(does.overloaded(), does.overloaded(), does.say("fine"))
    assert in_step(watchdog, sdk.ask, True) == "fine"
    for reply, sent in [(does.overloaded(), 3), (does.overloaded(*"abcdefgh"), 1)]:
        server.play(reply)
        with pytest.raises(sdk.module.APIError, match="the server says no"):
            in_step(watchdog, sdk.ask, True)
        assert len(server.requests) == sent


def test_a_background_job_is_started_once_and_its_id_is_not_held_back(watch, server):
    def queued(http):
        http.begin()
        http.event("response.created", response={"id": "resp_1", "status": "queued"})
        does.silence(http)

    def start():
        stream = client.responses.create(model="m", input="x", background=True, stream=True)
        assert next(stream).response.id == "resp_1"
        next(stream)

    server.play(queued)
    client = Sdk("openai", server.url).client.with_options(base_url=f"{server.url}/v1")
    with pytest.raises(DeadlineExceeded, match="first_byte"):
        in_step(watch(http=HttpLimits(first_byte=2)), start, kind="model")
    assert len(server.requests) == 1


def test_a_refusal_of_one_key_is_not_replayed_to_another(watch, server, client):
    def ask(key):
        url, headers = f"{server.url}/v1beta/models/m:generateContent", {"x-goog-api-key": key}
        return client.post(url, json={}, headers=headers).status_code

    server.play(does.refuse(429), does.say("fine"))
    watchdog = watch(http=HttpLimits(attempts=1))
    assert in_step(watchdog, lambda: list(map(ask, "AAB")), kind="model") == [429, 429, 200]
    assert len(server.requests) == 2
