import asyncio
import contextvars
import threading
import time

import pytest
from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.messages import ModelClientStreamingChunkEvent
from autogen_agentchat.teams import (
    DiGraphBuilder,
    GraphFlow,
    RoundRobinGroupChat,
    SelectorGroupChat,
)
from autogen_core import AgentId, CancellationToken, SingleThreadedAgentRuntime

import stallwatch
from stallwatch import StallError
from stallwatch_autogen import StallwatchIntervention
from stallwatch_autogen import watch as watched
from support.model_server import Say
from support.teams import (
    Scripted,
    Speaker,
    Text,
    agent_id,
    call,
    forever,
    named,
    runtime_of,
    said,
    since,
    warm_client,
)

LONG = 1.3  # twice the limit


@pytest.fixture
async def watchdog(simulate):
    """Would abort at the first false alarm."""
    watchdog = simulate(stall_after=0.6, on_stall="abort")
    yield watchdog
    assert not watchdog.opened
    assert not watchdog.engine.runs


async def test_a_slow_reader_is_no_stall(watchdog):
    team = watched(RoundRobinGroupChat([Speaker("a"), Speaker("b")], max_turns=2), watchdog)
    items = []
    async for item in team.run_stream(task="Go."):
        items.append(item)
        assert stallwatch.adapter.current() is None
        await asyncio.sleep(LONG if len(items) in (1, 4) else 0)
    assert said(items[-1]) == ["Go.", "a 1", "b 1"]


async def test_a_reader_may_leave_early(watchdog):
    team = watched(RoundRobinGroupChat([Speaker("a")], max_turns=3), watchdog)
    stream = team.run_stream(task="Go.")
    await anext(stream)
    await stream.aclose()
    assert said(await team.run())[-1] == "a 6"


@pytest.mark.parametrize("in_team", [True, False])
async def test_a_person_may_think_for_long_and_repeat_themselves(watchdog, in_team):
    pauses = [0] * 8 + [LONG]

    def answer(prompt):
        watchdog.advance(pauses.pop())
        return "Go on."

    async def parrot(messages):
        return "Shall I?"

    person = UserProxyAgent("owner", input_func=answer)
    team = RoundRobinGroupChat([Speaker("a", parrot), person], max_turns=16)
    result = await watched(team if in_team else person, watchdog).run(task="Go.")
    assert said(result)[-1] == "Go on."


async def test_a_paused_team_is_no_stall(watchdog):
    resumed = asyncio.Event()

    class Pausing(Speaker):
        async def on_resume(self, cancellation_token):
            resumed.set()

    async def speak(messages):
        await resumed.wait()
        return "Back."

    team = watched(RoundRobinGroupChat([Pausing("a", speak)], max_turns=1), watchdog)
    running = asyncio.create_task(team.run(task="Go."))
    await asyncio.sleep(0.05)
    await team.pause()
    await asyncio.sleep(LONG)
    await team.resume()
    assert said(await running)[-1] == "Back."


async def test_tokens_are_progress(watch, model):
    watchdog, text = watch(stall_after=3, on_stall="abort"), " ".join(map(str, range(36)))
    client = await warm_client(model)
    model.play(Say(text, gap=0.12))
    team = RoundRobinGroupChat([AssistantAgent("a", client, model_client_stream=True)], max_turns=1)
    items = [item async for item in watched(team, watchdog).run_stream(task="Count.")]
    chunks = [item.content for item in items if isinstance(item, ModelClientStreamingChunkEvent)]
    assert "".join(chunks) == said(items[-1])[-1] == text
    await client.close()


async def test_a_sync_tool_reports_progress_from_the_thread_that_it_always_had(watchdog):
    mine = contextvars.ContextVar("mine", default="unset")
    mine.set("set")

    def crunch() -> str:
        for _ in range(13):
            watchdog.advance(0.1)
            stallwatch.mark_progress()
        return f"{threading.current_thread().name.partition('_')[0]} {mine.get()}"

    agent = AssistantAgent("a", Scripted(lambda messages: [call("crunch")]), tools=[crunch])
    assert said(await watched(agent, watchdog).run(task="Go."))[-1] == "asyncio unset"


@since("0.6.2")
async def test_like_calls_in_one_reply_and_pages_in_turn_are_no_livelock(watchdog):
    async def roll() -> str:
        return "six"

    async def page(number: int) -> str:
        return "ok"

    replies = [[call("roll") for _ in range(12)], *([call("page", number=n)] for n in range(12))]
    client = Scripted(lambda messages: replies.pop(0) if replies else "Done.")
    agent = AssistantAgent("a", client, tools=[roll, page], max_tool_iterations=20)
    assert said(await watched(agent, watchdog).run(task="Go."))[-1] == "Done."


