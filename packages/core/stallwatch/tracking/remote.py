"""A wait for a reply from another process of a shared run."""

from __future__ import annotations

from typing import Any

from stallwatch.tracking.steps import Step, Wait


class RemoteWait(Wait):
    """`name` is that of the step which answers, and is used only once. The reply completes
    `future`. The sender may have a timeout, so the wait counts as timed; `store.stack_waits`
    declares one that isn't, once the stacks have shown that."""

    __slots__ = ("future", "taken")

    def __init__(self, step: Step, name: str, future: Any) -> None:
        super().__init__(step, (name,), any=False, timed=True)
        self.future = future
        self.taken = False  # whether another process has been seen to have that step open

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        self.step.run.awaited.pop(self.names[0], None)

    def explain(self, recipient: str) -> tuple[str, str]:
        """The detail and the advice for a sender that has waited too long."""
        run, sent = self.step.run, f"its message to {recipient}"
        if not run.host.settings.store:
            return f"has no reply to {sent}", "give all workers one store, to see what it does"
        if self.names[0] in run.elsewhere:
            return f"waits for the worker that has {sent}", "look at that worker's alert"
        if self.taken:
            detail = f"the worker that took {sent} is gone, or its reply was lost"
            return detail, "check on that worker; no sender is told when one goes"
        advice = f'check that a worker has registered "{recipient}", and is watched'
        return f"no watched worker has taken {sent}", advice
