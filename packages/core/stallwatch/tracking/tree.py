"""A run's open steps and declared waits at one moment, as the watchdog thread sees them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from stallwatch.model.lazy import lazy
from stallwatch.model.names import plain
from stallwatch.tracking.steps import Run, Step, Wait

MAX_PATH = 24


class Named(NamedTuple):
    """All open steps of one name. One node for them keeps many waits on many steps linear."""

    run: Run
    name: str


Node = Step | Wait | Named


class Tree:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.steps = steps = list(run.steps)
        self.children: dict[Step, list[Step]] = {}
        for step in steps:
            parent = step.parent
            while parent is not None and parent.closed:
                parent = parent.parent
            # A stream that its reader has set aside leaves the parent in charge.
            if parent is not None and not step.parked:
                self.children.setdefault(parent, []).append(step)
        self.waits: dict[Step, list[Wait]] = {}
        for wait in list(run.waits):
            self.waits.setdefault(wait.step, []).append(wait)
        # A detached child that only waits can't vouch for its parent: it may wait on that parent.
        self.leaves = [
            step
            for step in steps
            if step not in self.children
            or all(each.detached and each in self.waits for each in self.children[step])
        ]

    @lazy
    def by_name(self) -> dict[str, dict[Step, None]]:
        names: dict[str, dict[Step, None]] = {}
        for step in self.steps:
            if step.parent is not None:
                names.setdefault(step.name, {})[step] = None
                if step.agent:
                    names.setdefault(step.agent, {})[step] = None
        return names

    def below(self, step: Step) -> Iterator[Step]:
        """A step and all that is open inside it."""
        found = [step]
        for each in found:
            found.extend(self.children.get(each, ()))
            yield each

    def needs(self, node: Node) -> list[Collection[Node]]:
        """The wait graph: a step needs its children and its waits, and a wait its names."""
        if isinstance(node, Named):
            return [(step,) for step in self.by_name[node.name]]
        if isinstance(node, Step):
            children = (each for each in self.children.get(node, ()) if not each.detached)
            return [(each,) for each in (*self.waits.get(node, ()), *children)]
        if node.timed:
            return []
        if not node.any:
            return [(each,) for each in self.awaited(node)]
        # A name with no open step may yet get one, which is a way out.
        return [self.awaited(node)] if all(name in self.by_name for name in node.names) else []

    def awaited(self, wait: Wait) -> list[Node]:
        names = (name for name in wait.names if name in self.by_name)
        return [each for name in names for each in self._meant(name, wait.step)]

    def _meant(self, name: str, waiter: Step) -> list[Node]:
        """Who waits on its own name means the others of that name, if there are any."""
        steps = self.by_name[name]
        own = {step for step in waiter.lineage() if step in steps}
        if own and len(own) < len(steps):
            return [step for step in steps if step not in own]
        return [Named(self.run, name)]

    def absent(self, step: Step) -> list[str]:
        """The names that a step waits on, and that no open step has."""
        names = (name for wait in self.waits.get(step, ()) for name in wait.names)
        return [name for name in names if name not in self.by_name]


def run_of(node: Node) -> Run:
    return node.step.run if isinstance(node, Wait) else node.run


def path_of(step: Step) -> list[str]:
    """Names from the run down to the step, with each agent where it comes in."""
    return [plain(name) for name in raw_path_of(step)]


def raw_path_of(step: Step) -> list[str]:
    """The same, much quicker, before the names have been made safe to show."""
    names: list[str] = []
    for each in step.lineage():
        for name in (each.name, each.own_agent):
            if name and names[-1:] != [name] and len(names) < MAX_PATH:
                names.append(name)
        if len(names) == MAX_PATH:
            names[-2:] = ["…", step.run.name]
            break
    if len(names) == 1 and step.parent is not None:
        names.append(step.run.name)
    return names[::-1]


def label(name: str, agent: str | None) -> str:
    return plain(f"{agent}:{name}" if agent and agent != name else name)