async def test_a_critic_may_say_the_same_of_each_new_draft(watchdog):
    async def revise(messages):
        return "Revise."

    team = RoundRobinGroupChat([Speaker("writer"), Speaker("critic", revise)], max_turns=30)
    assert said(await watched(team, watchdog).run(task="Write."))[-2] == "writer 15"


async def test_the_selectors_own_retries_are_no_livelock(watchdog):
    client = Scripted(lambda messages: "nobody")
    team = SelectorGroupChat(
        [Speaker("a"), Speaker("b")], client, max_turns=1, max_selector_attempts=12
    )
    assert said(await watched(team, watchdog).run(task="Go."))[-1] == "a 1"


@since("0.6.2")
async def test_an_any_join_and_a_graph_cut_short_are_no_dead_ends(watchdog):
    def graph(activation, **options):
        builder, agents = DiGraphBuilder(), [Speaker(name) for name in ("s", "a", "b", "c", "end")]
        for agent in agents:
            builder.add_node(agent)
        builder.add_edge("s", "a", "s").add_edge("s", "b", "no" if activation == "any" else "s")
        builder.add_edge("b", "c")
        for source in "ac":
            builder.add_edge(source, "end", activation_condition=activation)
        return watched(GraphFlow(agents, builder.build(), **options), watchdog)

    assert said(await graph("any").run(task="Go."))[-1] == "end 1"
    assert "end 1" not in said(await graph("all", max_turns=2).run(task="Go."))


async def test_errors_and_cancellations_reach_the_caller_as_they_do_unwatched(watchdog):
    async def fail(messages):
        raise LookupError("no rope")

    with pytest.raises(RuntimeError, match="LookupError: no rope"):
        await watched(RoundRobinGroupChat([Speaker("a", fail)]), watchdog).run(task="Go.")

    token = CancellationToken()
    asyncio.get_running_loop().call_later(0.05, token.cancel)
    with pytest.raises(asyncio.CancelledError):
        await watched(RoundRobinGroupChat([Speaker("a")]), watchdog).run(
            task="Go.", cancellation_token=token
        )


async def test_a_blocked_loop_never_makes_a_team_look_idle(watch):
    watchdog = watch(on_stall="abort")
    team = watched(RoundRobinGroupChat([Speaker("a")], max_turns=1), watchdog)
    running = asyncio.create_task(team.run(task="Go."))
    await asyncio.sleep(0)
    [run] = watchdog.engine.runs
    while not run.origin.is_idle():  # between its last message and its return
        await asyncio.sleep(0)
    time.sleep(2)
    assert said(await running)[-1] == "a 1"
    assert not watchdog.opened


async def test_teams_on_one_runtime_are_kept_apart(simulate):
    watchdog = simulate(stall_after=0.6, on_stall="abort")
    runtime = SingleThreadedAgentRuntime(intervention_handlers=[StallwatchIntervention(watchdog)])
    runtime.start()

    async def slowly(messages):
        await asyncio.sleep(0.1)
        return str(watchdog.clock())

    def team(name, speak):
        return named(
            name, RoundRobinGroupChat([Speaker("a", speak)], runtime=runtime, max_turns=20)
        )

    teams = [team("stuck", lambda messages: forever()), *(team("busy", slowly) for _ in range(5))]
    stuck, *results = await asyncio.gather(
        *(each.run(task="Go.") for each in teams), return_exceptions=True
    )
    await teams[0].reset()
    await runtime.stop_when_idle()
    assert isinstance(stuck, StallError)
    assert [len(result.messages) for result in results] == [21] * 5
    assert [incident.run for incident in watchdog.opened] == ["stuck"]


async def test_a_watched_team_is_still_saved_and_loaded(watchdog):
    def team():
        return RoundRobinGroupChat([Speaker("a"), Speaker("b")], max_turns=1)

    first, second = watched(team(), watchdog), watched(team(), watchdog)
    await first.run(task="Go.")
    await second.load_state(await first.save_state())
    assert said(await second.run()) == ["b 1"]


async def test_one_message_to_many_keys_of_one_type_is_no_livelock(watchdog):
    async def broadcast(agent, message):
        return [await agent.send_message(message, AgentId("worker", f"w{n}")) for n in range(12)]

    async def acknowledge(agent, message):
        return "ok"

    runtime = await runtime_of(watchdog, boss=broadcast, worker=acknowledge)
    assert await runtime.send_message(Text("hello"), agent_id("boss")) == ["ok"] * 12
    await runtime.stop_when_idle()


async def test_namesakes_with_other_instructions_may_give_the_same_answer(watchdog):
    with watchdog.run("jury"):
        for number in range(9):
            juror = AssistantAgent("juror", Scripted(lambda _: "YES"), system_message=str(number))
            assert said(await juror.run(task="Guilty?"))[-1] == "YES"
