"""What a detector is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stallwatch.model.lazy import lazy
from stallwatch.tracking.tree import Tree

if TYPE_CHECKING:
    from stallwatch.model.incident import Culprit
    from stallwatch.stacks.snapshot import Snapshot
    from stallwatch.tracking.runs import Run
    from stallwatch.tracking.steps import Step
    from stallwatch.watchdog import Watchdog


class Scene:
    """One look. A run is due soon after any of its steps opens or closes; a detector that wants
    to see it again at some later time says so with `run.look_by`."""

    def __init__(
        self,
        watchdog: Watchdog,
        runs: Sequence[Run],
        closed: Sequence[Run] = (),
        now: float | None = None,
    ) -> None:
        self.watchdog, self.settings = watchdog, watchdog.settings
        self.runs = runs  # open, and due a look
        self.closed = closed  # just closed, with a loop or a dead end to their name
        self.now = watchdog.clock() if now is None else now
        self._trees: dict[Run, Tree] = {}

    def tree(self, run: Run) -> Tree:
        if run not in self._trees:
            self._trees[run] = Tree(run)
        return self._trees[run]

    @lazy
    def any_declared(self) -> bool:
        return any(run.waits for run in list(self.watchdog.runs))

    @lazy
    def stacks(self) -> Snapshot:
        from stallwatch.stacks.snapshot import Snapshot

        watchdog = self.watchdog
        return Snapshot(lambda: list(watchdog.runs))


def _at_once() -> bool:
    return True


@dataclass(kw_only=True)
class Finding:
    """Something wrong. A detector reports it once: it leaves out steps that have a `case`."""

    kind: str
    run: Run | None  # None for trouble with the process as a whole
    summary: str
    steps: Sequence[Step] = ()  # the root causes, whose stacks are read for the incident
    culprits: Sequence[Culprit] = ()  # given outright, where no open step shows the cause
    cycle: Sequence[str] = ()
    chain: Sequence[str] = ()
    waits: Sequence[tuple[str, str]] = ()
    quiet_for: float = 0.0
    advice: str = ""
    over: Callable[[], bool] = field(default=_at_once)  # asked at every tick until it is

    # How a recovery policy may act: on "each" step, on "one" of `victims`, by ending the "run"
    # once `ripe` says so, or "never".
    remedy: str = "never"
    victims: Sequence[Step] = ()  # stopping any one frees the rest; the best comes first
    ripe: Callable[[], bool] = field(default=_at_once)
