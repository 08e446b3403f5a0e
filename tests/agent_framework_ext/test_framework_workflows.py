import asyncio
import itertools
from pathlib import Path

import agent_framework as af
import pytest
from agent_framework import WorkflowBuilder, WorkflowContext
from agent_framework.orchestrations import GroupChatBuilder, HandoffBuilder, SequentialBuilder

from stallwatch import Recover, StallError
from stallwatch_autogen import watch as watched
from support import line_with, run_program, scripts
from support.framework import agent, fan, finish, node
from support.model_server import Say
from support.scripts import ahang, silence

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def hanging_once(name):
    tries = itertools.count()

    async def work(message, ctx):
        if not next(tries):
            await ahang()
        return name

    return node(name, work)


@both_ways
async def test_only_the_hung_branch_is_retried(skip_ahead, stream):
    watchdog = skip_ahead(on_stall="retry")
    workflow = watched(fan(node("api"), hanging_once("billing")).build(), watchdog)
    assert (await finish(workflow, stream, "Go.")).get_outputs() == [["api", "billing"]]
    [culprit] = watchdog.opened[0].culprits
    assert culprit.path == ["workflow", "billing"]
    assert culprit.where.endswith(line_with("ahang", scripts.__file__))


async def test_a_hung_condition_is_blamed_and_not_the_workflows_queue(skip_ahead):
    async def condition(message):
        await ahang()

    first = node("first")
    builder = WorkflowBuilder(start_executor=first).add_edge(
        first, node("then"), condition=condition
    )
    with pytest.raises(StallError) as raised:
        await watched(builder.build(), skip_ahead(on_stall="abort")).run("Go.")
    [culprit] = raised.value.incident.culprits
    assert culprit.blocked_on == "event"
    assert culprit.where.endswith(line_with("ahang", scripts.__file__))


async def test_an_executors_fallback_is_sent_on(skip_ahead):
    policy = {"billing": Recover(fallback=lambda incident, message: f"skipped after {message}")}
    workflow = fan(node("api"), hanging_once("billing")).build()
    result = await watched(workflow, skip_ahead(on_stall=policy)).run("Go.")
    assert result.get_outputs() == [["api", "skipped after split"]]


@both_ways
async def test_an_aborted_workflow_can_run_again(skip_ahead, stream):
    workflow = fan(node("api"), hanging_once("billing")).build()
    with pytest.raises(StallError):
        await finish(watched(workflow, skip_ahead(on_stall="abort")), stream, "Go.")
    result = await finish(workflow, stream, "Go.")
    assert result.get_outputs() == [["api", "billing"]]
    assert "executor_failed" not in [event.type for event in result]


async def test_an_aborted_workflow_resumes_from_its_checkpoint(skip_ahead):
    workflow, storage = (
        fan(node("api"), hanging_once("billing")).build(),
        af.InMemoryCheckpointStorage(),
    )
    watched(workflow, skip_ahead(on_stall="recover"))
    with pytest.raises(StallError):
        await workflow.run("Go.", checkpoint_storage=storage)
    last = await storage.get_latest(workflow_name=workflow.name)
    result = await workflow.run(checkpoint_id=last.checkpoint_id, checkpoint_storage=storage)
    assert result.get_outputs() == [["api", "billing"]]


async def test_an_executor_that_has_sent_a_message_is_not_retried(skip_ahead):
    sent = []

    async def work(message, ctx):
        sent.append(await ctx.send_message("once"))
        await ahang()

    workflow = fan(node("api"), node("billing", work)).build()
    with pytest.raises(StallError):
        await watched(workflow, skip_ahead(on_stall="retry")).run("Go.")
    assert len(sent) == 1


async def test_a_retried_executor_gets_the_result_of_its_finished_tool(skip_ahead):
    paid, results = [], []

    @af.tool
    async def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    async def work(message, ctx):
        results.append(await pay.invoke(arguments={"amount": 30}))
        return await ahang() if len(results) == 1 else "billing"

    workflow = fan(node("api"), node("billing", work)).build()
    result = await watched(workflow, skip_ahead(on_stall="retry")).run("Go.")
    assert (result.get_outputs(), paid, results[1]) == ([["api", "billing"]], [30], results[0])


async def test_crossed_locks_are_a_deadlock(watch):
    def taking(first, second):
        async def work(message, ctx):
            async with first:
                await both.wait()
                async with second:
                    return message

        return work

    a, b, both = asyncio.Lock(), asyncio.Lock(), asyncio.Barrier(2)
    workflow = fan(node("api", taking(a, b)), node("web", taking(b, a))).build()
    with pytest.raises(StallError) as raised:
        await watched(workflow, watch(stall_after=600, on_stall="abort")).run("Go.")
    incident = raised.value.incident
    assert (incident.kind, sorted(incident.cycle)) == ("deadlock", ["api", "web"])


async def silent(message, ctx):
    return None


async def test_a_join_that_never_fires_is_a_dead_end(watch):
    watchdog = watch()
    result = await watched(fan(node("api"), node("web", silent)).build(), watchdog).run("Go.")
    incident = watchdog.wait_for()
    assert (result.get_outputs(), incident.kind) == ([], "dead_end")
    assert incident.culprits[0].detail == "got api, but never web"


