"""Crews, their tasks and their agents, as steps."""

from __future__ import annotations

import inspect
import itertools
from asyncio import _get_running_loop, current_task
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai import Crew, TaskOutput
from crewai.events import AgentExecutionErrorEvent, crewai_event_bus
from crewai.lite_agent_output import LiteAgentOutput
from pydantic import BaseModel

from stallwatch import Run, Step
from stallwatch.adapter import current, guarded
from stallwatch_crewai.names import role_of, task_name
from stallwatch_crewai.private import event_scopes
from stallwatch_crewai.runs import is_wanted, kickoff_step, note_caller
from stallwatch_crewai.shells import Work, as_step, is_at_work, work_of

# On the thread of an async task, until its step opens: the future that the crew waits on.
_future: ContextVar[Future[Any] | None] = ContextVar("stallwatch_task_future", default=None)
# The step that has made a `for_each` kickoff, and a count of its crews.
_for_each: ContextVar[tuple[Step, Iterator[int]] | None] = ContextVar(
    "stallwatch_for_each", default=None
)


@contextmanager
def for_each(step: Step, *args: Any) -> Iterator[None]:
    """A list of inputs ends, however alike they are, so each crew's place makes it differ."""
    token = _for_each.set((step, itertools.count(1)))
    try:
        yield
    finally:
        _for_each.reset(token)


