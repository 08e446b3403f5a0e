import asyncio
import json
import threading

import pytest
from autogen_agentchat.agents import AssistantAgent, CodeExecutorAgent, SocietyOfMindAgent
from autogen_agentchat.conditions import FunctionalTermination
from autogen_agentchat.messages import ModelClientStreamingChunkEvent, ThoughtEvent
from autogen_agentchat.teams import (
    DiGraphBuilder,
    GraphFlow,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
    Swarm,
)
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import DefaultInterventionHandler, DropMessage, SingleThreadedAgentRuntime
from autogen_core.code_executor import CodeExecutor

from stallwatch import Recover, StallError
from stallwatch_autogen import StallwatchIntervention
from stallwatch_autogen import watch as watched
from support import line_with
from support.model_server import Say, Silence
from support.teams import (
    Remote,
    Scripted,
    Speaker,
    call,
    forever,
    hangs_once,
    incident_of,
    named,
    nothing_left,
    said,
    since,
    warm_client,
)


def buyer(tool=None, **options):
    """Calls the tool "quote" once a turn."""
    client = Scripted(lambda messages: [call("quote", part="valves")])
    return AssistantAgent("buyer", client, tools=tool and [tool], **options)


def quote_that_hangs_once():
    act = hangs_once("12 euros")

    async def quote(part: str) -> str:
        return await act()

    return quote


def ledger(messages):
    if "is_request_satisfied" not in messages[-1].content:
        return "A plan."
    answers = {
        "is_request_satisfied": any("12 euros" in str(each.content) for each in messages),
        "is_progress_being_made": True,
        "is_in_loop": False,
        "instruction_or_question": "Get a quote.",
        "next_speaker": "buyer",
    }
    return json.dumps({key: {"answer": value, "reason": "-"} for key, value in answers.items()})


def team_of(kind, agent, **options):
    return named("shop", unnamed_team_of(kind, agent, max_turns=1, **options))


def unnamed_team_of(kind, agent, **options):
    if kind is GraphFlow:
        graph = DiGraphBuilder().add_node(agent).build()
        return GraphFlow([agent], graph, **options)
    if kind is SelectorGroupChat:
        selector = Scripted(lambda messages: agent.name)
        return kind([agent, Speaker("idler")], selector, allow_repeated_speaker=True, **options)
    if kind is MagenticOneGroupChat:
        return kind([agent], Scripted(ledger), **{**options, "max_turns": 3})
    return kind([agent], **options)


KINDS = [RoundRobinGroupChat, SelectorGroupChat, MagenticOneGroupChat]
KINDS += [pytest.param(kind, marks=since("0.6.4")) for kind in (Swarm, GraphFlow)]


@pytest.mark.parametrize("shared", [False, True], ids=["own runtime", "shared runtime"])
@pytest.mark.parametrize("kind", KINDS)
async def test_every_team_is_aborted_and_then_runs_again(simulate, kind, shared, caplog):
    watchdog = simulate(stall_after=0.4, on_stall="abort")
    async with nothing_left(watchdog):
        agent = buyer(quote_that_hangs_once())
        if shared:
            ours = StallwatchIntervention(watchdog)
            runtime = SingleThreadedAgentRuntime(intervention_handlers=[ours])
            runtime.start()
            team = team_of(kind, agent, runtime=runtime)
        else:
            team = watched(team_of(kind, agent), watchdog)
        with pytest.raises(StallError) as raised:
            await team.run(task="Order valves.")
        assert "12 euros" in said(await team.run(task="Once more."))
        if shared:
            await runtime.stop_when_idle()
    assert [c.path for c in raised.value.incident.culprits] == [["shop", "buyer", "quote"]]
    assert len(watchdog.opened) == 1
    assert not [record for record in caplog.records if record.name != "stallwatch"]


@pytest.mark.parametrize("kind", KINDS)
async def test_every_team_finishes_after_a_retry(simulate, kind):
    watchdog = simulate(stall_after=0.4, on_stall="retry")
    team = watched(team_of(kind, buyer(quote_that_hangs_once())), watchdog)
    assert "12 euros" in said(await team.run(task="Order valves."))


@pytest.mark.parametrize("policy", ["abort", "retry"])
async def test_a_sync_tool_is_stopped_on_its_thread(watch, policy):
    watchdog, ended = watch(budgets={"quote": 1}, on_stall=policy), []

    def quote(part: str) -> str:
        try:
            ended or threading.Event().wait()  # blocks its thread
        finally:
            ended.append(part)
        return "12 euros"

    team = watched(team_of(RoundRobinGroupChat, buyer(quote)), watchdog)
    if policy == "abort":
        with pytest.raises(StallError):
            await team.run(task="Order.")
    assert said(await team.run(task="Order."))[-1] == "12 euros"
    assert watchdog.opened[0].culprits[0].where.endswith(line_with("blocks its thread", __file__))
    assert len(ended) == 2


