"""What to do about a stuck step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stallwatch.model.errors import SettingError
from stallwatch.model.incident import Incident

EVERY_OTHER = "*"


@dataclass(frozen=True, kw_only=True)
class Recover:
    """Run a stuck step again up to `retries` times, then use `fallback`, or else abort the run.

    `fallback(incident, input)` may be sync or async. What it returns stands as the step's result.
    """

    retries: int = 0
    fallback: Callable[[Incident, Any], Any] | None = None

    def __post_init__(self) -> None:
        if type(self.retries) is not int or self.retries < 0:
            raise SettingError(f"retries: expected a whole number from 0, got {self.retries!r}")
        if self.fallback is not None and not callable(self.fallback):
            raise SettingError(f"fallback: expected a callable, got {type(self.fallback).__name__}")


Policy = Recover | str

_BY_WORD = {"alert": None, "abort": Recover(), "retry": Recover(retries=1)}


@dataclass(frozen=True)
class Policies:
    """The `on_stall` setting. None stands for "alert": do nothing but report."""

    default: Recover | None = None
    by_name: Mapping[str, Recover | None] = field(default_factory=dict)

    @classmethod
    def parse(cls, value: object) -> Policies:
        if not isinstance(value, Mapping) or _is_recover(value):
            return cls(_policy(value))
        by_name = {name: _policy(policy) for name, policy in value.items()}
        return cls(by_name.pop(EVERY_OTHER, None), by_name)

    @property
    def recovers(self) -> bool:
        return any((self.default, *self.by_name.values()))

    def of(self, names: Iterable[str]) -> Recover | None:
        """The policy of the first name that has one of its own."""
        return next((self.by_name[name] for name in names if name in self.by_name), self.default)

    def forbids_retry(self, names: Iterable[str]) -> bool:
        """Whether a step of these names must not run twice, and so nothing around it either."""
        own = next((name for name in names if name in self.by_name), None)
        return own is not None and not getattr(self.by_name[own], "retries", 0)


def _is_recover(table: Mapping[Any, Any]) -> bool:
    return set(table) == {"retries"} and isinstance(table["retries"], int)


def _policy(value: object) -> Recover | None:
    if isinstance(value, Recover):
        return value
    if isinstance(value, Mapping) and _is_recover(value):
        return Recover(**value)
    if isinstance(value, str) and value.strip().lower() in _BY_WORD:
        return _BY_WORD[value.strip().lower()]
    raise ValueError(f'expected "alert", "abort", "retry" or Recover(...), got {value!r}')
