"""CrewAI's own slow work: memory, knowledge and event listeners.

A crew's answer doesn't depend on a memory save or a listener, and either may outlast the crew.
So each is a background run: it is watched to its end, and stopping it leaves the crew alone.
"""

from collections.abc import Callable
from functools import lru_cache, partial, update_wrapper
from typing import Any

from stallwatch.adapter import CURRENT, Step, in_background
from stallwatch_crewai.base import EmitsEvents, adapter


class Lookup(EmitsEvents):
    """Work whose result is a list. Without it the crew goes on as if nothing had been found."""

    kind = "internal"
    name: str

    def begin(self, *args: Any, **kwargs: Any) -> Step:
        return self.new_step(self.name)

    def from_fallback(self, value: Any) -> Any:
        return value if isinstance(value, list) else []


def named(name: str) -> type[Lookup]:
    return type("Lookup", (Lookup,), {"name": name})


def saving(original: Callable[..., Any], *, awaited: bool = False) -> Callable[..., Any]:
    return in_background(adapter.wrapper(named("memory save"))(original), awaited=awaited)


class Listener(EmitsEvents):
    kind = "listener"

    def begin(self, *args: Any) -> Step:
        self.owner = handler = getattr(self.original, "func", self.original)
        return self.new_step(getattr(handler, "__name__", type(handler).__name__))


@lru_cache(maxsize=256)  # CrewAI keeps the signatures of as many, by the function
def _watched(handler: Any, is_async: bool) -> Any:
    if (getattr(handler, "__module__", None) or "").startswith("crewai."):
        return handler
    wrap = adapter.wrapper(Listener, "async call" if is_async else "call")
    return update_wrapper(in_background(wrap(handler)), handler, updated=())


def _calling(is_async: bool, original: Callable[..., Any]) -> Callable[..., Any]:
    def call(bus: Any, source: Any, event: Any, handlers: Any, *args: Any) -> Any:
        # The listeners to tokens run inside the model's step.
        if CURRENT.get() is not None and event.type != "llm_stream_chunk":
            handlers = [_watched(handler, is_async) for handler in handlers]
        return original(bus, source, event, handlers, *args)

    return call


calling_listeners, calling_async_listeners = partial(_calling, False), partial(_calling, True)