def crew_step(crew: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Step | None:
    """A streaming kickoff only makes the stream, whose thread or task then kicks off again."""
    if crew.stream:
        note_caller(crew)
        return None
    return replay_step(crew, None, inputs)


def replay_step(crew: Any, task_id: Any, inputs: Any = None) -> Step | None:
    step = kickoff_step(crew, crew.name or "crew", "crew", inputs)
    if step is not None and (each := _for_each.get()) and each[0] is step.parent:
        step.digest = next(each[1])
    if isinstance(step, Run):
        started = step.notes.started
        step.queue_depth = lambda: max(len(crew.tasks) - len(started), 0)
    return step


def _agent_step(agent: Any, name: str, kind: str, input: object) -> Step | None:
    step = kickoff_step(agent, name, kind, input)
    if step is not None:
        step.agent = role_of(agent)
    return step


def _text(value: Any) -> str:
    if isinstance(value, BaseModel):
        return str(getattr(value, "raw", None) or value.model_dump_json())
    return str(value)


def agent_step(agent: Any, messages: Any, *args: Any, **kwargs: Any) -> Step | None:
    """`Agent.kickoff` and its twins."""
    if is_at_work(agent) or not is_wanted(agent):
        return None
    step = _agent_step(agent, role_of(agent), "agent", messages)
    if step is not None:
        step.adopt = lambda value: (
            value
            if isinstance(value, LiteAgentOutput)
            else LiteAgentOutput(raw=_text(value), agent_role=agent.role)
        )
    return step


def wrap_agent_kickoff(original: Callable[..., Any]) -> Callable[..., Any]:
    def begin(*args: Any, **kwargs: Any) -> Step | None:
        """On an event loop it only returns the coroutine of `kickoff_async`."""
        return None if _get_running_loop() else agent_step(*args, **kwargs)

    return as_step(begin, original)


def _task_step(task: Any, agent: Any) -> Step | None:
    parent = current()
    if parent is None or (work := work_of(parent)) is None or not isinstance(work.owner, Crew):
        return _agent_step(agent, task_name(task, 0), "task", task)
    place = next((n for n, each in enumerate(work.owner.tasks, 1) if each is task), 0)
    step = Step(task_name(task, place), parent, "task", role_of(agent), task)
    step.digest = place  # a list of tasks ends, however alike they are
    work.started.add(place)
    if task.async_execution:
        step.batch = work.turn
        if _get_running_loop() and (runner := current_task()):
            # An aborted crew awaits only its first task, and asyncio would log each other's error.
            runner.add_done_callback(lambda _: step.run.order and _retrieve(runner))
    else:
        work.turn += 1
    return step


def _retrieve(runner: Any) -> object:
    return runner.cancelled() or runner.exception()


def wrap_task(original: Callable[..., Any]) -> Callable[..., Any]:
    """A task with its guardrails and callbacks."""

    def begin(task: Any, agent: Any, *args: Any, **kwargs: Any) -> Step | None:
        doer = agent or task.agent
        if doer is None or not is_wanted(doer):
            return None
        step = _task_step(task, doer)
        if step is None:
            return None
        step.notes = work = Work(doer, task)
        if (future := _future.get()) is not None:
            _future.set(None)
            step.run.futures[step] = future
            future.add_done_callback(lambda _: step.run.futures.pop(step, None))

        def adopt(value: Any) -> Any:
            if work.answer is None and not isinstance(value, TaskOutput):
                work.answer = -1, value if isinstance(value, BaseModel) else str(value)
                return original(task, agent, *args, **kwargs)
            # What was stuck came after the answer, so it can't be gone through again.
            task.output = _task_output(task, doer, value)
            return task.output

        step.adopt = adopt
        return step

    return as_step(begin, original)


def _task_output(task: Any, agent: Any, value: Any) -> TaskOutput:
    if isinstance(value, TaskOutput):
        return value
    return TaskOutput(
        name=task.name or task.description,
        description=task.description,
        expected_output=task.expected_output,
        agent=agent.role,
        raw=_text(value),
        pydantic=value if isinstance(value, BaseModel) else None,
    )


def wrap_task_thread(original: Callable[..., Any]) -> Callable[..., Any]:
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
            if step.order is None:
                _note_lost(step, future)
                raise
            future.set_exception(error)

    return run


def _note_lost(crew: Step, future: Future[Any]) -> None:
    """The task's thread has died, as by `sys.exit()`, and its crew will wait for it for ever."""
    run = crew.run
    for step, each in list(run.futures.items()):
        if each is future:
            del run.futures[step]
    run.idle[crew] = lambda: not future.done()
    run.look_by(run.clock())


def wrap_execute(original: Callable[..., Any]) -> Callable[..., Any]:
    """An agent at a task: a part of that task's step, or else a step itself, as in a delegation."""

    def begin(agent: Any, task: Any, *args: Any, **kwargs: Any) -> Step | None:
        if is_at_work(agent) or not is_wanted(agent):
            return None
        step = _agent_step(agent, role_of(agent), "agent", task)
        if step is not None:
            step.adopt = _text
        return step

    def execute(agent: Any, task: Any, *args: Any, **kwargs: Any) -> Any:
        with _answering(agent, task) as answer:
            if not answer:
                answer.append(original(agent, task, *args, **kwargs))
        return answer[0]

    async def aexecute(agent: Any, task: Any, *args: Any, **kwargs: Any) -> Any:
        with _answering(agent, task) as answer:
            if not answer:
                answer.append(await original(agent, task, *args, **kwargs))
        return answer[0]

    return as_step(begin, aexecute if inspect.iscoroutinefunction(original) else execute)


@contextmanager
def _answering(agent: Any, task: Any) -> Iterator[list[Any]]:
    """A task that is retried for its guardrail or callback keeps the answer that it had."""
    step = current()
    if step is None or (work := work_of(step)) is None or work.owner is not agent:
        yield []
        return
    earlier, work.answer = work.answer, None
    answer = [earlier[1]] if earlier and earlier[0] != step.attempts else []
    scopes = event_scopes().get()
    try:
        yield answer
    except BaseException:
        if step.order is not None and event_scopes().get() != scopes:
            _emit_stop(agent, task, scopes)
        raise
    work.answer = step.attempts, answer[0]
    if work.unanswered and work.task is not None:
        work.unanswered, step.retryable = False, True


def _emit_stop(agent: Any, task: Any, scopes: Any) -> None:
    """CrewAI tells its listeners nothing of an agent that was aborted."""
    with guarded("telling CrewAI's listeners"):
        event_scopes().set(event_scopes().get()[: len(scopes) + 1])
        event = AgentExecutionErrorEvent(agent=agent, task=task, error="stopped by stallwatch")
        crewai_event_bus.emit(agent, event)


wrap_agent = partial(as_step, agent_step)