class Sandbox(CodeExecutor):
    async def execute_code_blocks(self, code_blocks, cancellation_token):
        await forever()

    start = stop = restart = None


class Thinker(Speaker):
    async def on_messages_stream(self, messages, cancellation_token):
        yield ThoughtEvent(content="Hm.", source=self.name)
        await forever()


async def never(*arguments):
    await forever()


async def quote(part: str) -> str:
    await forever()


def as_tool(tool):
    return AssistantAgent("buyer", Scripted(lambda m: [call(tool.name, task="x")]), tools=[tool])


def inner():
    return named("desk", RoundRobinGroupChat([Speaker("clerk", never)], max_turns=1))


STUCK = {
    "tool": (lambda: buyer(quote), ["buyer", "quote"]),
    "workbench": (lambda: buyer(workbench=Remote()), ["buyer", "quote"]),
    "model": (lambda: AssistantAgent("buyer", Scripted(never)), ["buyer", "Scripted"]),
    "turn": (lambda: Speaker("buyer", never), ["buyer"]),
    "turn that has begun to speak": (lambda: Thinker("buyer"), ["buyer"]),
    "code": (
        lambda: CodeExecutorAgent("buyer", Sandbox()),
        ["buyer", "execute_code"],
    ),
    "nested team": (inner, ["desk", "clerk"]),
    "agent as a tool": (lambda: as_tool(AgentTool(Speaker("clerk", never))), ["buyer", "clerk"]),
    "team as a tool": (
        lambda: as_tool(TeamTool(inner(), "ask", "Asks")),
        ["buyer", "ask", "desk", "clerk"],
    ),
    "society of mind": (
        lambda: SocietyOfMindAgent("buyer", inner(), Scripted(lambda m: str(m))),
        ["buyer", "desk", "clerk"],
    ),
}
EACH_STUCK = [
    pytest.param(each, marks=since("0.7.1")) if each == "nested team" else each for each in STUCK
]
CODE = "```python\nprint(1)\n```"


@pytest.mark.filterwarnings("ignore:No approval function")
@pytest.mark.parametrize("stuck", EACH_STUCK)
async def test_a_fallback_stands_in_for_the_innermost_step(simulate, stuck):
    make, path = STUCK[stuck]
    watchdog = simulate(
        stall_after=0.3, on_stall=Recover(fallback=lambda incident, input: "sold out")
    )
    async with nothing_left(watchdog):
        team = named("shop", RoundRobinGroupChat([make(), Speaker("last")], max_turns=2))
        *_, replaced, last = said(await watched(team, watchdog).run(task=CODE))
    assert "sold out" in replaced
    assert last == "last 1"
    assert [c.path for i in watchdog.opened for c in i.culprits] == [["shop", *path]]


