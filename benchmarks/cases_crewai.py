"""A 20-step crew on an instant model: 5 tasks, each of 4 model calls, 3 of which ask for a tool."""

import json

from crewai import Agent, BaseLLM, Crew, Task
from crewai.events import ToolUsageFinishedEvent, ToolUsageStartedEvent, crewai_event_bus
from crewai.flow import Flow, router, start
from crewai.tools import tool
from harness import compared

TASKS, PAGES = 5, 3


@tool
def read_page(number: int) -> str:
    """Read one page."""
    return f"page {number}"


class Instant(BaseLLM):
    def supports_function_calling(self):
        return True

    def get_input_tokens_count(self, messages, *args, **kwargs):
        return len(messages)  # CrewAI's own estimate logs a warning at each call

    def call(self, messages, *args, **kwargs):
        read = sum(message["role"] == "tool" for message in messages)
        if read == PAGES:
            return "done"
        function = {"name": "read_page", "arguments": json.dumps({"number": read})}
        return [{"id": f"call_{read}", "function": function}]


def kickoff(callback):
    """A new crew each time, so that no round inherits anything from the one before."""
    agent = Agent(
        role="Reader",
        goal="Read",
        backstory="Quick.",
        llm=Instant(model="instant"),
        tools=[read_page],
    )
    tasks = [
        Task(description=f"Read part {number}.", expected_output="A word", agent=agent)
        for number in range(TASKS)
    ]
    output = Crew(agents=[agent], tasks=tasks, step_callback=callback).kickoff()
    assert [each.raw for each in output.tasks_output] == ["done"] * TASKS


@compared("bare", "stallwatch", "not watched, beside a watchdog")
def crew(variant):
    if variant != "bare":
        from stallwatch import Watchdog
        from stallwatch_crewai import StallwatchStepCallback

        callback = StallwatchStepCallback(Watchdog())
    return lambda: kickoff(callback if variant == "stallwatch" else None)


@compared("bare", "stallwatch")
def listeners(variant):
    """The same crew, with a listener to the start and the end of each tool call."""
    for kind in (ToolUsageStartedEvent, ToolUsageFinishedEvent):
        crewai_event_bus.on(kind)(lambda source, event: None)
    return crew(variant)


@compared("bare", "stallwatch")
def flow(variant):
    """A flow that goes round 50 times, through two trivial methods."""

    class Count(Flow):
        @start("again")
        def add(self):
            self.state["laps"] = self.state.get("laps", 0) + 1

        @router(add)
        def judge(self):
            return "again" if self.state["laps"] < 50 else "done"

    if variant == "bare":
        return lambda: Count().kickoff()
    from stallwatch import Watchdog
    from stallwatch_crewai import watch

    watchdog = Watchdog()
    return lambda: watch(Count(), watchdog).kickoff()
