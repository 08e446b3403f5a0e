from contextlib import suppress

import pytest

import stallwatch
from stallwatch import StallError
from support import http_server as does
from support.http_clients import Sdk, in_step, in_thread


@pytest.fixture
def ask(server, client):
    return lambda: client.post(f"{server.url}/v1/chat/completions", json={}).raise_for_status()


def refused(ask, step=None):
    with suppress(Exception):
        step.call(ask) if step else ask()


def test_a_pause_is_excused_for_as_long_as_was_asked_and_no_longer(simulate, server, ask):
    server.play(does.refuse(429, retry_after=100))
    watchdog = simulate(stall_after=10)
    with watchdog.run("job") as run, run.step("ask"):
        refused(ask)
        watchdog.advance(109, tick=1)
        assert watchdog.opened == []
        watchdog.advance(2)
        assert len(watchdog.opened) == 1


def test_a_pause_ends_when_the_caller_goes_on(simulate, server, ask):
    server.play(does.refuse(429, retry_after=1000), does.say("fine"))
    watchdog = simulate(stall_after=10)
    with watchdog.run("job") as run, run.step("ask"):
        refused(ask)
        watchdog.advance(5)
        ask()
        watchdog.advance(11)
        assert len(watchdog.opened) == 1


def test_the_sdks_own_pauses_are_no_stall(simulate, server, connect):
    server.play(does.refuse(429, retry_after=0.5), does.say("fine"))
    watchdog, sdk = simulate(stall_after=0.3), connect(server)
    hooks = sdk.client._client.event_hooks["request"]

    def before_each_try(request):
        watchdog.advance(0.5 * len(server.requests))

    async def awaited(request):
        before_each_try(request)

    hooks.append(awaited if sdk.loop else before_each_try)
    assert in_step(watchdog, sdk.ask) == "fine"
    assert watchdog.opened == []


@pytest.mark.parametrize("fresh_steps", [False, True])
def test_three_long_pauses_are_no_stall(simulate, server, ask, fresh_steps):
    server.play(does.refuse(429, retry_after=60))
    watchdog = simulate(stall_after=10)
    with watchdog.run("job") as run, run.step("agent"):
        for _ in range(3):
            refused(ask, run.step("gpt", kind="model") if fresh_steps else None)
            watchdog.advance(60, tick=1)
    assert watchdog.opened == []


@pytest.mark.parametrize("fresh_steps", [False, True])
@pytest.mark.parametrize("reply", [does.refuse(429, retry_after=2), does.refuse(429)])
def test_refusals_without_end_are_one_stall_that_says_so(simulate, server, ask, fresh_steps, reply):
    server.play(reply)
    watchdog = simulate(stall_after=10)
    with watchdog.run("job") as run, run.step("agent"):
        for lap in range(20):
            refused(ask, run.step("gpt", kind="model") if fresh_steps else None)
            watchdog.advance(2, tick=1)
            assert lap > 3 or watchdog.opened == []
        [incident] = watchdog.opened
        assert (incident.kind, watchdog.resolved) == ("stall", [])
        assert f"{server.host}: refused again and again" in incident.culprits[0].detail
        assert "HTTP 429" in str(incident)
        server.play(does.say("fine"))
        refused(ask, run.step("gpt", kind="model") if fresh_steps else None)
        watchdog.advance(1)
        assert len(watchdog.resolved) == 1


def test_parallel_calls_that_are_each_refused_twice_are_no_stall(simulate, server, client):
    server.play(does.refuse(429, retry_after=60))
    watchdog = simulate(stall_after=10)

    def ask(number):
        client.post(f"{server.url}/v1/chat/completions", json=number)

    with watchdog.run("job") as run, run.step("agents") as agents:
        steps = [agents.step("gpt", kind="model").open() for _ in range(8)]
        for _ in range(2):
            for number, step in enumerate(steps):
                in_thread(lambda n=number, s=step: (s.bind(), ask(n))).result(30)
                watchdog.advance(0.1)
            watchdog.advance(60, tick=1)
    assert watchdog.opened == []


@pytest.mark.parametrize("work", ["step", "mark"])
def test_refusals_with_real_work_between_them_are_no_stall(simulate, server, ask, work):
    server.play(does.refuse(503))
    watchdog = simulate(stall_after=10)
    with watchdog.run("job") as run, run.step("agent"):
        for lap in range(10):
            refused(ask, run.step("gpt", kind="model"))
            watchdog.advance(3, tick=1)
            run.step("other", input=lap).call(str) if work == "step" else stallwatch.mark_progress()
    assert watchdog.opened == []


@pytest.mark.parametrize("policy", ["abort", "retry"])
def test_recovery_ends_a_call_that_is_refused_for_ever(watch, server, policy):
    server.play(does.refuse(429, retry_after_ms=100))
    watchdog = watch(stall_after=1, on_stall=policy)
    sdk = Sdk("openai", server.url, max_retries=10_000)
    error = in_thread(in_step, watchdog, sdk.ask, kind="model").exception(30)
    assert isinstance(error, StallError)
    assert "refused again and again" in str(error)
    assert len(watchdog.opened) == 1


@pytest.mark.parametrize("flavour", ["openai", "anthropic"])
def test_errors_inside_a_200_without_end_are_a_stall(simulate, server, flavour):
    server.play(does.overloaded())
    watchdog, sdk = simulate(stall_after=10), Sdk(flavour, server.url)
    with watchdog.run("job") as run, run.step("agent"):
        for _ in range(8):
            refused(lambda: sdk.ask(True), run.step("gpt", kind="model"))
            watchdog.advance(2, tick=1)
    [incident] = watchdog.opened
    assert "refused again and again" in incident.culprits[0].detail
    assert "an error inside the reply" in incident.culprits[0].detail
