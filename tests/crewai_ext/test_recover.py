"""`on_stall="recover"`: nothing that might have had an effect is done twice."""

from contextlib import nullcontext

import pytest
from crewai import LLM, Crew, Process, Task
from crewai.flow import Flow, start
from crewai_ext.crews import (
    KICKOFFS,
    Flaky,
    Scripted,
    Wedged,
    agent_of,
    asking_for,
    clerk,
    crew_of,
    has,
    needs,
    saying,
    scripted,
    task_of,
    tool_of,
)

import stallwatch_crewai
from stallwatch import StallError
from support.model_server import Call

both_protocols = pytest.mark.parametrize("native", [True, False], ids=["native", "react"])
both_hangs = pytest.mark.parametrize("kind", [Flaky, Wedged])


@pytest.fixture
def watchdog(watch):
    return watch(stall_after=1, on_stall="recover")


def is_note(text):
    return "[stallwatch] This call did not answer" in text


@both_hangs
@both_protocols
def test_the_model_is_told_of_a_hung_tool_which_is_not_run_again(watchdog, native, kind):
    fetch = kind()
    assert is_note(crew_of(watchdog, clerk(fetch, native)).kickoff().raw)
    assert fetch.calls == 1
    assert watchdog.wait_for("resolved").all_clear


@pytest.mark.parametrize("kickoff", ["akickoff", "stream"])
def test_other_kickoffs_go_on_too(watchdog, kickoff):
    assert is_note(KICKOFFS[kickoff](crew_of(watchdog, clerk(Flaky()))).raw)


@both_hangs
def test_the_other_calls_of_a_reply_keep_their_results(watchdog, kind):
    other = Flaky(0, "7")
    llm = asking_for(("other", {"key": "a"}), ("fetch", {"key": "b"}))
    agent = agent_of(llm, tools=[tool_of("fetch", kind()), tool_of("other", other)])
    answer = crew_of(watchdog, agent).kickoff().raw
    assert answer.startswith("7, ")
    assert is_note(answer)
    assert other.calls == 1


@needs("tools.tool_failure")
def test_a_note_is_not_cached_as_the_tools_result(watchdog):
    llm = scripted(lambda got: [("fetch", {"key": "a"})] if len(got) < 2 else got[-1])
    agent = agent_of(llm, tools=[tool_of("fetch", Flaky(), cached=True)])
    assert crew_of(watchdog, agent, cache=True).kickoff().raw == "42"


@both_protocols
def test_a_note_is_never_the_crews_answer(watchdog, native):
    llm = scripted(lambda got: "no luck" if got else [("fetch", {"key": "a"})], native)
    agent = agent_of(llm, tools=[tool_of("fetch", Flaky(), result_as_answer=True)])
    with nullcontext() if has("tools.tool_failure") else pytest.raises(StallError):
        assert crew_of(watchdog, agent).kickoff().raw == "no luck"


def test_a_tool_that_no_model_asked_for_aborts_the_run(watchdog):
    fetch = tool_of("fetch", Flaky())
    task = task_of(agent_of(saying("draft")), guardrail=lambda out: (True, fetch.run(key="a")))
    with pytest.raises(StallError):
        crew_of(watchdog, task).kickoff()


@pytest.mark.parametrize("hangs", [1, 9])
def test_a_model_call_is_made_once_more_and_the_tool_before_it_is_not(watchdog, hangs):
    pay, answer = Flaky(0), Flaky(hangs, "paid")
    llm = scripted(lambda got: answer() if got else [("pay", {"key": "a"})])
    crew = crew_of(watchdog, agent_of(llm, tools=[tool_of("pay", pay)]))
    if hangs == 1:
        assert crew.kickoff().raw == "paid"
    else:
        with pytest.raises(StallError):
            crew.kickoff()
    assert (pay.calls, answer.calls) == (1, 2)


def test_a_manager_is_told_of_a_delegate_whose_model_stays_silent(watchdog):
    order = {"coworker": "Clerk", "task": "Fetch.", "context": "Now."}
    crew = Crew(
        agents=[agent_of(scripted(think := Flaky(9)))],
        tasks=[Task(description="Report.", expected_output="A line")],
        process=Process.hierarchical,
        manager_llm=asking_for(("delegate_work_to_coworker", order)),
    )
    assert is_note(stallwatch_crewai.watch(crew, watchdog).kickoff().raw)
    assert think.calls == 2


def test_a_flows_method_aborts_the_run_whose_incident_has_the_flows_id(watchdog):
    fetch = Flaky(2)

    class Order(Flow):
        @start()
        def ship(self):
            return fetch()

    flow = stallwatch_crewai.watch(Order(), watchdog)
    for inputs, wanted in [(None, flow.flow_id), ({"id": "order-7"}, "order-7")]:
        with pytest.raises(StallError) as raised:
            flow.kickoff(inputs)
        assert raised.value.incident.ids == {"flow_id": wanted}
    assert fetch.calls == 2


@both_protocols
def test_a_note_ends_a_loop_and_stays_out_of_the_agents_history(watch, native):
    class Listening(Scripted):
        def call(self, messages, *args, **kwargs):
            if "[stallwatch]" in messages[-1]["content"]:
                return "Final Answer: none"
            return super().call(messages, *args, **kwargs)

    def script(results):
        return [(("read", "seek")[len(results) % 2], {"key": "a"})]

    llm = Listening(model="scripted", script=script, native=native)
    agent = agent_of(llm, tools=[tool_of("read", str), tool_of("seek", str)])
    watchdog = watch(on_stall="recover")
    assert crew_of(watchdog, agent).kickoff().raw.endswith("none")
    assert "[stallwatch]" not in str(agent.agent_executor.messages)
    assert [each.kind for each in watchdog.opened] == ["livelock"]


def test_the_usage_that_a_provider_reports_counts_towards_a_cap(watch, model):
    model.script = lambda request: Call("page", key=str(len(model.requests)))  # 2 tokens each
    llm = LLM(model="openai/gpt-4o-mini", base_url=model.url, api_key="none")
    watchdog = watch(caps={"tokens": 7}, on_stall="recover")
    with pytest.raises(StallError) as raised:
        crew_of(watchdog, agent_of(llm, tools=[tool_of("page", str)], max_iter=500)).kickoff()
    assert raised.value.incident.kind == "runaway"
    assert len(model.requests) >= 4
