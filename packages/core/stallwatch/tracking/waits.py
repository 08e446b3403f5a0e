"""What a step can be known to wait for, without anyone reading its stack."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from stallwatch.tracking.steps import Step

CONFIRM_AFTER = 0.2  # in a healthy exchange, one side starts to wait before the other has woken


class Wait:
    """A step's declared wait on other steps or agents of its run. A context manager."""

    __slots__ = ("any", "names", "since", "step", "timed")

    since: float

    def __init__(self, step: Step, names: tuple[str, ...], any: bool, timed: bool) -> None:
        self.step, self.names, self.any, self.timed = step, names, any, timed

    def __enter__(self) -> None:
        run = self.step.run
        self.step.heartbeat()
        self.since = self.step.alive
        run.waits[self] = None
        for name in self.names:
            run.awaited[name] = self.since
        run.look_by(self.since + CONFIRM_AFTER)

    def __exit__(self, *error: object) -> None:
        run = self.step.run
        self.step.alive = run.clock()
        run.waits.pop(self, None)
        if not run.waits:
            run.awaited.clear()


class Activity(Protocol):
    """The I/O that a step has in flight, as the HTTP layer sees it. Set it as `Step.io`."""

    @property
    def in_flight(self) -> bool:
        """Whether the step is inside a request now, rather than between or after requests."""

    @property
    def connected(self) -> bool:
        """Whether a model API has the request, in a step of any kind."""

    def describe(self, now: float) -> tuple[str, str] | None:
        """An incident's detail and advice, or None if this I/O has no part in a stall."""

    def failed(self, error: BaseException) -> None:
        """The step is closing with this error, or its framework may run it again for it."""

    def abort(self) -> None:
        """Wake the thread that is blocked on this I/O. An interrupt is already pending on it."""
