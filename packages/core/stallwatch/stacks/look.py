"""One look at the open runs: the time, their trees of steps, and the stacks of their threads."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from stallwatch.model.libraries import LIBRARIES, Library
from stallwatch.model.settings import Settings
from stallwatch.stacks.snapshot import Snapshot
from stallwatch.tracking.steps import Run
from stallwatch.tracking.tree import Tree


class Look:
    """Trees and stacks are read when they are first asked for, and once."""

    def __init__(self, now: float, settings: Settings, open_runs: Collection[Run]) -> None:
        self.now, self.settings = now, settings
        self.open_runs = open_runs  # these change meanwhile, so copy them before a loop
        self.stacks = Snapshot(lambda: list(open_runs))
        self.brief_stacks = Snapshot(lambda: list(open_runs), brief=True)
        self.libraries: Sequence[Library] = LIBRARIES
        self._trees: dict[Run, Tree] = {}

    def tree(self, run: Run) -> Tree:
        if run not in self._trees:
            self._trees[run] = Tree(run)
        return self._trees[run]
