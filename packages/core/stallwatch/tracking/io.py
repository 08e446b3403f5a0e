"""What a step can be known to wait for, without anyone reading its stack."""

from __future__ import annotations

from typing import Protocol

from stallwatch.model.fields import Explanation


class Activity(Protocol):
    """The I/O that a step has in flight, as the HTTP layer sees it. Set it as `Step.io`."""

    @property
    def in_flight(self) -> bool:
        """Whether the step is inside a request now, rather than between or after requests."""

    @property
    def connected(self) -> bool:
        """Whether a model API has the request, in a step of any kind."""

    def describe(self, now: float) -> Explanation | None:
        """What the step waits for, or None if this I/O has no part in a stall."""

    def failed(self, error: BaseException) -> None:
        """The step is closing with this error, or its framework may run it again for it."""

    def abort(self) -> bool:
        """End the requests that threads wait on. True if they will all raise the step's stop."""
