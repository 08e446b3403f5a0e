"""A team's run, as a step. Its turns are steps too, but the messages between them are not."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from autogen_core import SingleThreadedAgentRuntime

from stallwatch import Step
from stallwatch.adapter import CURRENT, aiterate, closing_stream, current, guarded, wrap_methods
from stallwatch_autogen import internals, marks, values
from stallwatch_autogen.families import as_step, belongs_to
from stallwatch_autogen.idle import Idle
from stallwatch_autogen.letters import Aside, Letter, Post, Tally, is_stopped

Method = Callable[..., Any]

OWN_MESSAGES = "autogen_agentchat.teams._group_chat._events"
_REPLIES = ("GroupChatAgentResponse", "GroupChatTeamResponse")
_RUNNING = "_stallwatch_running"
_POLL = 0.02


class TeamRun(Tally):
    """The `notes` of a team's step. Counts the team's own messages that are in flight."""

    def __init__(self, team: Any, step: Step) -> None:
        super().__init__()
        self.team, self.step = team, step
        self.runtime = internals.runtime_of(team)
        self.manager: Any = None  # known once its first message is seen to arrive
        self.round = 0  # turns that were asked for together are one batch
        self.spoke: set[str] = set()
        self.closer: asyncio.Task[Any] | None = None  # waits to stop the team's own runtime
        self.pause: Any = None

    def is_idle(self) -> bool:
        return self.manager is not None and not self.count and not internals.has_output(self.team)

    def turn_of(self, step: Step) -> None:
        step.batch = ("round", self.round)
        self.spoke.add(step.name)

    async def relay(self, handle: Method, agent: Any, message: Any, *args: Any, **kw: Any) -> Any:
        """Handle one of the team's own messages."""
        if (order := self.step.order) is not None and order.fired:
            raise order.error(self.step)
        if self.manager is None and belongs_to(type(agent), "BaseGroupChatManager"):
            self.manager = agent
            _wrap_manager(type(agent))
        if agent is self.manager and type(message).__name__ in _REPLIES:
            self.round += 1
        post = Post.of(self.runtime)
        CURRENT.set(self.step)
        self.count += 1
        post.relaying += 1
        try:
            return await handle(agent, message, *args, **kw)
        finally:
            self.count -= 1
            post.relaying -= 1

    async def play(self, start: Callable[[], AsyncIterator[Any]]) -> AsyncGenerator[Any, None]:
        step, run = self.step, self.step.run
        local = isinstance(self.runtime, SingleThreadedAgentRuntime)
        if local:
            run.idle[step] = Idle(self.is_idle)
            run.queue_depth = run.queue_depth or Post.of(self.runtime).depth
        running = vars(self.team).setdefault(_RUNNING, self)  # a second run at once is refused
        items = start()
        try:
            async for item in items:
                if not local:  # its turns may be in other processes
                    step.streamed()
                yield item
        finally:
            try:
                await (self._wind_down if is_stopped(step) else _close)(items)
            finally:
                run.idle.pop(step, None)
                self.resume()
                if running is self:
                    del vars(self.team)[_RUNNING]

    async def _wind_down(self, items: AsyncIterator[Any]) -> None:
        """End a run that was stopped, so that the team can run again."""
        step = self.step
        try:
            while any(s is not step and not s.parked and step in s.lineage() for s in self._open()):
                await asyncio.sleep(_POLL)
        finally:
            # The runtime never goes idle after a dropped message, or under a turn that won't stop.
            timer = self.closer and asyncio.get_running_loop().call_later(0.5, self.closer.cancel)
            with suppress(asyncio.CancelledError):
                await _close(items)
            if timer:
                timer.cancel()
            if self.manager is not None:
                with guarded("readying a team for its next run"):
                    graph = belongs_to(type(self.manager), "GraphFlowManager")
                    await internals.end_run(self.manager, graph=graph)

    def _open(self) -> list[Step]:
        return list(self.step.run.steps)

    def suspend(self) -> None:
        if self.pause is None:
            self.pause = self.step.paused()
            self.pause.__enter__()

    def resume(self) -> None:
        pause, self.pause = self.pause, None
        if pause is not None:
            pause.__exit__(None, None, None)


async def _close(items: AsyncIterator[Any]) -> None:
    async with closing_stream(items):
        pass


def around(step: Step | None, runtime: object) -> TeamRun | None:
    """The run of a team on this runtime that a step is part of."""
    for each in step.lineage() if step else ():
        if type(each.notes) is TeamRun:
            return each.notes if each.notes.runtime is runtime else None
    return None


def letter_for(runtime: object, message: object, parent: Step | None) -> Letter | None:
    if (team := around(parent, runtime)) is None:
        return None  # a reset or a pause, say
    letter = Letter(Post.of(runtime), None, message, team.step.name)
    letter.parent, letter.team = team.step, team
    letter.hold(team)
    return letter


def run_stream(
    start: Callable[[], AsyncIterator[Any]], team: Any, *args: Any, **options: Any
) -> AsyncIterator[Any] | None:
    mark = marks.mark_on(team)
    if mark is None and (runtime := internals.runtime_of(team)) is not None:
        mark = marks.mark_on(runtime)
    step = marks.step_for(mark, team.name, "team", options.get("task"))
    if step is None:
        return None
    around_it = step.parent.notes if step.parent else None
    if type(around_it) is TeamRun:
        if around_it.team is team:  # a subclass's call to its base
            return None
        around_it.turn_of(step)
    values.register_chat()
    step.notes = run = TeamRun(team, step)
    step.input = list(task) if isinstance(task := options.get("task"), list) else task
    return aiterate(step, lambda: run.play(start), retry=False)


def wrap_pause(act: Callable[[TeamRun], None]) -> Callable[[Method], Method]:
    """Agents that were told to pause are meant to be quiet."""

    def wrapper(original: Method) -> Method:
        async def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = await original(self, *args, **kwargs)
            if (running := vars(self).get(_RUNNING)) is not None:
                act(running)
            return result

        return call

    return wrapper


def _wrap_manager(kind: type) -> None:
    if internals.has_method(kind, "_apply_termination_condition", "finding dead ends"):
        wrap_methods(kind, {"_apply_termination_condition": _wrap_termination})
    wrap_methods(kind, {"select_speaker": as_step(_selection)})


def _managed_by(manager: object) -> TeamRun | None:
    """The team's run, unless the caller is already in a step inside it."""
    notes = step.notes if (step := current()) else None
    return notes if type(notes) is TeamRun and notes.manager is manager else None


def _selection(manager: object, *args: Any, **kwargs: Any) -> Step | None:
    team = _managed_by(manager)
    return None if team is None else Aside("select_speaker", team.step, "manager")


def _wrap_termination(original: Method) -> Method:
    async def check(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (team := _managed_by(self)) is None:
            return await original(self, *args, **kwargs)
        if belongs_to(type(self), "GraphFlowManager"):
            with guarded("looking for joins that never fired"):
                for join in internals.unfired_joins(self, team.spoke):
                    team.step.run.dead_end(*join)
        with Aside("termination_condition", team.step, "manager"):
            return await original(self, *args, **kwargs)

    return check
