"""For work that goes on with nobody waiting for it, such as the handlers of a published message."""

from __future__ import annotations

from typing import Any, Self

from stallwatch.model.errors import StallError
from stallwatch.tracking.calls import Call
from stallwatch.tracking.steps import CURRENT, Run, Step


class OpenEndedRun(Call):
    """Opens a run, and keeps it open until every `hold` has had its `release`. It starts with one.

    While no caller waits, the run is parked: its steps are watched, but a time without any, as
    when its work lies in a queue that nobody serves, is no stall.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.holds, run.origin = run, 1, self
        self.raised = False  # its caller has had the error of an abort
        run.open()

    async def call(self, job: Any) -> Any:
        """Await `(function, args, kwargs)` as the run's caller. The run may go on afterwards."""
        run = self.run
        token = run.bind()
        try:
            return await run.aattempt(job)
        except BaseException as error:
            run.failed, self.raised = True, isinstance(error, StallError)
            raise
        finally:
            self.leave()
            if CURRENT.get() is run:  # not so while this coroutine is being collected
                CURRENT.reset(token)

    def leave(self) -> None:
        """Nobody waits for the run from now on."""
        run = self.run
        run.parked, run.task, run.thread = True, None, None

    def hold(self) -> Self:
        self.holds += 1
        return self

    def release(self) -> None:
        self.holds -= 1
        if not self.holds and not (run := self.run).closed:
            if run.recovery is not None and run.interrupted:
                run.failed = True
                if not self.raised and isinstance(error := run.stop_error(), StallError):
                    self.on_abort(error)
            run.close()

    def on_abort(self, error: StallError) -> None:
        """The run was aborted, and no caller was there to get the error."""


class DetachedStep(Step):
    """A step that can start and end after its parent has. It holds an `OpenEndedRun` open."""

    __slots__ = ("_held", "detached")

    def open(self) -> Self:
        if self.depth > 1:
            self._skip_finished()
            self.depth = (self.parent or self).depth + 1
        Step.open(self)
        origin = self.run.origin
        self._held = origin.hold() if isinstance(origin, OpenEndedRun) else None
        return self

    def close(self, error: BaseException | None = None) -> None:
        if self.depth > 1 and self.detached:
            self._skip_finished()
        Step.close(self, error)
        held, self._held = self._held, None
        if held is not None:
            held.release()

    def _skip_finished(self) -> None:
        """Take finished steps out of the lineage, or a long chain would keep all of them alive.

        A stopped step stays, so that what it has set off is stopped with it.
        """
        step: Step = self
        while (parent := step.parent) is not None and parent.parent is not None:
            if parent.closed and not parent.stopped:
                step.parent = parent.parent
            elif step is self:
                step = parent
            else:
                break
