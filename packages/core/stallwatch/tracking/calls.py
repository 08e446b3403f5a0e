"""What the core may ask about the framework's call that a step stands for.

An adapter makes one `Call` for each step that it opens, and owns it. The core finds it as
`step.origin`, and only reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from stallwatch.model.errors import StallError
from stallwatch.model.fields import Explanation


@dataclass(frozen=True, kw_only=True)
class Framework:
    """What holds for every step in or below a call of one framework."""

    error_type: type[StallError] = StallError  # what an aborted step raises
    # Exceptions that hand over or pause, and that are no failures.
    control_flow: tuple[type[BaseException], ...] = ()
    # Modules that hand a step's result on to a pool's future as it is.
    pass_through: tuple[str, ...] = ()
    # Functions, as "module.Class.name", that return a tool's reply, after any middleware.
    tool_callers: tuple[str, ...] = ()
    # Functions, as "module.Class.name", that run in a step of each kind once its body has returned.
    after_the_work: Mapping[str, Collection[str]] = field(default_factory=dict)


class Call:
    framework: Framework | None = None
    owner: Any = None  # the graph, agent, tool or model whose call it is
    called_at: str | None = None  # the user's line, for when no stack shows one
    ids: Mapping[str, object] | None = None  # of its conversation, if it is inside another run
    future: Any = None  # the future that the end of this call completes
    worker: Any = None  # a task that does this call's work, and other calls' too
    tokens = 0  # as many as the model has reported for this call
    answers_model = False  # a model has asked for this call, and reads its result
    restartable = False  # a stream that may begin again although items are out
    # Does the pool job around this call again, with the given function in the call's place. It
    # lets a new thread take over from an abandoned one whose job is more than the step.
    rejoin: Callable[[Callable[[], Any]], Any] | None = None

    def function(self) -> object:
        """The user's function that this call runs, if any, for the line of a loop."""

    def on_result(self, step: Any, result: Any) -> None:
        """See the result before the step closes."""

    def on_end(self, step: Any) -> None:
        """The step is closing, however it has ended."""

    def from_fallback(self, value: Any) -> Any:
        """What a user's fallback has returned, as this call's result."""
        return value

    def from_note(self, note: str) -> Any:
        """A note for the model, as this call's result."""
        return self.from_fallback(note)

    def can_keep(self, result: Any) -> bool:
        """Whether a copy of this tool's result could stand for the same call in a retry."""
        return True

    def from_kept(self, result: Any) -> Any:
        """The copy of an earlier call's result, as this call's."""
        return result

    # The last two are asked on the watchdog thread, of the calls in `Run.blocked_in`.

    loop: Any = None  # the event loop that has to agree with `is_idle`, if the call is on one

    def is_idle(self) -> bool | None:
        """Whether nothing is left that could ever end this call. None if it can't tell."""
        return None

    def explain(self) -> Explanation | tuple[str, str] | None:
        """The detail and the advice for a step that waits in this call, if the adapter knows."""
        return None
