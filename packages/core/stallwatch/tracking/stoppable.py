"""The part of a step that recovery can interrupt, run again or replace.

An interrupt may be sent to a step only while `armed` is true. The sender tests that and sends
without letting go of the GIL, and a step that has disarmed calls `land`, so an interrupt always
surfaces inside the step that it was meant for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

Job = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Recovery(Protocol):
    """Recovery's state for one step, as the step sees it. `recovery/stops.py` has the rules."""

    attempts: int
    replaced: bool
    interrupted: bool
    barred: tuple[Any, ...]

    @property
    def stop(self) -> object: ...
    @property
    def stopped(self) -> bool: ...
    def error_within(self, step: Any, *, new_work: bool) -> BaseException | None: ...
    def refusal(self, child: Any) -> BaseException | None: ...
    def after_attempt(
        self, step: Any, error: BaseException | None, *, awaited: bool
    ) -> Job | None: ...


def land() -> None:
    """Entering any Python function raises an interrupt that is pending on this thread."""


class Stoppable:
    __slots__ = ("armed", "job", "recovery")

    armed: bool
    job: Job | None  # what a retry runs; None once there can be none
    recovery: Recovery | None

    @property
    def stopping(self) -> bool:
        """Whether recovery has asked for this step to stop."""
        return self.recovery is not None and self.recovery.stop is not None

    @property
    def stopped(self) -> bool:
        """Whether a stop is in force, so that nothing new starts inside this step."""
        return self.recovery is not None and self.recovery.stopped

    @property
    def interrupted(self) -> bool:
        """Whether a stop has reached this step, so that its result is dropped."""
        return self.recovery is not None and self.recovery.interrupted

    @property
    def attempts(self) -> int:
        """How often recovery has restarted this step."""
        return 0 if self.recovery is None else self.recovery.attempts

    def stop_error(self, *, new_work: bool = False) -> BaseException | None:
        """What to raise if this step is stopped. `new_work` is let through if it is clean-up."""
        state = self.recovery
        return None if state is None else state.error_within(self, new_work=new_work)

    def attempt(self, job: Job) -> Any:
        """Run a job inside this step, and then whatever recovery puts in its place."""
        while True:
            fn, args, kwargs = job
            try:
                try:
                    self.armed = True
                    result = fn(*args, **kwargs)
                finally:
                    self.armed = False
                    if self.recovery is not None:
                        land()
            except BaseException as error:
                if (state := self.recovery) is None:
                    raise
                if (again := state.after_attempt(self, error, awaited=False)) is None:
                    raise
            else:
                if (state := self.recovery) is None:
                    return result
                if (again := state.after_attempt(self, None, awaited=False)) is None:
                    return result
            job = again

    async def aattempt(self, job: Job) -> Any:
        while True:
            fn, args, kwargs = job
            try:
                try:
                    self.armed = True
                    result = await fn(*args, **kwargs)
                finally:
                    self.armed = False
                    if self.recovery is not None:
                        land()
            except BaseException as error:
                if (state := self.recovery) is None:
                    raise
                if (again := state.after_attempt(self, error, awaited=True)) is None:
                    raise
            else:
                if (state := self.recovery) is None:
                    return result
                if (again := state.after_attempt(self, None, awaited=True)) is None:
                    return result
            job = again
