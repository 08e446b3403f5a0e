"""Which crews, flows and agents are watched, and by whom."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from crewai import Crew
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.flow.runtime import Flow

from stallwatch import Watchdog
from stallwatch.adapter import Mark, RunId, Step, Tags, innermost_own_line
from stallwatch_crewai.base import EmitsEvents, adapter

T = TypeVar("T")

_callers: Tags[str | None] = Tags()


class StallwatchStepCallback(Mark):
    """As the `step_callback` of a Crew or an Agent, has each of its kickoffs watched.

    `then` is a step callback of your own. `run_id` is the id of each run, or a function that
    makes it from the kickoff's inputs.

    It is only a marker: CrewAI calls a step callback too rarely to tell a hang by.
    """

    adapter = adapter

    def __init__(
        self,
        watchdog: Watchdog | None = None,
        *,
        then: Callable[[Any], object] | None = None,
        run_id: RunId | None = None,
    ) -> None:
        if callable(watchdog):
            raise TypeError("expected a stallwatch.Watchdog; pass your own step callback as then=")
        if then is not None and not callable(then):
            raise TypeError(f"then: expected a callable, got {type(then).__name__}")
        super().__init__(watchdog, run_id)
        self.then = then
        self.__qualname__ = "<lambda>"  # so that a checkpoint drops it, rather than failing

    def __call__(self, output: Any) -> object:
        return None if self.then is None else self.then(output)


def watch(subject: T, watchdog: Watchdog | None = None, *, run_id: RunId | None = None) -> T:
    """Have each kickoff of this Flow, Crew or Agent watched. Returns its argument."""
    lite_agent = getattr(sys.modules.get("crewai.lite_agent"), "LiteAgent", BaseAgent)
    if not isinstance(subject, Flow | Crew | BaseAgent | lite_agent):
        got = type(subject).__name__
        if isinstance(subject, type):
            got = f"the class {subject.__name__}; pass an instance"
        elif callable(getattr(subject, "crew", None)):
            got += "; pass the result of its crew()"
        raise TypeError(f"watch takes a CrewAI Flow, Crew or Agent, got {got}")
    return adapter.watch(subject, watchdog, run_id)


def agents_of(crew: Any) -> list[Any]:
    agents = (*crew.agents, crew.manager_agent, *(task.agent for task in crew.tasks))
    return [agent for agent in agents if agent is not None]


class Markable(EmitsEvents):
    """A call that starts a run if its owner is marked. A crew also is if one of its agents is."""

    starts_runs = True

    def find_mark(self, *args: Any, **kwargs: Any) -> Mark | None:
        owner = self.owner
        for each in (owner, *agents_of(owner)) if isinstance(owner, Crew) else (owner,):
            mark = self.marks.get(each) or getattr(each, "step_callback", None)
            if isinstance(mark, Mark):
                return mark
        return None

    def run_id(self, input: Any) -> Any:
        return super().run_id(input if isinstance(input, dict) else {})

    def new_step(self, name: str, input: object = None, **details: Any) -> Step:
        step = super().new_step(name, input, **details)
        if step.parent is None:
            self.called_at = innermost_own_line(sys._getframe()) or _callers.get(self.owner)
        return step


class HandOver(Markable):
    """A kickoff that goes on in another thread, with none of the user's code on its stack."""

    def begin(self, *args: Any, **kwargs: Any) -> Step | None:
        _callers.set(self.owner, innermost_own_line(sys._getframe()))
        return None


def without_our_callback(setup_agents: Callable[..., Any]) -> Callable[..., Any]:
    """A crew leaves its step callback on its agents for good. Ours would go with them into other
    crews, have those watched, and keep their own callbacks out."""

    def own(value: Any) -> Any:
        return value.then if isinstance(value, StallwatchStepCallback) else value

    return lambda *args, **kwargs: setup_agents(
        *map(own, args), **{name: own(value) for name, value in kwargs.items()}
    )


def without_warning(check: Callable[..., Any]) -> Callable[..., Any]:
    """CrewAI warns of each callback that a checkpoint would drop. A bare marker needs no warning.

    Both of its checks pass on an empty text. The serializer holds the original function.
    """
    return lambda fn: "" if isinstance(fn, StallwatchStepCallback) and not fn.then else check(fn)