@pytest.mark.filterwarnings("ignore:No approval function")
@pytest.mark.parametrize("stuck", EACH_STUCK)
async def test_cancel_ends_whatever_is_stuck_and_the_team_can_start_again(simulate, stuck, caplog):
    watchdog = simulate()
    team = watched(team_of(RoundRobinGroupChat, STUCK[stuck][0]()), watchdog, run_id="order-17")
    for _ in range(2):
        async with nothing_left(watchdog):
            running = asyncio.create_task(team.run(task=CODE))
            await asyncio.sleep(0.1)
            assert watchdog.cancel("order-17")
            with pytest.raises(StallError, match="Cancelled"):
                await running
    assert not [record for record in caplog.records if record.name != "stallwatch"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_silent_model_api_is_retried(watch, model, stream):
    watchdog = watch(budgets={"gpt-4o-mini": 2}, on_stall="retry")
    client = await warm_client(model)
    model.play(Say("Half a reply", gap=600) if stream else Silence(), Say("Whole reply."))
    agent = AssistantAgent("novelist", client, model_client_stream=stream)
    assert said(await watched(agent, watchdog).run(task="Write.")) == ["Write.", "Whole reply."]
    [culprit] = watchdog.opened[0].culprits
    assert (culprit.path, culprit.blocked_on) == (["novelist", "gpt-4o-mini"], "http")
    await client.close()


@pytest.mark.parametrize("part", ["select_speaker", "termination_condition"])
async def test_the_managers_own_work_can_be_the_culprit(simulate, part):
    watchdog, act = simulate(stall_after=0.3, on_stall="abort"), hangs_once(None)
    options = {"selector_func": act}
    if part == "termination_condition":
        options = {part: FunctionalTermination(act)}
    team = watched(team_of(SelectorGroupChat, Speaker("buyer"), **options), watchdog)
    with pytest.raises(StallError) as raised:
        await team.run(task="Order.")
    assert raised.value.incident.culprits[0].path == ["shop", part]
    assert said(await team.run(task="Again."))[-1] == "buyer 1"


@pytest.mark.parametrize(
    "listing", [1, pytest.param(2, marks=since("0.6.2"))], ids=["for the model", "for a call"]
)
async def test_a_workbenchs_tool_list_can_be_the_culprit(simulate, listing, caplog):
    class Slow(Remote):
        listed = 0

        async def list_tools(self):
            self.listed += 1
            return await (forever() if self.listed == listing else super().list_tools())

    watchdog = simulate(stall_after=1, on_stall="abort")
    async with nothing_left(watchdog):
        with pytest.raises(StallError) as raised:
            await watched(buyer(workbench=Slow()), watchdog).run(task="Order.")
    assert raised.value.incident.culprits[0].path == ["buyer", "Slow.list_tools"]
    assert not [record for record in caplog.records if record.name != "stallwatch"]


async def test_a_workbenchs_start_can_be_the_culprit(simulate):
    class Slow(Remote):
        async def start(self):
            await forever()

    watchdog = simulate(stall_after=1, on_stall="abort")
    with pytest.raises(StallError) as raised, watchdog.run("shop"):
        async with Slow():
            pass
    assert raised.value.incident.culprits[0].path == ["shop", "Slow.start"]


async def test_a_fallback_can_choose_the_speaker(simulate):
    watchdog = simulate(stall_after=0.3, on_stall=Recover(fallback=lambda incident, input: "idler"))
    team = team_of(SelectorGroupChat, Speaker("buyer"), selector_func=never)
    assert said(await watched(team, watchdog).run(task="Order."))[-1] == "idler 1"


async def test_a_hang_is_noticed_while_the_reader_is_away(simulate):
    watchdog = simulate(stall_after=0.3, on_stall="abort")
    team = watched(team_of(RoundRobinGroupChat, Speaker("buyer", hangs_once("ok"))), watchdog)
    async with nothing_left(watchdog):
        stream = team.run_stream(task="Order.")
        await anext(stream)
        await incident_of(watchdog)
        await asyncio.sleep(0.3)
        with pytest.raises(StallError):
            await anext(stream)
    assert said(await team.run(task="Again."))[-1] == "ok"


async def test_an_escaped_cancellation_leaves_everybody_waiting(simulate):
    async def speak(messages):
        if agent.turns == 1:
            raise asyncio.CancelledError
        return "ok"

    watchdog, agent = simulate(on_stall="abort"), Speaker("librarian", speak)
    team = watched(team_of(RoundRobinGroupChat, agent), watchdog)
    async with nothing_left(watchdog):
        with pytest.raises(StallError, match=r"(?s)everybody waits.*librarian, failed"):
            await team.run(task="Look it up.")
    assert said(await team.run(task="Again."))[-1] == "ok"


@pytest.mark.filterwarnings("ignore:Intervention handler on_response returned None")
async def test_a_dropped_reply_leaves_everybody_waiting(simulate):
    class Censor(DefaultInterventionHandler):
        async def on_publish(self, message, *, message_context):
            return DropMessage if type(message).__name__ == "GroupChatAgentResponse" else message

    watchdog = simulate(on_stall="abort")
    runtime = SingleThreadedAgentRuntime(intervention_handlers=[Censor()])
    runtime.start()
    team = watched(team_of(RoundRobinGroupChat, Speaker("a"), runtime=runtime), watchdog)
    with pytest.raises(StallError, match="everybody waits") as raised:
        await team.run(task="Speak.")  # gets no result
    assert raised.value.incident.culprits[0].where.endswith(line_with("gets no result", __file__))
    await runtime.stop()


async def test_a_turn_that_ignores_cancellation_does_not_keep_the_caller(simulate):
    release = asyncio.Event()

    async def stubborn(messages):
        while not release.is_set():
            try:
                await release.wait()
            except asyncio.CancelledError:
                continue
        return "late"

    watchdog = simulate(stall_after=0.3, on_stall="abort")
    team = watched(team_of(RoundRobinGroupChat, Speaker("mule", stubborn)), watchdog)
    try:
        with pytest.raises(StallError):
            await team.run(task="Pull.")
    finally:
        release.set()
    assert "mule is still running" in watchdog.having("escalated")[0].outcome


def graph_of(agents, *edges):
    builder = DiGraphBuilder()
    for agent in agents:
        builder.add_node(agent)
    for edge in edges:
        builder.add_edge(*edge)
    return named("claims", GraphFlow(agents, builder.build()))


@since("0.6.4")
async def test_one_hung_branch_of_a_graph_is_retried_and_the_join_fires(simulate):
    agents = [Speaker("intake"), Speaker("a"), Speaker("b", hangs_once("b")), Speaker("payout")]
    edges = [("intake", "a"), ("intake", "b"), ("a", "payout"), ("b", "payout")]
    watchdog = simulate(stall_after=0.3, on_stall="retry")
    result = await watched(graph_of(agents, *edges), watchdog).run(task="Claim.")
    assert said(result)[1:] == ["intake 1", "a 1", "b", "payout 1"]
    assert watchdog.opened[0].branches == 2


@pytest.mark.parametrize("failing", ["into the branch", "into the join"])
@since("0.6.4")
async def test_a_join_that_never_fires_is_a_dead_end(simulate, failing):
    agents = [Speaker(name) for name in ("intake", "a", "b", "payout")]
    early, late = ("never", None) if failing == "into the branch" else ("intake", "never")
    edges = [("intake", "a", "intake"), ("intake", "b", early), ("a", "payout")]
    watchdog = simulate(on_stall="abort")
    await watched(graph_of(agents, *edges, ("b", "payout", late)), watchdog).run(task="Claim.")
    [incident] = watchdog.opened
    assert incident.summary == 'Dead end: "claims" returned, but payout never ran'
    assert incident.culprits[0].detail == "got a, but never b"


@pytest.mark.parametrize("names", ["ab", "abc"])
async def test_handoffs_that_go_round_are_a_livelock_and_the_swarm_runs_again(simulate, names):
    watchdog, solved = simulate(on_stall="abort"), []

    def passes_to(target):
        return Scripted(lambda messages: "Done." if solved else [call(f"transfer_to_{target}")])

    ring = zip(names, names[1:] + names[0], strict=True)
    agents = [AssistantAgent(name, passes_to(to), handoffs=[to]) for name, to in ring]
    done = FunctionalTermination(lambda messages: messages[-1].to_text() == "Done.")
    team = watched(Swarm(agents, termination_condition=done), watchdog)
    async with nothing_left(watchdog):
        with pytest.raises(StallError, match="Livelock") as raised:
            await team.run(task="Help.")
    assert sorted(raised.value.incident.cycle) == list(names)
    solved.append(True)
    assert said(await team.run(task="Help."))[-1] == "Done."


@since("0.6.2")
async def test_a_tool_that_keeps_failing_is_a_livelock_within_one_turn(simulate):
    async def quote(part: str) -> str:
        raise LookupError("no such part")

    agent = watched(buyer(quote, max_tool_iterations=500), simulate(on_stall="abort"))
    with pytest.raises(StallError, match="keeps calling quote and getting the same error"):
        await agent.run(task="Order.")


async def test_a_team_that_only_polls_stalls_however_much_it_says(simulate):
    async def poll(messages):
        await asyncio.sleep(0.3)
        return "Not yet."

    team = RoundRobinGroupChat([Speaker("poller", poll)])
    with pytest.raises(StallError, match="only repeated itself"):
        await watched(team, simulate(stall_after=1.5, on_stall="abort")).run(task="Wait.")


@pytest.mark.parametrize(("chunk", "kind"), [("We are sorry. ", "livelock"), (" ", "stall")])
async def test_a_stream_with_nothing_new_in_it_is_stopped(simulate, chunk, kind):
    class Parrot(Speaker):
        async def on_messages_stream(self, messages, cancellation_token):
            while True:
                yield ModelClientStreamingChunkEvent(content=chunk, source=self.name)
                await asyncio.sleep(0.001)

    watchdog = simulate(stall_after=1, on_stall="abort")
    with pytest.raises(StallError) as raised:
        await watched(team_of(RoundRobinGroupChat, Parrot("parrot")), watchdog).run(task="Say.")
    assert raised.value.incident.kind == kind


@pytest.mark.parametrize("hook", ["on_reset", "save_state", "load_state"])
async def test_a_member_that_hangs_the_teams_upkeep_is_named_by_its_line(simulate, hook):
    async def stuck(*_):
        await asyncio.Event().wait()  # upkeep

    member = AssistantAgent("buyer", Scripted(lambda messages: "Done."))
    watchdog = simulate(stall_after=5, on_stall="abort")
    team = watched(RoundRobinGroupChat([member], max_turns=1), watchdog, run_id=len)
    await team.run(task="Order.")
    for _ in range(20):
        state = await team.save_state()
    assert watchdog.opened == []

    setattr(member, hook, stuck)
    method = hook.removeprefix("on_")
    with pytest.raises(StallError) as raised:
        await getattr(team, method)(*[state] * (method == "load_state"))
    [culprit] = raised.value.incident.culprits
    assert culprit.path == [f"RoundRobinGroupChat.{method}"]
    assert culprit.where.endswith(line_with("upkeep", __file__))
    assert (await team.run(task="Again.")).messages[-1].content == "Done."
