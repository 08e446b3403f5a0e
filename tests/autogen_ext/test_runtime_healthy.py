import asyncio
import gc
import random
import weakref

import pytest
from autogen_core import (
    AgentInstantiationContext,
    DefaultInterventionHandler,
    DropMessage,
    TypeSubscription,
)

import stallwatch
from stallwatch_autogen import StallwatchIntervention
from stallwatch_autogen import watch as watch_autogen
from support.teams import Text, agent_id, nothing_left, runtime_of, topic


@pytest.fixture
async def watchdog(simulate):
    """Would abort at the first false alarm."""
    watchdog = simulate(stall_after=0.6, on_stall="abort")
    yield watchdog
    assert not watchdog.opened
    assert not watchdog.engine.runs


async def echo(agent, message):
    return message


class Upper(DefaultInterventionHandler):
    async def on_send(self, message, *, message_context, recipient):
        return message.upper()

    async def on_response(self, message, *, sender, recipient):
        return f"{message}!"


@pytest.mark.parametrize("place", ["first", "last", "ours later", "theirs later"])
async def test_another_handler_keeps_its_effect_wherever_ours_stands(watchdog, place):
    ours, theirs = StallwatchIntervention(watchdog), Upper()
    handlers = [ours, theirs] if place in ("first", "theirs later") else [theirs, ours]
    later = [handlers.pop()] if "later" in place else []

    async def report(agent, message):
        return f"{message} {len(watchdog.engine.runs)}"

    runtime = await runtime_of(watchdog, handlers=handlers, clerk=report)
    handlers += later
    assert await runtime.send_message("hi", agent_id("clerk")) == "HI 1!"
    await runtime.stop_when_idle()
    assert len(handlers) == 2


async def test_a_subclass_keeps_its_own_hooks(watchdog):
    class Both(StallwatchIntervention, Upper):
        pass

    runtime = await runtime_of(watchdog, handlers=[Both(watchdog)], clerk=echo)
    assert await runtime.send_message("hi", agent_id("clerk")) == "HI!"
    await runtime.stop_when_idle()


async def test_a_person_may_take_long_to_approve_a_message(watchdog):
    class Approval(DefaultInterventionHandler):
        async def on_send(self, message, *, message_context, recipient):
            with stallwatch.waiting_for_human():
                await asyncio.sleep(1.2 if message == "risky" else 0)
            return message

    handlers = [StallwatchIntervention(watchdog), Approval()]

    async def boss(agent, message):
        return await asyncio.gather(*(agent.ask("clerk", text) for text in ("risky", "behind it")))

    runtime = await runtime_of(watchdog, handlers=handlers, boss=boss, clerk=echo)
    assert await runtime.send_message("go", agent_id("boss")) == ["risky", "behind it"]
    await runtime.stop_when_idle()


async def test_a_publisher_that_waits_for_busy_subscribers_is_no_stall(watchdog):
    done = asyncio.Event()

    async def boss(agent, message):
        await agent.tell("a", 0)
        await done.wait()
        return "finished"

    async def count(agent, number):
        await asyncio.sleep(0.1)
        if number == 12:
            done.set()
        else:
            await agent.tell("ba"[agent.id.type == "b"], number + 1)

    runtime = await runtime_of(watchdog, boss=boss, a=count, b=count)
    assert await runtime.send_message("go", agent_id("boss")) == "finished"
    await runtime.stop_when_idle()


async def test_a_subscriber_may_wait_on_its_publisher(watchdog):
    ready = asyncio.Event()

    async def boss(agent, message):
        await agent.tell("helper", message)
        for _ in range(8):
            await asyncio.sleep(0.1)
            stallwatch.mark_progress()
        ready.set()

    async def helper(agent, message):
        with stallwatch.waiting_on("boss"):
            await ready.wait()

    runtime = await runtime_of(watchdog, boss=boss, helper=helper)
    await runtime.send_message("go", agent_id("boss"))
    await runtime.stop_when_idle()
    assert ready.is_set()


@pytest.mark.parametrize("seed", range(5))
async def test_like_chains_side_by_side_are_no_livelock(watchdog, seed):
    chance, ends = random.Random(seed), []

    async def fan_out(agent, message):
        for _ in range(12):
            await agent.tell("a", Text("the same"))
            await asyncio.sleep(chance.random() / 200)

    async def pass_on(agent, message):
        await asyncio.sleep(chance.random() / 200)
        await agent.tell({"a": "b", "b": "end"}[agent.id.type], message)

    async def end(agent, message):
        ends.append(message)

    runtime = await runtime_of(watchdog, start_=fan_out, a=pass_on, b=pass_on, end=end)
    await runtime.publish_message("go", topic("start_"))
    await runtime.stop_when_idle()
    assert len(ends) == 12


