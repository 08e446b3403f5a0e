"""Crews that hang: what is reported, and how they are freed."""

import asyncio
import gc
import json
import linecache
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from crewai import LLM, Crew, Process, Task
from crewai.tools import BaseTool, tool
from crewai_ext import crews
from crewai_ext.crews import (
    KICKOFFS,
    Flaky,
    Wedged,
    agent_of,
    asking_for,
    clerk,
    crew_of,
    has,
    looping,
    saying,
    scripted,
    task_of,
    tool_of,
)
from pydantic import BaseModel

import stallwatch_crewai
from stallwatch import Recover, StallError
from stallwatch_crewai import StallwatchStepCallback
from stallwatch_crewai.demo import silent_model
from support import PATIENCE, line_with
from support.model_server import Say, Silence

FETCH = {"fetch": 0.3}
both_protocols = pytest.mark.parametrize("native", [True, False], ids=["native", "react"])
both_hangs = pytest.mark.parametrize("kind", [Flaky, Wedged])


def stall_of(call, *args):
    with pytest.raises(StallError) as raised:
        call(*args)
    return raised.value.incident


@pytest.fixture(autouse=True)
def events_stay_paired(capsys):
    """After any error, CrewAI itself ends a model call twice, and a crew that has completed."""
    yield
    if not has("hooks.dispatch"):
        return  # the first releases pair events wrongly after every error
    its_own = r"Warning: (Event pairing mismatch. 'llm_call|Ending event 'crew_kickoff)_failed'"
    assert not re.findall(rf"\[CrewAIEventsBus\] (?!{its_own})", capsys.readouterr().out)


@pytest.mark.parametrize("kickoff", KICKOFFS.values(), ids=KICKOFFS)
def test_each_kind_of_kickoff_is_aborted_and_then_runs_again(watch, kickoff):
    watchdog, fetch = watch(budgets=FETCH, on_stall="abort"), Flaky()
    crew = crew_of(watchdog, clerk(fetch))
    [culprit] = stall_of(kickoff, crew).culprits
    assert culprit.path == ["crew", "Clerk", "task 1", "fetch"]
    assert (culprit.blocked_on, fetch.calls) == ("event", 1)
    assert culprit.where.endswith(line_with("flaky", crews.__file__))
    assert kickoff(crew).raw == "42"
    assert len(watchdog.opened) == 1
    assert not watchdog.engine.runs


@both_hangs
@both_protocols
def test_an_abort_calls_neither_the_tool_nor_the_model_again(watch, native, kind):
    watchdog, fetch, asked = watch(budgets=FETCH, on_stall="abort"), kind(), []
    agent = clerk(fetch, native)
    script = agent.llm.script
    agent.llm.script = lambda results: asked.append(results) or script(results)
    crew = crew_of(watchdog, agent)
    stall_of(crew.kickoff)
    assert (fetch.calls, len(asked)) == (1, 1)
    assert crew.kickoff().raw == "42"


@both_hangs
@both_protocols
def test_a_retry_runs_only_the_tool_again(watch, native, kind):
    watchdog, fetch, first = watch(budgets=FETCH, on_stall="retry"), kind(), Flaky(0)
    crew = crew_of(watchdog, clerk(first, role="First", name="other"), clerk(fetch, native))
    assert crew.kickoff().raw == "42"
    assert (first.calls, fetch.calls) == (1, 2)
    assert watchdog.wait_for("resolved").actions[-1] == "retried Clerk:fetch"


@both_hangs
@both_protocols
def test_the_model_reads_a_tools_fallback(watch, native, kind):
    policy = Recover(retries=1, fallback=lambda incident, given: f"no {given['key']}")
    fetch = kind(hangs=2)
    crew = crew_of(watch(budgets=FETCH, on_stall=policy), clerk(fetch, native))
    assert crew.kickoff().raw == "no a"
    assert fetch.calls == 2


