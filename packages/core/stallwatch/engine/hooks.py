"""The plugin hooks. Pass plugins as `Watchdog(plugins=[...])`, or name them in the entry-point
group `stallwatch`. A hook that raises is logged once and affects nothing else."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import pluggy

from stallwatch.detectors.scene import Scene, Verdict
from stallwatch.model.incident import Incident
from stallwatch.model.libraries import Library
from stallwatch.tracking.steps import Step

hookspec = pluggy.HookspecMarker("stallwatch")
hookimpl = pluggy.HookimplMarker("stallwatch")


@hookspec
def stallwatch_prepare(engine: Any) -> None:
    """The watchdog has been made, or is starting again: hold any `Patch` for `engine`."""


@hookspec
def stallwatch_start(watchdog: Any, engine: Any) -> None:
    """The watchdog is starting, at the latest as its first run opens. Again after a `fork`."""


@hookspec
def stallwatch_first_run() -> None:
    """The first run since the start is opening. On that run's thread, so be quick."""


@hookspec
def stallwatch_detect(scene: Scene) -> Iterable[Verdict] | None:
    """Return what is wrong in the runs that are due a look. On the watchdog thread; do no I/O."""


@hookspec
def stallwatch_libraries() -> Iterable[Library] | None:
    """Return rows for the table of libraries, which diagnosis tries before the built-in ones."""


@hookspec
def stallwatch_opened(incident: Incident, steps: Sequence[Step], scene: Scene) -> None:
    """An incident has opened on these live steps, and recovery has not touched them yet.

    On the watchdog thread; do no I/O.
    """


@hookspec
def stallwatch_incident(incident: Incident) -> None:
    """An incident has opened, escalated or resolved. On a thread of this plugin's own."""


@hookspec
def stallwatch_flush(timeout: float) -> None:
    """Send what has been held back, within `timeout` seconds. Called by `flush` and at exit."""


@hookspec
def stallwatch_stop() -> None:
    """The watchdog is closing, or the process is exiting. Follows a flush."""