async def test_like_sends_at_once_and_a_countdown_are_no_livelock(watchdog):
    async def boss(agent, message):
        votes = await asyncio.gather(*(agent.ask("voter", "vote") for _ in range(20)))
        return len(votes), await agent.ask("counter", 30)

    async def counter(agent, number):
        return number and 1 + await agent.ask("counter", number - 1)

    runtime = await runtime_of(watchdog, boss=boss, voter=echo, counter=counter)
    for _ in range(8):
        assert await runtime.send_message("go", agent_id("boss")) == (20, 30)
    await runtime.stop_when_idle()


async def test_a_lock_cycle_with_a_timeout_is_no_deadlock(simulate):
    watchdog, lock = simulate(on_stall="abort"), asyncio.Lock()

    async def writer(agent, message):
        async with lock:
            if message == "write":
                try:
                    return await asyncio.wait_for(agent.ask("critic", "review"), 1.5)
                except TimeoutError:
                    return "unreviewed"

    runtime = await runtime_of(watchdog, writer=writer, critic=lambda a, m: a.ask("writer", m))
    assert await runtime.send_message("write", agent_id("writer")) == "unreviewed"
    await runtime.stop_when_idle()
    assert not watchdog.opened


async def test_messages_that_wait_for_the_start_or_are_discarded_are_no_stall(watchdog):
    seen = []

    async def first(agent, message):
        seen.append(message)
        await agent.tell("second", message)

    async with nothing_left(watchdog):
        runtime = await runtime_of(watchdog, start=False, first=first, second=echo)
        await runtime.publish_message("early", topic("first"))
        await asyncio.sleep(0.9)
        await runtime.process_next()
        await asyncio.sleep(0.9)
        assert len(watchdog.engine.runs) == 1
        runtime.start()
        await runtime.stop()
    assert seen == ["early"]


async def test_errors_and_drops_end_their_runs_and_reach_the_caller(watchdog):
    class Censor(DefaultInterventionHandler):
        async def on_publish(self, message, *, message_context):
            return DropMessage if message == "rude" else message

    async def fail(agent, message):
        await agent.tell("clerk", "rude")
        raise LookupError(message)

    async with nothing_left(watchdog):
        handlers = [Censor(), StallwatchIntervention(watchdog)]
        runtime = await runtime_of(watchdog, handlers=handlers, fail=fail, clerk=echo)
        with pytest.raises(LookupError, match="rope"):
            await runtime.send_message("rope", agent_id("fail"))
        with pytest.raises(Exception, match="Recipient not found"):
            await runtime.send_message("rope", agent_id("nobody"))
        await runtime.publish_message("rope", topic("fail"))
        await runtime.publish_message("rope", topic("nobody"))
        await asyncio.sleep(0.05)
        await runtime.stop()


async def test_a_slow_factory_keeps_stop_when_idle_waiting_in_peace(simulate):
    class Plain:
        """Follows the protocol only."""

        def __init__(self):
            self.id = AgentInstantiationContext.current_agent_id()

        async def on_message(self, message, ctx):
            seen.extend(step.name for run in watchdog.engine.runs for step in run.steps)

    async def make():
        await asyncio.sleep(1.5)
        return Plain()

    watchdog, seen = simulate(on_stall="abort"), []
    runtime = watch_autogen(await runtime_of(watchdog, handlers=[]), watchdog)
    await runtime.register_factory("plain", make)
    await runtime.add_subscription(TypeSubscription("news", "plain"))
    await runtime.publish_message("x", topic("news"))
    await runtime.stop_when_idle()
    assert "plain" in seen
    assert not watchdog.opened


@pytest.mark.parametrize("linger", [0, 0.002])
async def test_a_long_chain_is_one_run_and_keeps_no_old_messages(watchdog, linger):
    messages, runs, longest = weakref.WeakValueDictionary(), set(), [0]

    async def relay(agent, message):
        number = int(message.content)
        runs.add((step := stallwatch.adapter.current()).run)
        longest[0] = max(longest[0], len(list(step.lineage())))
        if number < 400:
            messages[number] = following = Text(str(number + 1))
            await agent.tell("ba"[agent.id.type == "b"], following)
        await asyncio.sleep(linger)

    runtime = await runtime_of(watchdog, a=relay, b=relay)
    await runtime.publish_message(Text("0"), topic("a"))
    await runtime.stop_when_idle()
    gc.collect()
    assert [run.completed for run in runs] == [401]
    assert len(messages) <= 2
    assert longest[0] < 100


async def test_a_runtime_inside_a_run_is_part_of_it_and_a_neighbour_is_not(watchdog):
    async def report(agent, message):
        step = stallwatch.adapter.current()
        return step and [each.name for each in step.lineage()]

    runtime = await runtime_of(watchdog, handlers=[], clerk=report)
    assert await runtime.send_message("x", agent_id("clerk")) is None
    with watchdog.run("pipeline"):
        assert await runtime.send_message("x", agent_id("clerk")) == ["clerk", "pipeline"]
    await runtime.stop_when_idle()
