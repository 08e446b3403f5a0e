"""What a step can be known to wait for, without anyone reading its stack."""

from __future__ import annotations

from typing import Protocol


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
