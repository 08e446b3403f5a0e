"""Crews that only look stuck, and all that watching must leave as it is."""

import asyncio
import contextvars
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from crewai import LLM
from crewai.core.providers import human_input
from crewai.events import LLMStreamChunkEvent, crewai_event_bus
from crewai.hooks import register_before_tool_call_hook, unregister_before_tool_call_hook
from crewai.utilities.converter import Converter
from crewai.utilities.rpm_controller import RPMController
from crewai_ext.crews import (
    KICKOFFS,
    agent_of,
    asking_for,
    clerk,
    crew_of,
    needs,
    saying,
    scripted,
    task_of,
    tool_of,
)
from pydantic import BaseModel

from stallwatch_crewai import StallwatchStepCallback, attach
from support.model_server import Say

both_protocols = pytest.mark.parametrize("native", [True, False], ids=["native", "react"])


@pytest.fixture
def watchdog(simulate):
    attach()
    watchdog = simulate(stall_after=5, on_stall="abort")
    yield watchdog
    assert watchdog.opened == []
    assert not watchdog.engine.runs


@pytest.mark.parametrize("kickoff", KICKOFFS.values(), ids=KICKOFFS)
def test_a_crew_gives_the_same_result_and_keeps_its_context(watchdog, kickoff):
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")
    runs = []

    def fetch(key):
        runs.append(len(watchdog.engine.runs))
        return tenant.get()

    results = [kickoff(crew_of(each, clerk(fetch))).raw for each in (None, watchdog)]
    assert (results, runs) == (["acme", "acme"], [0, 1])


@both_protocols
def test_one_tool_on_new_data_each_time(watchdog, native):
    def page(key):
        watchdog.advance(3)
        return "ok"

    llm = scripted(
        lambda got: [("page", {"key": str(len(got))})] if len(got) < 9 else "end", native
    )
    assert crew_of(watchdog, agent_of(llm, tools=[tool_of("page", page)])).kickoff().raw == "end"


def test_the_same_call_with_a_new_result_each_time(watchdog):
    items = itertools.count()
    llm = scripted(lambda got: [("pop", {"key": "a"})] if len(got) < 9 else got[-1])
    agent = agent_of(llm, tools=[tool_of("pop", lambda key: str(next(items)))])
    assert crew_of(watchdog, agent).kickoff().raw == "8"


def test_like_calls_in_one_reply(watchdog):
    agent = agent_of(asking_for(*[("roll", {"key": "a"})] * 4), tools=[tool_of("roll", str)])
    assert crew_of(watchdog, agent).kickoff().raw.startswith("a, a, a, a")


def test_like_tasks_in_a_row(watchdog):
    agent = clerk(str)
    tasks = [task_of(agent, name="sample", context=[]) for _ in range(7)]
    assert len(crew_of(watchdog, *tasks).kickoff().tasks_output) == 7


def test_like_inputs_of_a_for_each_inside_a_run(watchdog):
    with watchdog.run("job"):
        outputs = crew_of(None, clerk(str)).kickoff_for_each([{"topic": "same"}] * 7)
    assert [output.raw for output in outputs] == ["a"] * 7


def test_reacts_own_retries_of_a_tool_that_raises(watchdog):
    calls = []

    def fetch(key):
        calls.append(key)
        if len(calls) < 6:
            raise ConnectionError("down")
        return "42"

    assert crew_of(watchdog, clerk(fetch, native=False)).kickoff().raw == "42"


def test_an_agents_own_retries_after_a_failing_model(watchdog):
    failures = itertools.count()

    def script(results):
        if results and next(failures) < 7:
            raise ConnectionError("down")
        return results[0] if results else [("fetch", {"key": "a"})]

    agent = agent_of(scripted(script), tools=[tool_of("fetch", str)], max_retry_limit=8)
    assert crew_of(watchdog, agent).kickoff().raw == "a"


def test_a_converters_own_retries(watchdog):
    class Count(BaseModel):
        pallets: int

    replies = ["many"] * 7 + ['{"pallets": 4}']
    llm = scripted(lambda results: replies.pop(0))
    converter = Converter(llm=llm, text="four", model=Count, instructions="JSON.", max_attempts=8)
    with watchdog.run("job"):
        assert converter.to_pydantic() == Count(pallets=4)


