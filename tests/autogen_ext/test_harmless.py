"""A healthy program goes the same way, watched or not, and an incident holds no id of AutoGen's."""

import asyncio
import gc
import re
import weakref

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool
from autogen_core import SingleThreadedAgentRuntime

from stallwatch import StallError
from stallwatch_autogen import watch as watched
from support.teams import (
    USER_ID,
    Scripted,
    Speaker,
    Text,
    agent_id,
    call,
    forever,
    runtime_of,
    topic,
)


@pytest.fixture
def without_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def both(simulate, without_collector):
    """What a program returns unwatched, and what it returns watched."""

    async def run(program):
        watchdog = simulate(on_stall="abort")
        return await program(lambda target: target), await program(lambda t: watched(t, watchdog))

    return run


@pytest.mark.parametrize("how", ["send", "publish", "nested", "fail"])
async def test_an_idle_runtime_keeps_no_message_reply_or_local(both, how):
    async def program(watch):
        alive = weakref.WeakValueDictionary()

        def text(name):
            alive[name] = made = Text(name)
            return made

        async def clerk(agent, message):
            local = text("local")
            if how == "fail":
                raise LookupError(local)
            return text("reply")

        async def boss(agent, message):
            await agent.tell("clerk", text("told"))
            return await agent.ask("clerk", text("asked"))

        runtime = watch(await runtime_of(None, handlers=[], clerk=clerk, boss=boss))
        if how == "publish":
            await runtime.publish_message(text("message"), topic("clerk"))
        else:
            to = agent_id("boss" if how == "nested" else "clerk")
            await asyncio.wait([asyncio.create_task(quietly(runtime.send_message(text("m"), to)))])
        await asyncio.sleep(0.1)
        if how == "fail":
            gc.collect()  # an exception and its frames are a cycle, unwatched too
        kept = sorted(alive)
        await runtime.stop_when_idle()
        return kept

    assert await both(program) == ([], [])


async def quietly(sending):
    try:
        await sending
    except LookupError:
        return


async def test_a_team_yields_the_same_events_and_lets_go_of_the_same_objects(both):
    async def program(watch):
        alive = weakref.WeakValueDictionary()

        def quote() -> Text:
            alive["result"] = result = Text("12 euros")
            return result

        tools = [quote, AgentTool(Speaker("expert"))]
        replies = [[call("quote")], [call("expert", task="Check.")], "Done."]
        buyer = AssistantAgent("buyer", Scripted(lambda messages: replies.pop(0)), tools=tools)
        team = watch(RoundRobinGroupChat([buyer], max_turns=3))
        events = [type(item).__name__ async for item in team.run_stream(task="Order.")]
        history = [type(each).__name__ for each in await buyer.model_context.get_messages()]
        kept = sorted(alive)
        alive["team"], alive["agent"] = team, buyer
        del team, buyer
        await asyncio.sleep(0.01)
        gc.collect()
        return events, history, kept, sorted(alive)

    unwatched, as_watched = await both(program)
    assert as_watched == unwatched
    assert unwatched[-1] == []


async def test_messages_are_handled_in_the_same_order(both):
    async def program(watch):
        order = []

        async def pass_on(agent, number):
            order.append((agent.id.type, number))
            if number < 4:
                await agent.tell("ab"[agent.id.type == "a"], number + 1)
                order.append(await agent.ask("c", number))

        async def double(agent, number):
            return 2 * number

        runtime = watch(await runtime_of(None, handlers=[], a=pass_on, b=pass_on, c=double))
        for name in "aba":
            await runtime.publish_message(0, topic(name))
        await runtime.stop_when_idle()
        return order

    unwatched, as_watched = await both(program)
    assert as_watched == unwatched


async def test_a_team_on_a_shared_runtime_shows_none_of_its_made_up_types(simulate):
    watchdog = simulate(stall_after=1, on_stall="abort")
    runtime = watched(SingleThreadedAgentRuntime(), watchdog)
    runtime.start()
    team = RoundRobinGroupChat([Speaker("clerk", lambda messages: forever())], runtime=runtime)
    with pytest.raises(StallError) as raised:
        await team.run(task=f"Help {USER_ID}.")
    await runtime.stop_when_idle()
    assert raised.value.incident.culprits[0].path == ["RoundRobinGroupChat", "clerk"]
    assert not re.search(f"{USER_ID}|{team._team_id}", raised.value.incident.to_json())
