"""Small real crews on an in-process model."""

import asyncio
import importlib.util
import json
import threading
import uuid
from typing import Any

import pytest
from crewai import Agent, BaseLLM, Crew, Task
from crewai.tools import tool

from stallwatch_crewai import StallwatchStepCallback


def has(module):
    """Whether this release of CrewAI has a module that the first of the range lacks."""
    return importlib.util.find_spec(f"crewai.{module}") is not None


def needs(module):
    return pytest.mark.skipif(not has(module), reason=f"this CrewAI has no {module}")


class Scripted(BaseLLM):
    """`script(results)` gets the tools' results so far, and returns text or (tool, arguments)s."""

    script: Any = None
    native: bool = True

    def supports_function_calling(self):
        return self.native

    def call(self, messages, tools=None, *args, **kwargs):
        messages = [] if isinstance(messages, str) else messages
        if self.native:
            results = [m["content"] for m in messages if m["role"] == "tool"]
        else:
            said = [m["content"] for m in messages if m["role"] == "assistant"]
            results = [text.rpartition("Observation:")[2].strip() for text in said]
        reply = self.script(results)
        if isinstance(reply, str):
            return reply if self.native else f"Thought: I know.\nFinal Answer: {reply}"
        if not self.native:
            [(name, arguments)] = reply
            return f"Thought: go on.\nAction: {name}\nAction Input: {json.dumps(arguments)}"
        return [
            {"id": uuid.uuid4().hex, "function": {"name": name, "arguments": json.dumps(given)}}
            for name, given in reply
        ]


def scripted(script, native=True):
    return Scripted(model="scripted", script=script, native=native)


def looping(watchdog, script, native=True):
    """`scripted`, with a look in each lap, or CrewAI's own limit might end the loop first."""
    return scripted(lambda results: watchdog.look() or script(results), native)


def saying(text):
    return scripted(lambda results: text)


def asking_for(*calls, native=True):
    """A model that asks for these calls at once, and then answers with their results."""
    return scripted(lambda results: ", ".join(results) if results else list(calls), native)


def tool_of(name, fn, cached=False, **options):
    def run(key: str) -> str:
        """Do the work."""
        return fn(key)

    made = tool(name, **options)(run)
    made.cache_function = lambda *_: cached  # the first releases cache by default
    return made


def agent_of(llm, role="Clerk", **options):
    return Agent(role=role, goal="Be done", backstory="Keen.", llm=llm, **options)


def clerk(fn, native=True, role="Clerk", name="fetch", **options):
    """An agent that calls `fn` once, as its tool, and answers with the result."""
    llm = asking_for((name, {"key": "a"}), native=native)
    return agent_of(llm, role, tools=[tool_of(name, fn)], **options)


def task_of(agent, description="Do it.", **options):
    return Task(description=description, expected_output="A line", agent=agent, **options)


def crew_of(watchdog, *work, **options):
    """A crew of these tasks, or of a task for each of these agents."""
    tasks = [each if isinstance(each, Task) else task_of(each) for each in work]
    if watchdog is not None:
        options["step_callback"] = StallwatchStepCallback(watchdog)
    agents = list({id(task.agent): task.agent for task in tasks}.values())
    return Crew(agents=agents, tasks=tasks, **options)


class Flaky:
    """Hangs in its first `hangs` calls, and works from then on."""

    def __init__(self, hangs=1, result="42"):
        self.hangs, self.result, self.calls = hangs, result, 0
        self.entered = threading.Event()

    def __call__(self, *args):
        self.calls += 1
        if self.calls <= self.hangs:
            self.entered.set()
            self.hang()
        return self.result

    def hang(self):
        threading.Event().wait()  # flaky


class Wedged(Flaky):
    """Hangs where no interrupt can reach it."""

    def hang(self):
        self.lock = threading.Lock()
        self.lock.acquire()
        self.lock.acquire()


def _streamed(crew):
    crew.stream = True
    stream = crew.kickoff()
    list(stream)
    return stream.result


async def _astreamed(crew):
    crew.stream = True
    stream = await crew.akickoff()
    async for _ in stream:
        pass
    return stream.result


KICKOFFS = {
    "kickoff": lambda crew: crew.kickoff(),
    "kickoff_async": lambda crew: asyncio.run(crew.kickoff_async()),
    "akickoff": lambda crew: asyncio.run(crew.akickoff()),
    "kickoff_for_each": lambda crew: crew.kickoff_for_each([{}])[0],
    "kickoff_for_each_async": lambda crew: asyncio.run(crew.kickoff_for_each_async([{}]))[0],
    "akickoff_for_each": lambda crew: asyncio.run(crew.akickoff_for_each([{}]))[0],
    "stream": _streamed,
    "async stream": lambda crew: asyncio.run(_astreamed(crew)),
}
