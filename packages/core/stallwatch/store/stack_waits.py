"""Declares what the stacks show a step to be stuck behind, in a run that sends between processes.

Only declared waits reach the store, and nobody declares a lock. So a step that owes a reply gets a
declared wait on each thing that it can't go on without: a `RemoteWait`, or another such step that
holds a lock. The program runs on while it is read, so it takes two readings that agree.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from stallwatch.detectors.scene import LookAgain, Scene
from stallwatch.stacks.snapshot import Snapshot
from stallwatch.tracking.calls import Call
from stallwatch.tracking.remote import RemoteWait
from stallwatch.tracking.steps import Run, Step, Wait

EVERY = 0.3


class _Seen(Wait, Call):
    behind_lock = False

    def explain(self) -> tuple[str, str] | None:
        if not self.behind_lock:
            return None
        advice = "release the lock before waiting on another process"
        return f"waits for a lock held by {self.names[0]}", advice


class StackWaits:
    def __init__(self) -> None:
        self._last: WeakKeyDictionary[Run, set[tuple[int, str]]] = WeakKeyDictionary()

    def update(self, scene: Scene) -> Iterator[LookAgain]:
        for run in scene.runs:
            waits = list(run.waits)
            remote = [wait for wait in waits if isinstance(wait, RemoteWait)]
            declared = {(w.step, w.names[0]): w for w in waits if isinstance(w, _Seen)}
            for wait in remote:
                wait.taken |= wait.names[0] in run.elsewhere
            if declared or (remote and run.elsewhere):
                if declared or scene.allowance > 0:
                    self._read(run, remote, declared, scene.brief_stacks)
                yield LookAgain(run, scene.now + EVERY)

    def _read(
        self,
        run: Run,
        remote: list[RemoteWait],
        declared: dict[tuple[Step, str], _Seen],
        stacks: Snapshot,
    ) -> None:
        replies = {wait.future: wait.names[0] for wait in remote}
        steps = [s for s in list(run.steps) if _owes_reply(s) and s.task and not s.stopping]
        found = {(step, name) for step in steps for name in _awaited(step, stacks, replies)}
        before, self._last[run] = self._last.get(run, set()), {(id(s), n) for s, n in found}
        for edge in declared.keys() - found:
            declared[edge].__exit__()
            run.blocked_in.pop(declared[edge], None)
        for step, name in found - declared.keys():
            if (id(step), name) in before and (task := step.task) is not None:
                wait = _Seen(step, (name,), any=False, timed=False)
                wait.behind_lock = stacks.look(task).block.kind == "lock"
                wait.__enter__()
                run.blocked_in[wait] = step


def _owes_reply(step: Step) -> bool:
    return (origin := step.origin) is not None and origin.future is not None


def _awaited(step: Step, stacks: Snapshot, replies: dict[Any, str]) -> Iterator[str]:
    """The names of the steps of its run that a step can't go on without."""
    actors: list[Any] = [step.task]
    seen = set(actors)
    for actor in actors:
        if actor in replies:
            yield replies[actor]
        elif (other := stacks.step_of(actor)) is not None and step not in other.lineage():
            owner = next(filter(_owes_reply, other.lineage()), None)
            # A wait on an agent's name would be one on all of its steps.
            if owner is not None and owner.run is step.run and owner.name != owner.agent:
                yield owner.name
        else:
            block = stacks.look(actor).block
            has_way_out = block.timed or (block.any and len(block.on) > 1)
            if block.on and not has_way_out and not stacks.is_timed(actor):
                actors += (each for each in block.on if each not in seen)
                seen.update(block.on)
