"""The step and run attributes of the adapters that aren't tables yet."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from stallwatch.cpython.frames import count_as_ours
from stallwatch.model.errors import StallError
from stallwatch.tracking.calls import Call, Framework
from stallwatch.tracking.steps import Run, Step

CONTROL_FLOW: set[type[BaseException]] = set()
PASS_THROUGH: set[str] = set()
AFTER_THE_WORK: set[str] = set()


class _Old(Call):
    adopt: Any = None
    review: Any = None
    error_type = StallError

    @property
    def framework(self) -> Framework:  # type: ignore[override]
        return replace(
            Framework(error_type=self.error_type),
            control_flow=tuple(CONTROL_FLOW),
            pass_through=tuple(PASS_THROUGH),
            after_the_work=tuple(AFTER_THE_WORK),
        )

    def on_result(self, step: Any, result: Any) -> None:
        if self.review:
            self.review(result)

    def from_fallback(self, value: Any) -> Any:
        return self.adopt(value) if self.adopt else value


def _property(name: str) -> property:
    def put(step: Step, value: Any) -> None:
        step.origin = step.origin or _Old()
        setattr(step.origin, name, value)

    return property(lambda step: getattr(step.origin, name, getattr(_Old, name)), put)


class _Futures:
    def __init__(self, run: Run) -> None:
        self.run = run

    def __setitem__(self, step: Any, future: Any) -> None:
        step.future = future

    def __delitem__(self, step: Any) -> None:
        self.pop(step)

    def pop(self, step: Any, default: Any = None) -> None:
        if step.origin is not None:
            step.origin.future = None

    def items(self) -> list[tuple[Any, Any]]:
        return [(step, step.future) for step in list(self.run.steps)]  # type: ignore[attr-defined]


class _Blocked:
    def __init__(self, run: Run, hook: str) -> None:
        self.run, self.hook = run, hook

    def __setitem__(self, step: Step, ask: Any) -> None:
        self.pop(step)
        setattr(call := Call(), self.hook, ask)
        self.run.blocked_in[call] = step

    def pop(self, step: Step, default: Any = None) -> None:
        for call, each in list(self.run.blocked_in.items()):
            if each is step and self.hook in vars(call):
                self.run.blocked_in.pop(call, None)


count_as_ours("stallwatch_crewai")
count_as_ours("stallwatch_autogen")
setattr(Step, "error_type", property(Step.error_type.fget, _property("error_type").fset))  # type: ignore  # noqa: B010
for _name in ("adopt", "review", "rejoin", "future", "called_at"):
    setattr(Step, _name, _property(_name))
setattr(Run, "futures", property(_Futures))  # noqa: B010
setattr(Run, "idle", property(lambda run: _Blocked(run, "is_idle")))  # noqa: B010
setattr(Run, "hints", property(lambda run: _Blocked(run, "explain")))  # noqa: B010
