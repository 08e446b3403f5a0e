"""`stop_when` polls a condition that the handlers are meant to meet."""

import asyncio

import pytest

from stallwatch import StallError
from support import line_with
from support.teams import forever, incident_of, nothing_left, runtime_of, topic


async def fail(agent, message):
    raise ValueError("a private detail")


async def test_an_abort_ends_the_wait_once_the_other_runs_are_through(simulate):
    watchdog, done = simulate(budgets={"stuck": 1}, on_stall="abort"), []

    async def slow(agent, message):
        await asyncio.sleep(20)
        done.append(message)

    async with nothing_left(watchdog):
        runtime = await runtime_of(watchdog, stuck=lambda agent, message: forever(), slow=slow)
        await runtime.publish_message("x", topic("stuck"))
        await runtime.publish_message("y", topic("slow"))
        with pytest.raises(StallError) as raised:
            await runtime.stop_when(lambda: False)
    assert raised.value.incident.culprits[0].path == ["stuck", "stuck"]
    assert done == ["y"]


async def test_a_condition_that_a_failed_handler_was_to_meet_is_a_stall(simulate):
    watchdog = simulate(stall_after=5, on_stall="abort")
    async with nothing_left(watchdog):
        runtime = await runtime_of(watchdog, clerk=fail)
        await runtime.publish_message("x", topic("clerk"))
        with pytest.raises(StallError, match="clerk has failed with ValueError") as raised:
            await runtime.stop_when(lambda: False)  # polls in vain
    assert raised.value.incident.culprits[0].where.endswith(line_with("polls in vain", __file__))
    assert "private detail" not in raised.value.incident.to_json()
    runtime.start()
    await runtime.stop_when_idle()


async def test_the_stall_is_over_when_a_message_comes(simulate):
    watchdog, done = simulate(stall_after=5), []

    async def note(agent, message):
        pass

    runtime = await runtime_of(watchdog, clerk=fail, other=note)
    await runtime.publish_message("x", topic("clerk"))
    waiting = asyncio.create_task(runtime.stop_when(lambda: bool(done)))
    await incident_of(watchdog)
    await runtime.publish_message("x", topic("other"))
    await incident_of(watchdog, "resolved")
    await asyncio.sleep(20)
    done.append(True)
    await waiting
    assert len(watchdog.opened) == 1


async def test_a_server_may_idle_before_and_after_a_failed_request(simulate):
    watchdog, done = simulate(stall_after=2, on_stall="abort"), []
    runtime = await runtime_of(watchdog, clerk=fail)
    serving = asyncio.create_task(runtime.stop_when(lambda: bool(done)))
    await asyncio.sleep(10)
    await runtime.publish_message("x", topic("clerk"))
    await asyncio.sleep(10)
    done.append(True)
    await serving
    assert not watchdog.opened


async def test_inside_a_run_of_the_users_own_it_is_stopped_with_that_run(simulate):
    watchdog = simulate(stall_after=2, on_stall="abort")
    async with nothing_left(watchdog):
        runtime = await runtime_of(watchdog, handlers=[], stuck=lambda agent, message: forever())
        with pytest.raises(StallError), watchdog.run("pipeline"):  # noqa: PT012
            await runtime.publish_message("x", topic("stuck"))
            await runtime.stop_when(lambda: False)
