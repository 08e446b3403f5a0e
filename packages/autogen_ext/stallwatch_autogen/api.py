"""The ways to ask for something to be watched."""

from __future__ import annotations

from typing import TypeVar

from autogen_core import BaseAgent, SingleThreadedAgentRuntime

from stallwatch import Watchdog
from stallwatch.adapter import Mark, RunId
from stallwatch_autogen import marks
from stallwatch_autogen.families import belongs_to
from stallwatch_autogen.interventions import Marker
from stallwatch_autogen.wrappers import attach

T = TypeVar("T")

_WATCHABLE = ("BaseGroupChat", "ChatAgent", "GrpcWorkerAgentRuntime")
_CLASSIC_PACKAGES = ("autogen", "ag2", "flaml")


class StallwatchIntervention(Marker):
    """Watches the runtime that has it among its `intervention_handlers`. `run_id` as in `watch`."""

    def __init__(self, watchdog: Watchdog | None = None, *, run_id: RunId | None = None) -> None:
        self.mark = Mark(watchdog, run_id)
        attach()


def watch(target: T, watchdog: Watchdog | None = None, *, run_id: RunId | None = None) -> T:
    """Watch a team, a chat agent or a runtime, and all that it starts. Returns `target`.

    `run_id` is the id of its runs, or a function from a run's task or first message to its id.
    """
    kind = type(target)
    watchable = isinstance(target, SingleThreadedAgentRuntime)
    if not watchable and not any(belongs_to(kind, family) for family in _WATCHABLE):
        raise TypeError(f"stallwatch can't watch this {kind.__name__}: {_why_not(target)}")
    marks.put_on(target, Mark(watchdog, run_id))
    attach()
    return target


def _why_not(target: object) -> str:
    by_hand = "put the call in `with watchdog.run(name):`"
    if any(base.__module__.partition(".")[0] in _CLASSIC_PACKAGES for base in type(target).__mro__):
        return (
            "it belongs to classic AutoGen 0.2 or AG2, and only autogen-core and "
            f"autogen-agentchat are supported; {by_hand} and mark its tools with stallwatch.watched"
        )
    if isinstance(target, BaseAgent):
        return "watch the runtime that it is registered with"
    if belongs_to(type(target), "Team"):
        return f"it is not a BaseGroupChat; {by_hand}"
    if isinstance(target, type):
        return f"pass an instance of {target.__name__}, not the class"
    return "expected an AutoGen team, chat agent or runtime"