@both_hangs
@pytest.mark.parametrize(
    ("policy", "answer"), [("retry", "42"), (Recover(fallback=lambda *_: "spare"), "spare")]
)
def test_a_model_of_the_users_own_is_retried_or_replaced(watch, kind, policy, answer):
    watchdog = watch(budgets={"scripted": 0.3}, on_stall=policy)
    assert crew_of(watchdog, agent_of(scripted(kind()))).kickoff().raw == answer
    assert watchdog.opened[0].culprits[0].path == ["crew", "Clerk", "task 1", "scripted"]


@both_hangs
def test_of_parallel_tool_calls_only_the_stuck_one_is_retried(watch, kind):
    fetch, other = kind(), Flaky(0, "7")
    llm = asking_for(("other", {"key": "a"}), ("fetch", {"key": "b"}))
    agent = agent_of(llm, tools=[tool_of("fetch", fetch), tool_of("other", other)])
    assert crew_of(watch(budgets=FETCH, on_stall="retry"), agent).kickoff().raw == "7, 42"
    assert (fetch.calls, other.calls) == (2, 1)


def test_a_tool_is_not_retried_past_its_usage_limit(watch):
    fetch = Flaky()
    tools = [tool_of("fetch", fetch, max_usage_count=1)]
    agent = agent_of(asking_for(("fetch", {"key": "a"})), tools=tools)
    stall_of(crew_of(watch(budgets=FETCH, on_stall="retry"), agent).kickoff)
    assert fetch.calls == 1


@both_protocols
def test_an_async_tool_is_blamed_at_its_own_line_and_retried(watch, native):
    calls = []

    @tool
    async def fetch(key: str) -> str:
        """Fetch."""
        calls.append(key)
        if len(calls) == 1:
            await asyncio.Event().wait()  # async tool
        return "42"

    watchdog = watch(budgets=FETCH, on_stall="retry")
    agent = agent_of(asking_for(("fetch", {"key": "a"}), native=native), tools=[fetch])
    assert crew_of(watchdog, agent).kickoff().raw == "42"
    [culprit] = watchdog.opened[0].culprits
    assert culprit.blocked_on == "event"
    assert culprit.where.endswith(line_with("async tool", __file__))


