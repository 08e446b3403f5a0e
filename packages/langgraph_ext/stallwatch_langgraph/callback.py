"""The callback that marks a call as watched."""

from __future__ import annotations

from typing import Any

from langchain_core.callbacks import BaseCallbackHandler

from stallwatch import Watchdog
from stallwatch.adapter import Mark, RunId, current, warn_once


class StallwatchCallback(Mark, BaseCallbackHandler):
    """Watches each call that has it among its callbacks, and all that the call starts.

    It is only a marker: a callback can't run a step again, and costs more than the wrappers in
    `seams` do. `run_id` is the id of each run, or a function that makes it from the call's input.
    """

    run_inline = True
    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = True
    ignore_retry = ignore_custom_event = True

    def __init__(self, watchdog: Watchdog | None = None, *, run_id: RunId | None = None) -> None:
        super().__init__(watchdog, run_id)

    @property
    def ignore_chain(self) -> bool:
        return current() is not None

    def on_chain_start(self, *args: Any, **details: Any) -> None:
        if details.get("parent_run_id") is None:
            name = details.get("name") or "this runnable"
            warn_once(f"of {name}, only the graphs, chains, tools and models inside are watched")


def ours_among(*callbacks: Any) -> StallwatchCallback | None:
    """Each argument is None, a list of handlers, or a manager."""
    for each in callbacks:
        for handler in getattr(each, "handlers", each) or ():
            if isinstance(handler, StallwatchCallback):
                return handler
    return None


def without_ours(callbacks: Any) -> Any:
    if not hasattr(callbacks, "handlers"):
        return [handler for handler in callbacks if not isinstance(handler, StallwatchCallback)]
    manager = callbacks.copy()
    while handler := ours_among(manager):
        manager.remove_handler(handler)
    return manager