def test_a_guardrails_own_retries(watchdog):
    tries, fetched = itertools.count(), []
    task = task_of(
        clerk(lambda key: fetched.append(key) or key),
        guardrail=lambda output: (next(tries) == 7, output.raw),
        guardrail_max_retries=8,
    )
    assert crew_of(watchdog, task).kickoff().raw == "a"
    assert len(fetched) == 8


@needs("hooks.dispatch")  # in the first releases, any feedback raises an AttributeError
@pytest.mark.parametrize("kickoff", ["kickoff", "akickoff"])
def test_a_slow_person_who_keeps_giving_the_same_feedback(watchdog, monkeypatch, kickoff):
    answers = ["shorter"] * 7 + [""]

    def person():
        watchdog.advance(60, tick=5)
        return answers.pop(0)

    monkeypatch.setattr("builtins.input", person)
    monkeypatch.setattr(human_input, "_async_readline", lambda: asyncio.to_thread(person))
    crew = crew_of(watchdog, task_of(agent_of(saying("text")), human_input=True))
    assert (KICKOFFS[kickoff](crew).raw, answers) == ("text", [])


def test_a_person_who_approves_a_tool_call(watchdog, monkeypatch):
    answers = []

    def approve(context):
        answers.append(context.request_human_input("Go on?"))

    monkeypatch.setattr("builtins.input", lambda: watchdog.advance(60, tick=5) or "yes")
    register_before_tool_call_hook(approve)
    try:
        assert crew_of(watchdog, clerk(str)).kickoff().raw == "a"
    finally:
        unregister_before_tool_call_hook(approve)
    assert answers == ["yes"]


def test_the_wait_for_max_rpm(watchdog, monkeypatch):
    monkeypatch.setattr(RPMController, "_wait_for_next_minute", lambda _: watchdog.advance(60, 5))
    before = watchdog.clock()
    assert crew_of(watchdog, clerk(str), max_rpm=1).kickoff().raw == "a"
    assert watchdog.clock() == before + 60


@needs("llms.retry")
def test_the_pause_that_a_throttled_model_asks_for(watchdog, monkeypatch):
    from crewai.llms.retry import run_with_rate_limit_retry

    class Throttled(Exception):
        status_code, headers = 429, {"retry-after": "40"}

    def script(results):
        if watchdog.clock() == before:
            raise Throttled
        return "42"

    before = watchdog.clock()
    monkeypatch.setitem(run_with_rate_limit_retry.__kwdefaults__, "sleep", watchdog.advance)
    assert crew_of(watchdog, agent_of(scripted(script))).kickoff().raw == "42"
    assert watchdog.clock() == before + 40


def test_a_long_answer_that_arrives_token_by_token(watchdog):
    def script(results):
        for number in range(10):
            watchdog.advance(3)
            crewai_event_bus.emit(None, LLMStreamChunkEvent(chunk=f"word{number} ", call_id="1"))
        return "end"

    assert crew_of(watchdog, agent_of(scripted(script))).kickoff().raw == "end"


def test_a_slow_reader_of_a_stream(watchdog, model):
    model.play(Say("one two three"))
    llm = LLM(model="openai/gpt-4o-mini", base_url=model.url, api_key="none")
    stream = crew_of(watchdog, agent_of(llm), stream=True).kickoff()
    text = ""
    for chunk in stream:
        while watchdog.engine.runs:
            time.sleep(0.01)
        watchdog.advance(60, tick=5)
        text += chunk.content
    assert text == stream.result.raw == "one two three"


def test_like_runs_at_once_on_one_callback_are_kept_apart(watchdog):
    callback, ids = StallwatchStepCallback(watchdog), set()

    def fetch(key):
        ids.update(run.id for run in list(watchdog.engine.runs))
        return key

    crews = [crew_of(None, clerk(fetch), step_callback=callback) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert [output.raw for output in pool.map(lambda c: c.kickoff(), crews)] == ["a"] * 6
    assert len(ids) == 6


def test_an_error_of_the_crews_own_reaches_the_caller(watchdog):
    def script(results):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        crew_of(watchdog, agent_of(scripted(script))).kickoff()
