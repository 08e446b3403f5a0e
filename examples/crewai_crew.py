"""A crew whose tool hangs once. stallwatch says where, retries that one call, and the crew ends.

Needs no key and no network: the model is a script.
"""

import os
import queue

os.environ.setdefault("CREWAI_DISABLE_TELEMETRY", "true")
os.environ.setdefault("CREWAI_DISABLE_VERSION_CHECK", "true")
os.environ.setdefault("CREWAI_TRACING_ENABLED", "false")

from crewai import Agent, BaseLLM, Crew, Task
from crewai.tools import tool

from stallwatch import Watchdog
from stallwatch_crewai import StallwatchStepCallback

requests = []


@tool
def count_stock(depot: str) -> str:
    """Ask a depot how many pallets it holds."""
    requests.append(depot)
    replies = queue.Queue()
    if len(requests) > 1:  # the first request gets lost
        replies.put(f"{depot} holds 40 pallets.")
    return replies.get()


class ScriptedModel(BaseLLM):
    def call(self, messages, *args, **kwargs):
        said = [message["content"] for message in messages if message["role"] == "assistant"]
        if not said:
            return 'Thought: I will ask.\nAction: count_stock\nAction Input: {"depot": "Lyon"}'
        return "Final Answer: " + said[-1].rpartition("Observation:")[2]


clerk = Agent(
    role="Stock Clerk",
    goal="Know what is on the shelves",
    backstory="Exact.",
    llm=ScriptedModel(model="scripted"),
    respect_context_window=False,
    tools=[count_stock],
)
task = Task(name="count", description="Count Lyon.", expected_output="One line", agent=clerk)

watchdog = Watchdog(budgets={"count_stock": "2s"}, on_stall="retry")
crew = Crew(
    name="stocktake", agents=[clerk], tasks=[task], step_callback=StallwatchStepCallback(watchdog)
)
print(crew.kickoff().raw)
