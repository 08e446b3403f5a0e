"""The callback that marks a call as watched."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler

from stallwatch import Step, Watchdog
from stallwatch.adapter import Mark, RunId, current, guarded


class StallwatchCallback(Mark, BaseCallbackHandler):
    """Watches each call that has it among its callbacks, and all that the call starts.

    In a graph it is only a marker: a callback can't run a step again, and costs more than the
    wrappers in `seams` do. Any other runnable becomes a run through the chain events below.
    """

    run_inline = True
    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = True
    ignore_retry = ignore_custom_event = True

    def __init__(self, watchdog: Watchdog | None = None, *, run_id: RunId | None = None) -> None:
        from stallwatch_langgraph.seams import attach

        super().__init__(watchdog, run_id)
        self._chains: dict[UUID, Step] = {}
        attach()

    @property
    def ignore_chain(self) -> bool:
        return not self._chains and current() is not None

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **details: Any) -> None:
        if current() is None and details.get("parent_run_id") is None:
            with guarded("opening a run"):
                run = self.watchdog.run(details.get("name") or "chain", id=self.id_for(inputs))
                self._chains[run_id] = run
                run.open().bind()

    def on_chain_end(self, *args: Any, run_id: UUID, **details: Any) -> None:
        if run := self._chains.pop(run_id, None):
            run.close()

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if run := self._chains.pop(run_id, None):
            run.close(error)


def ours_among(*callbacks: Any) -> Iterator[StallwatchCallback]:
    """Each argument is None, a list of handlers, or a manager."""
    for each in callbacks:
        for handler in getattr(each, "handlers", each) or ():
            if isinstance(handler, StallwatchCallback):
                yield handler


def without_ours(callbacks: Any) -> Any:
    if not hasattr(callbacks, "handlers"):
        return [handler for handler in callbacks if not isinstance(handler, StallwatchCallback)]
    manager = callbacks.copy()
    for handler in list(ours_among(callbacks)):
        manager.remove_handler(handler)
    return manager
