"""What an adapter needs besides `Step` and `Run`. An adapter translates; the core decides."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from stallwatch.guard import fault, guarded, warn_once
from stallwatch.live import fingerprint
from stallwatch.live.fingerprint import UNKNOWN, State, latest, mark_of
from stallwatch.live.laps import reads_as_failure
from stallwatch.live.steps import CONTROL_FLOW, CURRENT, Run, Step, current
from stallwatch.live.streams import aiterate, closing_stream, iterate
from stallwatch.recovery.threads import PASS_THROUGH
from stallwatch.stacks.frames import innermost_own_line
from stallwatch.watchdog import Watchdog, default_watchdog, existing_default

__all__ = [
    "CONTROL_FLOW",
    "CURRENT",
    "PASS_THROUGH",
    "UNKNOWN",
    "Run",
    "Seams",
    "State",
    "Step",
    "aiterate",
    "chosen",
    "closing_stream",
    "compare_by",
    "current",
    "fault",
    "guarded",
    "innermost_own_line",
    "iterate",
    "latest",
    "mark_of",
    "paused",
    "reads_as_failure",
    "require",
    "scope",
]

compare_by = fingerprint.register


def require(module: str, extra: str) -> None:
    """Fail in one line if a framework isn't installed."""
    if importlib.util.find_spec(module) is None:
        advice = f'install stallwatch with the extra "{extra}": pip install "stallwatch[{extra}]"'
        raise ModuleNotFoundError(f"{module} is not installed; {advice}", name=module)


def chosen(watchdog: object) -> Watchdog:
    """The watchdog that the user gave an adapter, or else the default one."""
    if watchdog is None:
        return default_watchdog()
    if not isinstance(watchdog, Watchdog):
        raise TypeError(f"expected a stallwatch.Watchdog, got {type(watchdog).__name__}")
    return watchdog


def scope(
    name: str,
    kind: str,
    watchdog: Watchdog | None,
    input: object = None,
    *,
    id: str | None = None,
    parent: Step | None = None,
) -> Step | None:
    """The step, not yet open, for one call of a graph, crew, flow or team.

    Inside a watched run it is a step of that run. Otherwise it is a new run if the call was given
    a `watchdog`, and None if it wasn't. A watchdog of its own gets a run of its own.
    """
    parent = parent or current()
    if parent is not None and watchdog in (None, parent.run.watchdog, existing_default()):
        return Step(name, parent, kind, None, input)
    if watchdog is None:
        return None
    run = watchdog.run(name, id=id)
    run.input = input
    return run


def paused() -> AbstractContextManager[None]:
    """The current step, if any, is in a pause that the framework makes on purpose."""
    step = current()
    return nullcontext() if step is None else step.paused()


class Seams:
    """The places in a framework that an adapter relies on. One that is gone is said once, and
    only its feature is lost. `stallwatch check` shows `found`."""

    def __init__(self, framework: str) -> None:
        self.framework = framework
        self.found: dict[str, bool] = {}

    def get(self, place: str, feature: str) -> Any:
        """The object at "module:Class.attribute", or None."""
        module, _, path = place.partition(":")
        try:
            value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            self._gone(place, feature)
            return None
        self.found[place] = True
        return value

    def read(self, owner: object, name: str, feature: str) -> Any:
        """A private attribute of an instance, or None."""
        try:
            return getattr(owner, name)
        except AttributeError:
            self._gone(f"{type(owner).__name__}.{name}", feature)
            return None

    def wrap(self, place: str, feature: str, wrapper: Callable[[Any], Any]) -> bool:
        """Replace a function or method with `wrapper(original)`, once in a process."""
        if place in self.found:
            return self.found[place]
        if (original := self.get(place, feature)) is None:
            return False
        module, _, path = place.partition(":")
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        setattr(owner, name, functools.wraps(original)(wrapper(original)))
        return True

    def _gone(self, place: str, feature: str) -> None:
        self.found[place] = False
        warn_once(f"this version of {self.framework} has no {place}, so {feature} won't work")
