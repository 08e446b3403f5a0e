"""What a run has used, for its caps. A run has a `Usage` only if there are caps."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import Any

from stallwatch.model.caps import Caps
from stallwatch.tracking.repeats.places import place_of

MAX_SPENDERS = 200  # further names count towards the caps, but are not listed


@dataclass
class Spender:
    """All steps of one name, kind and place."""

    path: list[str]
    kind: str
    where: str | None
    calls: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Usage:
    def __init__(self, caps: Caps) -> None:
        self.caps = caps
        self.model_calls = self.tool_calls = self.tokens = 0
        self.spenders: dict[object, Spender] = {}
        self.passed: str | None = None  # the first of the counted caps to be passed
        self._with_people = 0.0
        self._asked_at = inf

    def note_start(self, step: Any) -> None:
        if step.kind == "tool" or (step.kind == "model" and not _is_wrapped(step)):
            self.note_call(step, step.kind)

    def note_call(self, step: Any, kind: str) -> None:
        if kind == "tool":
            self.tool_calls += 1
        else:
            self.model_calls += 1
        self._spender(step, kind).calls += 1
        self._check(step)

    def note_tokens(self, step: Any, tokens: int) -> None:
        if _is_wrapped(step):
            return
        self.tokens += tokens
        self._spender(step, "model").tokens += tokens
        self._check(step)

    def note_finish(self, step: Any, now: float) -> None:
        if self.caps.time < inf:
            spender = self._spender(step, step.kind)
            spender.seconds += now - step.started
            spender.calls += step.kind not in ("model", "tool")

    def note_people(self, waiting: bool, now: float) -> None:
        """Whether any step of the run is waiting for a person from now on."""
        self._with_people += max(now - self._asked_at, 0.0)
        self._asked_at = now if waiting else inf

    def time(self, started: float, now: float) -> float:
        return min(now, self._asked_at) - started - self._with_people

    def _check(self, step: Any) -> None:
        for name in ("model_calls", "tool_calls", "tokens") if self.passed is None else ():
            if getattr(self, name) > getattr(self.caps, name):
                self.passed = name
                step.run.look_soon(-inf)

    def _spender(self, step: Any, kind: str) -> Spender:
        parent = step.parent
        above = None if parent is None or parent.parent is None else parent.name
        key = (step.agent, above, step.name, kind)
        if (spender := self.spenders.get(key)) is None:
            if len(self.spenders) >= MAX_SPENDERS:
                return Spender([], kind, None)
            path = [name for name in dict.fromkeys(key[:3]) if name]
            spender = self.spenders.setdefault(key, Spender(path, kind, place_of(step)))
        return spender


def _is_wrapped(step: Any) -> bool:
    """A model around a model, as a cache or a router is, makes one call."""
    return step.parent is not None and step.parent.kind == "model"
