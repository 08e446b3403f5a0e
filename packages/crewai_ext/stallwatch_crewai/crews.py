"""Crews, their tasks and their agents, as steps."""

import inspect
from asyncio import _get_running_loop, current_task
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from crewai import TaskOutput
from crewai.events import AgentExecutionErrorEvent, crewai_event_bus
from crewai.lite_agent_output import LiteAgentOutput
from pydantic import BaseModel

from stallwatch.adapter import (
    Entry,
    Run,
    Step,
    blocked_in,
    call_of,
    current,
    distinct,
    guarded,
    is_stopped,
    keep_results,
)
from stallwatch_crewai.base import open_events
from stallwatch_crewai.marks import HandOver, Markable
from stallwatch_crewai.names import role_of, task_name
from stallwatch_crewai.values import as_text

# On the thread of an async task, until its step opens: the future that the crew waits on.
_future: ContextVar[Future[Any] | None] = ContextVar("stallwatch_task_future", default=None)


class Kickoff(HandOver, Entry):
    kind = "crew"
    lost_a_task = False  # its thread has died, as by `sys.exit()`, so the crew waits for ever

    def begin(self, crew: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Step | None:
        """A streaming kickoff only makes the stream, whose thread or task then kicks off again."""
        return super().begin() if crew.stream else self.crew_step(crew, inputs)

    def crew_step(self, crew: Any, inputs: Any) -> Step:
        step = self.new_step(crew.name or "crew", inputs)
        self.started: set[int] = set()
        if isinstance(step, Run):
            step.queue_depth = lambda: max(len(crew.tasks) - len(self.started), 0)
        return step

    @contextmanager
    def around(self, step: Step) -> Iterator[None]:
        with super().around(step), blocked_in(step, self):
            yield

    def is_idle(self) -> bool | None:
        return self.lost_a_task or None


class Replay(Kickoff):
    def begin(self, crew: Any, task_id: Any = None, inputs: Any = None, **kwargs: Any) -> Step:  # type: ignore[override]
        return self.crew_step(crew, inputs)


class TaskRun(Markable):
    """A task with its guardrails and callbacks. Its agent is the owner."""

    kind = "task"
    answer: Any = None  # the agent's latest
    kept: Any = None  # an answer for the next attempt to use in place of the agent's work

    def find_mark(self, task: Any, agent: Any, *args: Any, **kwargs: Any) -> Any:
        self.owner = agent or task.agent
        return super().find_mark()

    def begin(self, task: Any, *args: Any, **kwargs: Any) -> Step | None:
        if self.owner is None:
            return None
        self.future = _future.get()
        _future.set(None)
        if (crew := call_of(self.parent, Kickoff)) is None:
            return self.new_step(task_name(task, 0), task, agent=role_of(self.owner))
        self.mark, tasks = None, crew.owner.tasks  # whatever its agent's mark, it is of this run
        place = next((n for n, each in enumerate(tasks, 1) if each is task), 0)
        step = self.new_step(task_name(task, place), task, agent=role_of(self.owner))
        distinct(step, place)  # a list of tasks ends, however alike they are
        crew.started.add(place)
        if task.async_execution:  # it runs beside the others that follow the same sync task
            step.batch = sum(not each.async_execution for each in tasks[:place])
            if _get_running_loop() and (runner := current_task()):
                # An aborted crew awaits only its first task, and asyncio would log the others.
                run = step.run
                runner.add_done_callback(
                    lambda t: is_stopped(run) and (t.cancelled() or t.exception())
                )
        return step

    def attempt(self, step: Step) -> Any:
        self.kept = self.answer
        return self.proceed()

    def from_fallback(self, value: Any) -> Any:
        if self.answer is None and not isinstance(value, TaskOutput):
            self.kept = value if isinstance(value, BaseModel) else str(value)
            return self.proceed()
        task = self.args[0]  # what was stuck came after the answer, and isn't gone through again
        task.output = value if isinstance(value, TaskOutput) else self.output_of(task, value)
        return task.output

    def output_of(self, task: Any, value: Any) -> TaskOutput:
        return TaskOutput(
            name=task.name or task.description,
            description=task.description,
            expected_output=task.expected_output,
            agent=self.owner.role,
            raw=as_text(value),
            pydantic=value if isinstance(value, BaseModel) else None,
        )


def task_thread(original: Callable[..., Any]) -> Callable[..., Any]:
    """The thread of an async task."""

    def run(*args: Any, **kwargs: Any) -> Any:
        future = next((a for a in (*args, *kwargs.values()) if isinstance(a, Future)), None)
        if (step := current()) is None or future is None:
            return original(*args, **kwargs)
        _future.set(future)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            # CrewAI passes on only an `Exception`, and the future of an abandoned task is done.
            if future.done():
                return None
            if not is_stopped(step):
                if crew := call_of(step, Kickoff):
                    crew.lost_a_task = True
                raise
            future.set_exception(error)

    return run


class AgentWork(Markable):
    kind = "agent"

    def begin(self, agent: Any, /, *args: Any, **kwargs: Any) -> Step | None:
        input = args[0] if args else kwargs.get("messages", kwargs.get("task"))
        return self.new_step(role := role_of(agent), input, agent=role)


class AgentKickoff(AgentWork):
    def from_fallback(self, value: Any) -> Any:
        if isinstance(value, LiteAgentOutput):
            return value
        return LiteAgentOutput(raw=as_text(value), agent_role=self.owner.role)


class SyncAgentKickoff(AgentKickoff):
    def begin(self, *args: Any, **kwargs: Any) -> Step | None:
        """On an event loop it only returns the coroutine of `kickoff_async`."""
        return None if _get_running_loop() else super().begin(*args, **kwargs)


class AgentAtTask(AgentWork):
    """A part of the task's step, or else a step itself, as in a delegation.

    A task that is retried for its guardrail or callback keeps the answer that it had.
    """

    def from_fallback(self, value: Any) -> Any:
        return as_text(value)

    def attempt(self, step: Step) -> Any:
        if (task := call_of(step, TaskRun)) is not None:
            task.answer, task.kept = task.kept, None
            if task.answer is not None:
                return task.answer
        if inspect.iscoroutinefunction(self.original):
            return self.aattempt(step)
        with self.telling_listeners(step):
            return self.keep(step, self.proceed())

    merged = attempt

    async def aattempt(self, step: Step) -> Any:
        with self.telling_listeners(step):
            return self.keep(step, await self.proceed())

    def keep(self, step: Step, answer: Any) -> Any:
        if (task := call_of(step, TaskRun)) is not None:
            task.answer = answer
            keep_results(step)
        return answer

    @contextmanager
    def telling_listeners(self, step: Step) -> Iterator[None]:
        """CrewAI tells them nothing of an agent that was stopped."""
        events = open_events()
        before = events and events.get()
        try:
            yield
        except BaseException:
            if events and is_stopped(step) and events.get() != before:
                with guarded("telling CrewAI's listeners"):
                    events.set(events.get()[: len(before) + 1])
                    agent, task = self.owner, self.kwargs.get("task") or self.args[1]
                    error = "stopped by stallwatch"
                    event = AgentExecutionErrorEvent(agent=agent, task=task, error=error)
                    crewai_event_bus.emit(agent, event)
            raise
