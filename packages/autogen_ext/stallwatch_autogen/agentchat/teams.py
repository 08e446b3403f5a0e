"""A team's run, as a step. Its turns are steps too, but the messages between them are not."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import ExitStack, suppress
from typing import Any

from autogen_core import SingleThreadedAgentRuntime

from stallwatch import adapter as kit
from stallwatch.adapter import Step, call_of, is_stopped
from stallwatch_autogen.agentchat import base
from stallwatch_autogen.agentchat.base import Method
from stallwatch_autogen.agentchat.messages import Message, RuntimeState

_REPLIES = ("GroupChatAgentResponse", "GroupChatTeamResponse")
_running: dict[int, TeamRun] = {}  # by the team's id


def _name_of(team: Any) -> str:
    return getattr(team, "name", type(team).__name__)


class TeamRun(kit.Entry):
    kind = "team"
    manager: Any = None  # known once its first message is seen to arrive
    closer: asyncio.Task[Any] | None = None  # waits to stop the team's own runtime
    in_flight = 0  # the team's own messages, and their handlers
    round = 0  # turns that were asked for together are one batch

    def find_mark(self, team: Any, *args: Any, **options: Any) -> kit.Mark | None:
        return self.marks.get(team) or self.marks.get(base.runtime_of(team))

    def begin(self, team: Any, *args: Any, task: Any = None, **options: Any) -> Step:
        self.runtime, self.pause, self.spoke = base.runtime_of(team), ExitStack(), set[str]()
        step = self.new_step(_name_of(team), task)
        step.input = list(task) if isinstance(task, list) else task
        note_turn(step)
        return step

    def is_idle(self) -> bool | None:
        if (output := base.output_of(self.owner)) is None or not self.local:
            return None
        return self.manager is not None and not self.in_flight and output.empty()

    def release(self) -> None:
        self.in_flight -= 1

    async def relay(self, handle: Method, agent: Any, message: Any, *args: Any, **kw: Any) -> Any:
        """Handle one of the team's own messages."""
        if is_stopped(self.step):
            self.step.heartbeat()  # which raises
        if self.manager is None and base.is_a(agent, "BaseGroupChatManager"):
            self.manager = agent
        self.round += agent is self.manager and type(message).__name__ in _REPLIES
        kit.CURRENT.set(self.step)
        self.in_flight += 1
        try:
            return await handle(agent, message, *args, **kw)
        finally:
            self.release()

    async def attempt(self, step: Step) -> AsyncGenerator[Any, None]:
        self.step, self.local = step, isinstance(self.runtime, SingleThreadedAgentRuntime)
        self.loop = asyncio.get_running_loop()
        if self.local:
            step.run.queue_depth = step.run.queue_depth or RuntimeState.of(self.runtime).depth
        with self.pause, ExitStack() as ending, kit.blocked_in(step, self):
            if _running.setdefault(id(self.owner), self) is self:  # a second at once is refused
                ending.callback(_running.pop, id(self.owner))
            async with kit.closing_stream(items := self.proceed()) as stream:
                try:
                    async for item in stream:
                        if not self.local:  # its turns may be in other processes
                            step.streamed()
                        yield item
                finally:
                    if is_stopped(step):
                        await self._wind_down(items)

    async def _wind_down(self, items: AsyncGenerator[Any, None]) -> None:
        """End a run that was stopped, so that the team can run again."""
        try:
            await kit.stopped_inside(self.step)
        finally:
            # The runtime never goes idle after a dropped message, or under a turn that won't stop.
            timer = self.closer and asyncio.get_running_loop().call_later(0.5, self.closer.cancel)
            with suppress(asyncio.CancelledError):
                await items.aclose()
            if timer:
                timer.cancel()
            if self.manager is not None:
                with kit.guarded("readying a team for its next run"):
                    await _end_run(self.manager)

    def note_dead_ends(self) -> None:
        """Once a GraphFlow has nothing left to run, report each join that lacks an input."""
        ready, remaining = base.ready_of(self.manager), base.remaining_of(self.manager)
        if ready is None or ready or not remaining:
            return
        joins: dict[tuple[str, str], list[tuple[bool, bool, str]]] = {}
        for source, edges in (base.edges_of(self.manager) or {}).items():
            for edge in (edge for edge in edges if edge.target not in self.spoke):
                if not hasattr(edge, "activation_group"):  # before AutoGen 0.6.2
                    return
                # The manager only counts. An input that ran may still have failed its condition.
                sure = edge.condition is None and edge.condition_function is None
                inputs = joins.setdefault((edge.target, edge.activation_group), [])
                inputs.append((source in self.spoke, sure, source))
        for (join, group), inputs in joins.items():
            if 0 < (lacking := remaining.get(join, {}).get(group, 0)) < len(inputs):
                names = [source for _, _, source in sorted(inputs)]
                self.step.run.dead_end(join, sorted(names[lacking:]), sorted(names[:lacking]))


async def _end_run(manager: Any) -> None:
    """Do what a team's manager does when a run ends in the ordinary way."""
    if speakers := base.speakers_of(manager):
        speakers.clear()  # or the next run would wait for their replies
    if base.turn_of(manager):
        manager._current_turn = 0
    if restart := base.restart_of(manager):
        restart()
    if condition := base.termination_of(manager):
        await condition.reset()


def note_turn(step: Step) -> None:
    if team := call_of(step.parent, TeamRun):
        step.batch = ("round", team.round)
        team.spoke.add(step.name)


def around(step: Step | None, runtime: object) -> TeamRun | None:
    """The run of a team on this runtime that a step is part of."""
    teams = (call_of(each, TeamRun) for each in (step.lineage() if step else ()))
    team = next(filter(None, teams), None)
    return team if team is not None and team.runtime is runtime else None


def track(state: RuntimeState, content: object, parent: Step | None) -> Message | None:
    """For one of a team's own messages. Those of a reset, say, belong to no run."""
    if (team := around(parent, state.runtime)) is None:
        return None
    message = Message(state, None, content, team.step.name)
    message.parent, message.team, message.holding = team.step, team, team
    team.in_flight += 1
    return message


def wrap_pause(original: Method) -> Method:
    """For `pause` and `resume`. Agents that were told to pause are meant to be quiet."""

    async def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = await original(self, *args, **kwargs)
        if (team := _running.get(id(self))) is not None:
            team.pause.close()
            if original.__name__ == "pause":
                team.pause.enter_context(team.step.paused())
        return result

    return call


class Upkeep(kit.Entry):
    """`reset`, `save_state` and `load_state`, which wait for every member of the team."""

    kind = "team"
    find_mark = TeamRun.find_mark

    def begin(self, team: Any, *args: Any, **options: Any) -> Step:
        return self.new_step(f"{_name_of(team)}.{self.original.__name__}")

    def run_id(self, input: Any) -> None:
        """The user's function is written for a task, and there is none."""

    def on_result(self, step: Step, result: Any) -> None:
        """Saving the same state again is no loop."""


class SelectSpeaker(kit.Internal):
    kind, repeatable, name = "manager", True, "select_speaker"

    def begin(self, manager: Any, *args: Any, **kwargs: Any) -> Step | None:
        team = call_of(self.parent, TeamRun)
        if team is None or team.manager is not manager:
            return None
        if self.name == "termination_condition":
            team.note_dead_ends()
        return self.new_step(self.name)


class CheckTermination(SelectSpeaker):
    repeatable, name = False, "termination_condition"
