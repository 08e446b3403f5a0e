"""A framework owes a step a result, and its adapter can tell that nothing will ever bring it.

The adapter's word has to hold for a while, with no step finishing meanwhile. Seen from this
thread, an event loop that is held up between two callbacks looks idle too, so it has to agree.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import Context
from weakref import WeakKeyDictionary

from stallwatch.detectors.scene import Finding, LookAgain, Scene, Verdict
from stallwatch.model.fields import Culprit
from stallwatch.model.names import plain
from stallwatch.tracking.calls import Call
from stallwatch.tracking.steps import Step
from stallwatch.tracking.tree import path_of

CONFIRM = 0.3
SHORTEST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
LOOP_TURNS = 8  # enough for a result to pass through a few futures to its waiter


class _Suspicion:
    def __init__(self, call: Call, completed: int, now: float) -> None:
        self.completed, self.since = completed, now
        self.agreed: bool | None = None if call.loop else True
        if call.loop is not None and call.loop.is_running():
            call.loop.call_soon_threadsafe(self._ask, call, LOOP_TURNS, context=Context())

    def _ask(self, call: Call, turns: int) -> None:
        if turns and call.loop is not None:
            call.loop.call_soon(self._ask, call, turns - 1)
        else:
            self.agreed = bool(call.is_idle())


class Stranded:
    def __init__(self) -> None:
        self._suspicions: WeakKeyDictionary[Call, _Suspicion] = WeakKeyDictionary()

    def detect(self, scene: Scene) -> Iterator[Verdict]:
        for run in scene.runs:
            for call, step in list(run.blocked_in.items()):
                if not (step.reported or step.stopping or step.closed or step.parked):
                    yield from self._judge(scene, call, step)

    def _judge(self, scene: Scene, call: Call, step: Step) -> Iterator[Verdict]:
        now, run = scene.now, step.run
        suspicion = self._suspicions.pop(call, None)
        if step in scene.tree(run).children or (idle := call.is_idle()) is None:
            return
        pause = min(max(SHORTEST_PAUSE, (now - step.alive) / 2), LONGEST_PAUSE)
        if not idle:
            yield LookAgain(run, now + pause)
            return
        if suspicion is None or suspicion.completed != run.completed or suspicion.agreed is False:
            suspicion = _Suspicion(call, run.completed, now)
        if now >= suspicion.since + CONFIRM and suspicion.agreed:
            yield _finding(step, now)
        else:
            self._suspicions[call] = suspicion
            fresh = now < suspicion.since + CONFIRM
            yield LookAgain(run, now + (CONFIRM if fresh else pause), firm=fresh)


def _finding(step: Step, now: float) -> Finding:
    run = step.run
    detail = "waits for a result, but nothing is queued or running that could bring it"
    if failed := [name for name, _, _, _, failed, _ in list(run.history)[-1:] if failed]:
        detail += f"; the last step, {plain(failed[0])}, failed without a reply"
    return Finding(
        kind="deadlock",
        run=run,
        summary=f'Deadlock: in "{plain(run.name)}" everybody waits, and nothing is left to run',
        steps=[step],
        culprits=[Culprit(path_of(step), "nothing", detail=detail, quiet_for=now - step.alive)],
        quiet_for=now - step.alive,
        advice="look for a dropped message, or a CancelledError that escaped the last step",
        over=lambda: step.closed or step.alive > now,
        remedy="run",
    )