async def test_a_request_for_a_persons_input_is_healthy(simulate):
    class Asker(af.Executor):
        @af.handler
        async def ask(self, message: str, ctx: WorkflowContext[str]) -> None:
            await ctx.request_info(message, str)

        @af.response_handler
        async def pass_on(self, request: str, answer: str, ctx: WorkflowContext[str]) -> None:
            await ctx.send_message(answer)

    watchdog = simulate(stall_after=10, on_stall="abort")
    workflow = watched(fan(node("api"), Asker("person")).build(), watchdog)
    [request] = (await finish(workflow, True, "Go.")).get_request_info_events()
    watchdog.advance(600, tick=5)
    result = await workflow.run(responses={request.request_id: "yes"})
    assert (result.get_outputs(), watchdog.opened) == ([["api", "yes"]], [])


def cycle(one, other):
    builder = WorkflowBuilder(start_executor=one, max_iterations=10_000)
    return builder.add_edge(one, other).add_edge(other, one).build()


async def test_executors_that_pass_the_same_message_round_are_a_livelock(watch):
    with pytest.raises(StallError) as raised:
        await watched(cycle(node("write"), node("judge")), watch(on_stall="abort")).run("Go.")
    incident = raised.value.incident
    assert (incident.kind, sorted(incident.cycle)) == ("livelock", ["judge", "write"])


@pytest.mark.parametrize("place", ["state", "attribute"])
async def test_a_count_that_advances_is_no_livelock(watch, place):
    class Counter(af.Executor):
        done = 0

        @af.handler
        async def count(self, message: str, ctx: WorkflowContext[str, str]) -> None:
            await asyncio.sleep(0.01)
            if place == "state":
                ctx.set_state("done", done := ctx.get_state("done", 0) + 1)
            else:
                done = self.done = self.done + 1
            await (ctx.send_message("next") if done < 40 else ctx.yield_output("all"))

    watchdog = watch(on_stall="abort")
    result = await watched(cycle(node("fetch"), Counter("count")), watchdog).run("Go.")
    assert (result.get_outputs(), watchdog.opened) == (["all"], [])


async def test_equal_messages_of_one_superstep_are_no_livelock(watch):
    async def scatter(message, ctx):
        for _ in range(50):
            await ctx.send_message("sample")

    watchdog, start = watch(on_stall="abort"), node("scatter", scatter)
    workflow = WorkflowBuilder(start_executor=start).add_edge(start, node("draw", silent)).build()
    await watched(workflow, watchdog).run("Go.")
    assert watchdog.opened == []


@both_ways
async def test_a_hung_model_call_in_an_orchestration_is_made_again(skip_ahead, model, stream):
    model.play(Say("Draft."), silence, Say("Sound."))
    agents = [agent(model, name=name) for name in ("writer", "critic")]
    watchdog = skip_ahead(on_stall="recover")
    workflow = watched(
        SequentialBuilder(participants=agents).build().as_agent(name="desk"), watchdog
    )
    assert (await finish(workflow, stream, "Go.")).text.endswith("Sound.")
    assert watchdog.opened[0].culprits[0].path[-2:] == ["critic", "gpt-4o-mini"]
    assert len(model.requests) == 3


@both_ways
async def test_handoffs_that_go_round_are_a_livelock(watch, model, stream):
    model.script = lambda r: Say(calls=[(r["tools"][0]["function"]["name"], {})], delay=0.01)
    keeps = {"require_per_service_call_history_persistence": True}
    agents = [agent(model, name=name, **keeps) for name in ("sales", "support")]
    workflow = HandoffBuilder(participants=agents).with_start_agent(agents[0]).build()
    with pytest.raises(StallError) as raised:
        await finish(watched(workflow, watch(on_stall="abort")), stream, "Go.")
    assert sorted(raised.value.incident.cycle) == ["sales", "support"]


@pytest.mark.parametrize("is_new", [False, True])
async def test_a_group_chat_is_a_livelock_only_if_it_says_nothing_new(watch, model, is_new):
    figures, names = itertools.count(), itertools.cycle(["ann", "bob"])
    model.script = lambda _: Say(f"Figure {next(figures) * is_new} is right.", delay=0.01)
    agents = [agent(model, name=name) for name in ("ann", "bob")]
    builder = GroupChatBuilder(
        participants=agents, selection_func=lambda _: next(names), max_rounds=40
    )
    watchdog = watch()
    await watched(builder.build(), watchdog).run("Go.")
    watchdog.look()
    assert [incident.kind for incident in watchdog.opened] == ["livelock"] * (not is_new)


async def test_a_step_of_a_functional_workflow_is_retried(skip_ahead):
    tries = itertools.count()

    @af.step
    async def fetch(text: str) -> str:
        if not next(tries):
            await ahang()
        return text.upper()

    @af.workflow
    async def pipeline(text: str) -> str:
        return await fetch(text)

    watchdog = skip_ahead(on_stall="retry")
    with pytest.raises(TypeError, match=r"build\(\)"):
        watched(pipeline, watchdog)
    assert (await watched(pipeline.build(), watchdog).run("go")).get_outputs() == ["GO"]
    assert watchdog.opened[0].culprits[0].path == ["pipeline", "fetch"]


def test_the_example_finishes(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "agent_framework_workflow.py"
    done = run_program(tmp_path, example.read_text())
    assert done.stdout == "api: fine, billing: fine, web: fine\n"
    assert done.incidents[-1]["actions"] == ["interrupted billing", "retried billing"]