def test_a_tool_class_that_overrides_run_is_one_step(watch):
    watchdog, hang = watch(budgets={"Stock Level": 0.3}, on_stall="retry"), Flaky()

    class Stock(BaseTool):
        name: str = "Stock Level"
        description: str = "Count."

        def run(self, **given):
            return super().run(**given) + "!"

        def _run(self, key: str) -> str:
            return hang()

    agent = agent_of(asking_for(("stock_level", {"key": "a"})), tools=[Stock()])
    assert crew_of(watchdog, agent).kickoff().raw == "42!"
    assert watchdog.opened[0].culprits[0].path == ["crew", "Clerk", "task 1", "Stock Level"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kickoff", ["kickoff", "akickoff"])
def test_a_silent_server_gets_the_request_once_more(watch, model, kickoff, stream):
    model.play(Silence(), Say("all good"))
    llm = LLM(model="openai/gpt-4o-mini", base_url=model.url, api_key="none", stream=stream)
    watchdog = watch(budgets={"gpt-4o-mini": 2}, on_stall="retry")
    assert KICKOFFS[kickoff](crew_of(watchdog, agent_of(llm))).raw == "all good"
    assert len(model.requests) == 2


@pytest.mark.parametrize("kickoff", ["kickoff", "kickoff_async", "akickoff", "stream"])
def test_a_silent_model_is_blamed_on_the_line_of_the_kickoff(watch, model, kickoff):
    model.play(Silence())
    llm = LLM(model="openai/gpt-4o-mini", base_url=model.url, api_key="none")
    crew = crew_of(watch(budgets={"gpt-4o-mini": 2}, on_stall="abort"), agent_of(llm))
    [culprit] = stall_of(KICKOFFS[kickoff], crew).culprits
    file, _, line = culprit.where.partition(":")
    assert file.endswith("crews.py")
    assert "kickoff" in linecache.getline(crews.__file__, int(line))


def test_the_demo_ends_in_a_stall_error(watch, model):
    model.play(Silence())
    watchdog = watch(budgets={"gpt-4o-mini": 2}, on_stall="abort")
    [culprit] = stall_of(silent_model, watchdog, model.url).culprits
    assert culprit.path == ["market-report", "Market Analyst", "assess", "gpt-4o-mini"]
    assert len(model.requests) == 1


@both_protocols
def test_a_delegates_tool_is_retried_under_the_manager(watch, native):
    watchdog, fetch = watch(budgets=FETCH, on_stall="retry"), Flaky()
    order = {"coworker": "Clerk", "task": "Fetch swordfish.", "context": "Now."}
    crew = Crew(
        agents=[clerk(fetch)],
        tasks=[Task(description="Report.", expected_output="A line")],
        process=Process.hierarchical,
        manager_llm=asking_for(("delegate_work_to_coworker", order), native=native),
        step_callback=StallwatchStepCallback(watchdog),
    )
    assert crew.kickoff().raw == "42"
    [incident] = watchdog.opened
    path = ["crew", "Crew Manager", "task 1", "Delegate work to coworker", "Clerk", "fetch"]
    assert incident.culprits[0].path == path
    assert "swordfish" not in incident.to_json()


@pytest.mark.parametrize("kickoff", ["kickoff", "akickoff"])
def test_a_stuck_guardrail_is_retried_without_the_agents_work(watch, kickoff):
    fetch, check = Flaky(0), Flaky()
    task = task_of(clerk(fetch), name="count", guardrail=lambda out: (bool(check()), out.raw))
    watchdog = watch(budgets={"count": 2}, on_stall="retry")
    assert KICKOFFS[kickoff](crew_of(watchdog, task)).raw == "42"
    assert (fetch.calls, check.calls) == (1, 2)
    assert watchdog.opened[0].culprits[0].path == ["crew", "Clerk", "count"]


def test_a_task_whose_callback_never_returns_gets_its_fallback(watch):
    task = task_of(agent_of(saying("draft")), name="count", callback=Flaky(hangs=9))
    policy = Recover(fallback=lambda incident, task: f"no {task.name}")
    watchdog = watch(budgets={"count": 2}, on_stall=policy)
    output = crew_of(watchdog, task, agent_of(saying("next"), "Next")).kickoff()
    assert [each.raw for each in output.tasks_output] == ["no count", "next"]
    assert task.output.raw == "no count"


def test_a_tasks_fallback_goes_through_its_conversion_and_callback(watch):
    class Count(BaseModel):
        pallets: int

    seen = []
    agent = agent_of(saying("draft"), step_callback=Flaky(hangs=9), tools=[tool_of("x", str)])
    task = task_of(agent, name="count", callback=seen.append)
    watchdog = watch(budgets={"count": 2}, on_stall=Recover(fallback=lambda *_: Count(pallets=0)))
    assert json.loads(crew_of(watchdog, task).kickoff().raw) == {"pallets": 0}
    assert seen == [task.output]


def test_an_abandoned_async_task_gives_the_crew_its_error(watch):
    stuck = task_of(agent_of(saying("a")), name="count", callback=Wedged(), async_execution=True)
    watchdog = watch(budgets={"count": 2}, on_stall="abort")
    crew = crew_of(watchdog, stuck, agent_of(saying("next"), "Next"))
    incident = stall_of(crew.kickoff)
    assert (incident.culprits[0].path[-1], incident.queue_depth) == ("count", 1)
    assert crew.kickoff().raw == "next"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_async_task_that_exits_its_thread_is_a_deadlock(watch):
    lost = task_of(clerk(sys.exit), name="count", async_execution=True)
    crew = crew_of(watch(on_stall="abort"), lost, agent_of(saying("next"), "Next"))
    incident = stall_of(crew.kickoff)
    assert incident.kind == "deadlock"
    assert "count, failed without a reply" in incident.culprits[0].detail


def test_async_tasks_are_counted_as_branches_and_tasks_in_a_row_are_not(watch):
    hangs = [Flaky(hangs=number % 2) for number in range(5)]
    tasks = [
        task_of(clerk(hang, role=f"Clerk {number}"), async_execution=True)
        for number, hang in enumerate(hangs)
    ]
    watchdog, last = watch(budgets={"fetch": 2}, on_stall="retry"), Flaky()
    crew = crew_of(watchdog, agent_of(saying("go"), "First"), *tasks, clerk(last, role="Last"))
    assert crew.kickoff().raw == "42"
    assert [hang.calls for hang in hangs] == [1, 2, 1, 2, 1]
    assert (watchdog.opened[0].branches, watchdog.opened[-1].branches) == (5, 1)


def test_a_crew_stuck_after_its_tasks_is_never_run_again(watch):
    fetch = Flaky(0)
    watchdog = watch(stall_after=2, on_stall="retry")
    crew = crew_of(watchdog, clerk(fetch), after_kickoff_callbacks=[Flaky()])
    assert stall_of(crew.kickoff).culprits[0].path == ["crew"]
    assert fetch.calls == 1


def test_an_abort_gets_through_max_execution_time(watch):
    fetch = Flaky()
    crew = crew_of(watch(budgets=FETCH, on_stall="abort"), clerk(fetch, max_execution_time=600))
    stall_of(crew.kickoff)
    assert fetch.calls == 1


@pytest.mark.parametrize("kickoff", ["kickoff", "akickoff"])
def test_cancel_stops_all_async_tasks_of_one_run_and_no_other(watch, kickoff, caplog):
    watchdog, hangs, release = watch(), [Flaky(), Wedged()], threading.Event()
    callback = StallwatchStepCallback(watchdog, run_id=lambda inputs: inputs["order"])
    tasks = [
        task_of(clerk(h, role=f"Clerk {n}"), async_execution=True) for n, h in enumerate(hangs)
    ]
    doomed = crew_of(None, *tasks, agent_of(saying("sum"), "Boss"), step_callback=callback)
    spared = crew_of(None, clerk(lambda _: str(release.wait())), step_callback=callback)

    def start(crew, order):
        started = getattr(crew, kickoff)({"order": order})
        return asyncio.run(started) if kickoff == "akickoff" else started

    with ThreadPoolExecutor() as pool:
        one, other = pool.submit(start, doomed, 1), pool.submit(start, spared, 2)
        assert all(hang.entered.wait(PATIENCE) for hang in hangs)
        assert watchdog.cancel("1")
        try:
            assert stall_of(one.result, PATIENCE).kind == "cancelled"
        finally:
            release.set()
        assert other.result(PATIENCE).raw == "True"
    assert start(doomed, 3).raw == "sum"
    gc.collect()
    assert "never retrieved" not in caplog.text


def test_cancel_ends_the_wait_for_max_rpm(watch):
    watchdog, fetch = watch(on_stall="abort"), Flaky(0)
    callback = StallwatchStepCallback(watchdog, run_id="r")
    crew = crew_of(None, clerk(fetch, max_rpm=1), step_callback=callback)

    def cancel():
        while not any(s.pauses for run in list(watchdog.engine.runs) for s in list(run.steps)):
            time.sleep(0.05)
        watchdog.cancel("r")

    threading.Thread(target=cancel, daemon=True).start()
    assert stall_of(crew.kickoff).kind == "cancelled"


@pytest.mark.parametrize("way", ["kickoff", "kickoff_async", "akickoff", "kickoff in a loop"])
def test_an_agents_own_kickoff_is_a_run(watch, way):
    watchdog = watch(budgets=FETCH, on_stall="abort")
    agent = clerk(Flaky(), step_callback=StallwatchStepCallback(watchdog))

    async def awaited():
        return await getattr(agent, way.split()[0])("Go.")

    def start():
        return agent.kickoff("Go.") if way == "kickoff" else asyncio.run(awaited())

    assert stall_of(start).culprits[0].path == ["Clerk", "fetch"]
    assert start().raw == "42"


@pytest.mark.filterwarnings("ignore:LiteAgent is deprecated")
def test_a_lite_agent_can_be_watched(watch):
    from crewai.lite_agent import LiteAgent

    agent = LiteAgent(role="Clerk", goal="Be done", backstory="Keen.", llm=scripted(Flaky(), False))
    watchdog = watch(budgets={"scripted": 0.3}, on_stall="retry")
    assert stallwatch_crewai.watch(agent, watchdog).kickoff("Go.").raw == "42"


def test_a_crew_inside_a_tool_is_part_of_the_run(watch):
    inner = crew_of(None, clerk(Flaky()), name="inner")
    outer = clerk(lambda _: inner.kickoff().raw, role="Boss", name="hire")
    crew = stallwatch_crewai.watch(crew_of(None, outer), watch(budgets=FETCH, on_stall="abort"))
    path = ["crew", "Boss", "task 1", "hire", "inner", "Clerk", "task 1", "fetch"]
    assert stall_of(crew.kickoff).culprits[0].path == path
    assert crew.kickoff().raw == "42"


def test_a_crew_inside_the_users_own_run_is_aborted_with_it(watch):
    watchdog, fetch = watch(budgets=FETCH, on_stall="abort"), Flaky()
    crew = crew_of(None, clerk(fetch))
    with pytest.raises(StallError) as raised, watchdog.run("job"):
        crew.kickoff()
    assert raised.value.incident.culprits[0].path[:2] == ["job", "crew"]
    assert fetch.calls == 1


@pytest.mark.parametrize("cache", [False, True])
@both_protocols
def test_two_tools_in_turn_are_a_livelock_and_are_stopped(watch, native, cache):
    watchdog = watch(on_stall="abort")
    llm = looping(watchdog, lambda got: [(("read", "seek")[len(got) % 2], {"key": "a"})], native)
    agent = agent_of(llm, tools=[tool_of(n, str, cache) for n in ("read", "seek")], max_iter=40)
    incident = stall_of(crew_of(watchdog, agent, cache=cache).kickoff)
    assert (incident.kind, sorted(incident.cycle)) == ("livelock", ["read", "seek"])


@both_protocols
def test_the_same_failing_call_is_a_livelock_though_crewai_ends_it_as_a_success(watch, native):
    def fail(key):
        raise ConnectionError("down")

    llm = scripted(lambda results: [("fetch", {"key": "a"})] if len(results) < 5 else "eh", native)
    watchdog, agent = watch(), agent_of(llm, tools=[tool_of("fetch", fail)], max_iter=5)
    assert crew_of(watchdog, agent).kickoff().raw == "eh"
    assert [(each.kind, each.cycle) for each in watchdog.opened] == [("livelock", ["fetch"])]


def test_a_loop_on_a_tool_that_the_model_made_up_does_not_name_it(watch):
    llm = scripted(lambda results: [("swordfish", {"key": "a"})] if len(results) < 5 else "eh")
    watchdog = watch()
    crew_of(watchdog, agent_of(llm, tools=[tool_of("fetch", str)], max_iter=5)).kickoff()
    [incident] = watchdog.opened
    assert incident.cycle == ["unknown tool"]
    assert "swordfish" not in incident.to_json()


def test_a_manager_that_delegates_the_same_work_again_and_again_is_a_livelock(watch):
    order = {"coworker": "Clerk", "task": "Fetch.", "context": "Now."}
    turns = ["delegate_work_to_coworker", "ask_question_to_coworker"]
    orders = [order, {"coworker": "Clerk", "question": "Sure?", "context": "Now."}]
    watchdog = watch(on_stall="abort")
    manager = looping(watchdog, lambda got: [(turns[len(got) % 2], orders[len(got) % 2])])
    crew = Crew(
        agents=[clerk(str)],
        tasks=[Task(description="Report.", expected_output="A line")],
        process=Process.hierarchical,
        manager_llm=manager,
        step_callback=StallwatchStepCallback(watchdog),
    )
    assert stall_of(crew.kickoff).kind == "livelock"


def test_a_stream_that_repeats_itself_is_a_livelock(watch, model):
    model.play(Say("and so it goes on and on, for ever. " * 400, gap=0.03))
    llm = LLM(model="openai/gpt-4o-mini", base_url=model.url, api_key="none", stream=True)
    assert stall_of(crew_of(watch(on_stall="abort"), agent_of(llm)).kickoff).kind == "livelock"
