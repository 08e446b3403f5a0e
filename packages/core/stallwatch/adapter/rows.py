"""The rows of an adapter's table that are no specs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stallwatch.adapter.wrappers import inside
from stallwatch.model.guard import fault, guarded
from stallwatch.tracking.steps import Step, current

Function = Callable[..., Any]


@dataclass(frozen=True)
class Pause:
    """A function that is meant to be quiet: a rate limiter, or with `human` a prompt."""

    human: bool = False

    def __call__(self, original: Function) -> Function:
        wrapped: Function = inside(_asking if self.human else _pausing)(original)
        return wrapped


@contextmanager
def _pausing(step: Step, *args: Any) -> Iterator[None]:
    step.heartbeat()  # a step that is being stopped doesn't sit out the pause
    with step.paused():
        yield


@contextmanager
def _asking(parent: Step, *args: Any) -> Iterator[None]:
    """The step is never the current one. The calls that act on the person's answer, and the
    parent's other branches, are then beside it, and have no share in its pause."""
    step = Step("human input", parent, "human").open()
    try:
        with step.paused(human=True):
            yield
    finally:
        step.close()


@dataclass(frozen=True)
class Tokens:
    """A function that a model's tokens pass through.

    `read` gets its arguments, and returns the new text, True for other content, or None.
    """

    read: Callable[..., str | bool | None]

    def __call__(self, original: Function) -> Function:
        read = self.read

        def on_token(*args: Any, **kwargs: Any) -> Any:
            if (step := current()) is not None:
                try:
                    if content := read(*args, **kwargs):
                        step.streamed(None if content is True else content)
                except Exception as error:
                    fault("reading a token", error)
                if step.recovery is not None:
                    step.heartbeat()  # a stream that is being stopped ends here
            return original(*args, **kwargs)  # a coroutine is handed back as it is

        return on_token


@dataclass(frozen=True)
class Before:
    """A sync function whose arguments `see` gets first, in a watched run or not."""

    see: Callable[..., object]

    def __call__(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                self.see(*args, **kwargs)
            except Exception as error:
                fault("reading a call", error)
            return original(*args, **kwargs)

        return call


@dataclass(frozen=True)
class After:
    """Like `Before`, once the function has returned. `see` gets the result first."""

    see: Callable[..., object]

    def __call__(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with guarded("reading a call"):
                self.see(result, *args, **kwargs)
            return result

        return call


@dataclass(frozen=True)
class Compared:
    """A class whose objects are compared by what `reduce` returns: all but ids and times.

    A list of a `message` class is a history.
    """

    reduce: Callable[[Any], object]
    message: bool = False


class AllOrNone(dict[Any, Any]):
    """Rows that work only together: if one place is missing, none is wrapped."""
