"""`on_stall="recover"`: nothing that may have had an effect is done twice."""

import threading

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import CancellationToken
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.tools import FunctionTool

from stallwatch import StallError
from stallwatch_autogen import watch as watched
from support.teams import (
    Remote,
    Scripted,
    Speaker,
    agent_id,
    call,
    forever,
    hangs_once,
    nothing_left,
    runtime_of,
    said,
    since,
)


def clerk(asks_for, **options):
    """Calls one tool, and then says what came back."""

    def script(messages):
        if messages[-1].type == "FunctionExecutionResultMessage":
            return f"I heard: {messages[-1].content[0].content}"
        return [call(asks_for, task="x")]

    return AssistantAgent("clerk", Scripted(script), reflect_on_tool_use=True, **options)


@pytest.mark.parametrize("stuck", ["tool", "workbench", "agent", "team"])
async def test_the_model_is_told_of_a_tool_that_hangs_and_finishes_its_answer(simulate, stuck):
    act = hangs_once("never")

    async def quote(task: str) -> str:
        return await act()

    class Hanging(Remote):
        async def call_tool(self, name, *arguments, **options):
            return await act()

    options = {
        "tool": lambda: {"tools": [quote]},
        "workbench": lambda: {"workbench": Hanging()},
        "agent": lambda: {"tools": [AgentTool(Speaker("quote", act))]},
        "team": lambda: {
            "tools": [TeamTool(RoundRobinGroupChat([Speaker("a", act)], max_turns=1), "quote", "-")]
        },
    }[stuck]()
    watchdog = simulate(stall_after=2, on_stall="recover")
    async with nothing_left(watchdog):
        team = RoundRobinGroupChat([clerk("quote", **options), Speaker("last")], max_turns=2)
        *_, answer, last = said(await watched(team, watchdog).run(task="Go."))
    assert answer.startswith("I heard: ")
    assert "[stallwatch]" in answer
    assert (last, act.calls, len(watchdog.opened)) == ("last 1", 1, 1)


async def test_the_model_is_told_of_a_sync_tool_that_hangs(watch):
    calls = []

    def quote(task: str) -> str:
        calls.append(task)
        threading.Event().wait()

    agent = watched(clerk("quote", tools=[quote]), watch(budgets={"quote": 1}, on_stall="recover"))
    assert "[stallwatch]" in said(await agent.run(task="Go."))[-1]
    assert calls == ["x"]


@pytest.mark.parametrize("hangs", [1, 2])
async def test_a_model_call_is_made_again_once_and_the_tool_before_it_is_not(simulate, hangs):
    sent, asked = [], []

    async def mail() -> str:
        sent.append("mail")
        return "sent"

    async def script(messages):
        asked.append(messages)
        if len(asked) == 1:
            return [call("mail")]
        return await forever() if len(asked) <= 1 + hangs else "Done."

    watchdog = simulate(stall_after=2, on_stall="recover")
    agent = AssistantAgent("clerk", Scripted(script), tools=[mail], reflect_on_tool_use=True)
    team = watched(RoundRobinGroupChat([agent], max_turns=1), watchdog)
    async with nothing_left(watchdog):
        if hangs == 1:
            assert said(await team.run(task="Go."))[-1] == "Done."
        else:
            with pytest.raises(StallError):
                await team.run(task="Go.")
    assert (sent, len(asked)) == (["mail"], 3)
    assert said(await team.run(task="Again."))[-1] == "Done."


async def test_a_programs_own_fallback_model_takes_over(simulate):
    class Patient(Speaker):
        async def on_messages(self, messages, cancellation_token):
            try:
                await Scripted(lambda messages: forever()).create([messages[0].to_model_message()])
            except TimeoutError:
                return await super().on_messages(messages, cancellation_token)

    agent = watched(Patient("spare"), simulate(stall_after=2, on_stall="recover"))
    assert said(await agent.run(task="Go."))[-1] == "spare 1"


async def test_a_tool_that_no_model_asked_for_gets_no_note_as_its_result(simulate):
    async def quote() -> str:
        await forever()

    async def handle(agent, message):
        return await FunctionTool(quote, "Quotes").run_json({}, CancellationToken())

    runtime = await runtime_of(simulate(stall_after=2, on_stall="recover"), clerk=handle)
    with pytest.raises(StallError):
        await runtime.send_message("x", agent_id("clerk"))
    await runtime.stop_when_idle()


async def test_after_an_abort_the_next_run_has_a_note_and_each_message_once(simulate):
    async def quote(task: str) -> str:
        await forever()

    agent = clerk("quote", tools=[quote])
    team = RoundRobinGroupChat([agent], max_turns=1)
    watched(team, simulate(stall_after=2, on_stall="abort"))
    for task in ("first", "second"):
        with pytest.raises(StallError):
            await team.run(task=task)
    history = await agent.model_context.get_messages()
    assert [each.content for each in history if each.type == "UserMessage"] == ["first", "second"]
    assert history[2].content[0].content.startswith("[stallwatch] This call did not answer")


@since("0.6")
async def test_an_abort_reaches_the_managers_handler_that_nothing_awaits(simulate):
    class Hanging(UnboundedChatCompletionContext):
        async def add_message(self, message):
            await forever()

    watchdog = simulate(stall_after=2, on_stall="abort")
    async with nothing_left(watchdog):
        speakers = [Speaker("a"), Speaker("b")]
        team = SelectorGroupChat(speakers, Scripted(lambda _: "a"), model_context=Hanging())
        with pytest.raises(StallError):
            await watched(team, watchdog).run(task="go")


async def test_a_retried_handler_gets_the_result_of_its_finished_tool(simulate):
    sent = []

    async def mail() -> str:
        sent.append("mail")
        return "sent"

    tool, results = FunctionTool(mail, "Mails"), []

    async def handle(agent, message):
        results.append(await tool.run_json({}, CancellationToken()))
        if len(results) == 1:
            await forever()

    runtime = await runtime_of(simulate(stall_after=2, on_stall="retry"), clerk=handle)
    await runtime.send_message("x", agent_id("clerk"))
    await runtime.stop_when_idle()
    assert (sent, results) == (["mail"], ["sent", "sent"])
