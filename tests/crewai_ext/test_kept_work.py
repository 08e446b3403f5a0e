"""What must not be repeated, lost or shown."""

import threading
from collections import deque

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.flow.flow import Flow, listen, or_, router, start
from crewai.lite_agent_output import LiteAgentOutput
from crewai.tools import tool

from stallwatch import Recover, StallError
from stallwatch_crewai import StallwatchStepCallback
from stallwatch_crewai import watch as watched
from support import run_program
from support.model_server import Call, Say, Silence


def crew_on(server, callback, tools=()):
    llm = LLM(model="openai/gpt-4o-mini", base_url=server.url, api_key="none")
    agent = Agent(role="Clerk", goal="g", backstory="b", llm=llm, tools=list(tools))
    task = Task(description="d", expected_output="e", agent=agent)
    return Crew(agents=[agent], tasks=[task], step_callback=callback)


def test_a_task_whose_step_callback_hangs_does_not_run_its_tools_again(watch, model):
    paid = []

    @tool
    def pay() -> str:
        """Pays."""
        paid.append(1)
        return "paid"

    model.script = lambda asked: Say("done") if paid else Call("pay")
    watchdog = watch(stall_after=3, on_stall="retry")
    callback = StallwatchStepCallback(watchdog, then=lambda _: threading.Event().wait())
    with pytest.raises(StallError):
        crew_on(model, callback, [pay]).kickoff()
    assert paid == [1]


def test_a_retried_flow_method_gets_the_result_of_its_finished_tool(watch):
    paid, results = [], []

    @tool
    def pay(amount: int) -> dict:
        """Pays."""
        paid.append(amount)
        return {"paid": amount}

    class Payment(Flow):
        @start()
        def settle(self):
            results.append(pay.run(amount=30))
            return threading.Event().wait() if len(results) == 1 else results

    watched(flow := Payment(), watch(stall_after=3, on_stall="retry"))
    assert (flow.kickoff(), paid) == ([{"paid": 30}] * 2, [30])


def test_another_agents_output_stands_in_for_a_model_call_as_its_text(watch, model):
    model.play(Silence())
    policy = Recover(fallback=lambda *_: LiteAgentOutput(raw="backup", agent_role="Spare"))
    watchdog = watch(budgets={"gpt-4o-mini": 1}, on_stall=policy)
    assert crew_on(model, StallwatchStepCallback(watchdog)).kickoff().raw == "backup"


def test_a_flow_that_drains_a_deque_of_its_own_is_no_livelock(watch):
    class Drain(Flow):
        @start()
        def fill(self):
            self._todo = deque(range(12))

        @listen(or_(fill, "more"))
        def take(self):
            self._todo.popleft()

        @router(take)
        def check(self):
            return "more" if self._todo else "drained"

    watchdog = watch(on_stall="abort")
    assert watched(Drain(), watchdog).kickoff() == "drained"
    assert not watchdog.opened


def test_a_copy_made_before_any_mark_keeps_inputs_out_of_its_role(tmp_path):
    source = """
        from crewai import Agent
        from stallwatch_crewai.names import role_of
        agent = Agent(role="{topic} expert", goal="g", backstory="b")
        agent.interpolate_inputs({"topic": "secret"})
        print(role_of(agent.copy()))
    """
    done = run_program(tmp_path, source, env={"OPENAI_API_KEY": "none"})
    assert done.stdout == "{topic} expert\n", done.stderr
