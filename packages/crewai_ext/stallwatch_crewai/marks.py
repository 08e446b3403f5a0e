"""Which crews, flows and agents are watched, and by whom."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from crewai import Crew
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.flow.runtime import Flow

from stallwatch import Watchdog
from stallwatch.adapter import Mark, RunId

T = TypeVar("T")

LITE_AGENT = "crewai.lite_agent"  # deprecated, and not loaded unless the program asks for it


class StallwatchStepCallback(Mark):
    """As the `step_callback` of a Crew or an Agent, has each of its kickoffs watched.

    `then` is a step callback of your own. `run_id` is the id of each run, or a function that
    makes it from the kickoff's inputs.

    It is only a marker: CrewAI calls a step callback too rarely to tell a hang by.
    """

    def __init__(
        self,
        watchdog: Watchdog | None = None,
        *,
        then: Callable[[Any], object] | None = None,
        run_id: RunId | None = None,
    ) -> None:
        from stallwatch_crewai.seams import attach

        if callable(watchdog):
            raise TypeError("expected a stallwatch.Watchdog; pass your own step callback as then=")
        if then is not None and not callable(then):
            raise TypeError(f"then: expected a callable, got {type(then).__name__}")
        super().__init__(watchdog, run_id)
        self.then = then
        attach()

    def __call__(self, output: Any) -> object:
        return None if self.then is None else self.then(output)


class Tags(Generic[T]):
    """A value for each object while it lives. Kept outside it, so that no checkpoint holds it."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, owner: object) -> T | None:
        return self._values.get(id(owner))

    def set(self, owner: object, value: T) -> None:
        if id(owner) not in self._values:
            weakref.finalize(owner, self._values.pop, id(owner), None).atexit = False
        self._values[id(owner)] = value


watched: Tags[StallwatchStepCallback] = Tags()


def watch(subject: T, watchdog: Watchdog | None = None, *, run_id: RunId | None = None) -> T:
    """Have each kickoff of this Flow, Crew or Agent watched. Returns its argument."""
    from stallwatch_crewai.seams import attach_lite_agent

    if isinstance(subject, getattr(sys.modules.get(LITE_AGENT), "LiteAgent", ())):
        attach_lite_agent()
    elif not isinstance(subject, Flow | Crew | BaseAgent):
        got = type(subject).__name__
        if isinstance(subject, type):
            got = f"the class {subject.__name__}; pass an instance"
        elif callable(getattr(subject, "crew", None)):
            got += "; pass the result of its crew()"
        raise TypeError(f"watch takes a CrewAI Flow, Crew or Agent, got {got}")
    watched.set(subject, StallwatchStepCallback(watchdog, run_id=run_id))
    return subject


def agents_of(crew: Any) -> list[Any]:
    agents = (*crew.agents, crew.manager_agent, *(task.agent for task in crew.tasks))
    return [agent for agent in agents if agent is not None]


def mark_on(subject: Any) -> StallwatchStepCallback | None:
    """A crew is also watched if one of its agents is."""
    for each in (subject, *agents_of(subject)) if isinstance(subject, Crew) else (subject,):
        mark = watched.get(each) or getattr(each, "step_callback", None)
        if isinstance(mark, StallwatchStepCallback):
            return mark
    return None


def wrap_agent_setup(original: Callable[..., Any]) -> Callable[..., Any]:
    """A crew leaves its step callback on its agents for good. Ours would go with them into other
    crews, have those watched, and keep their own callbacks out."""

    def own(value: Any) -> Any:
        return value.then if isinstance(value, StallwatchStepCallback) else value

    def setup_agents(*args: Any, **kwargs: Any) -> Any:
        return original(*map(own, args), **{name: own(value) for name, value in kwargs.items()})

    return setup_agents


def wrap_checkpoint_check(original: Callable[..., Any]) -> Callable[..., Any]:
    """CrewAI warns of each callback that a checkpoint would drop. A bare marker needs no warning.

    The serializer holds the original function, so the checkpoint itself is unchanged.
    """

    def callable_to_string(fn: Any) -> Any:
        return "" if isinstance(fn, StallwatchStepCallback) and fn.then is None else original(fn)

    return callable_to_string
