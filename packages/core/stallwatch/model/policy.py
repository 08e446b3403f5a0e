"""What to do about a stuck step, and how the keys of `on_stall` and `budgets` pick steps.

A key is the name of a step or an agent, or a kind of step as in "kind:tool". Either holds for the
steps inside too. `on_stall` also takes a kind of incident, as in "incident:deadlock", and "*". They
count in that order, and among names or kinds the innermost step's wins.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar

from stallwatch.model.errors import SettingError

if TYPE_CHECKING:
    from stallwatch.model.incident import Incident

EVERY_OTHER, KIND, INCIDENT = "*", "kind:", "incident:"
RECOVERABLE = ("stall", "deadlock", "livelock", "runaway")


@dataclass(frozen=True, kw_only=True)
class Recover:
    """Run a stuck step again up to `retries` times, then use `fallback`, or else abort the run.

    `fallback(incident, input)` may be sync or async. What it returns stands as the step's result.
    """

    retries: int = 0
    fallback: Callable[[Incident, Any], Any] | None = None
    tells_model: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if type(self.retries) is not int or self.retries < 0:
            raise SettingError(f"retries: expected a whole number from 0, got {self.retries!r}")
        if self.fallback is not None and not callable(self.fallback):
            raise SettingError(f"fallback: expected a callable, got {type(self.fallback).__name__}")

    def retries_of(self, kind: str) -> int:
        return self.retries


class _NothingTwice(Recover):
    """The policy "recover": only a model call is made again, and the model is told of a tool."""

    tells_model = True

    def retries_of(self, kind: str) -> int:
        return self.retries if kind == "model" else 0


Policy = Recover | str

WORDS = {
    "alert": None,
    "abort": Recover(),
    "retry": Recover(retries=1),
    "recover": _NothingTwice(retries=1),
}


class Named(Protocol):
    """A step, as far as a key can pick it."""

    kind: str

    @property
    def own_names(self) -> tuple[str, ...]: ...
    def ancestry(self) -> Iterator[Self]: ...


S = TypeVar("S", bound=Named)


def keys_of(step: Named) -> tuple[str, ...]:
    return (*step.own_names, KIND + step.kind)


def lookup(table: Mapping[str, object], step: S, *, by_kind: bool = True) -> tuple[str, S] | None:
    """The key that holds for a step, and the step at or around it that the key means."""
    around = list(step.ancestry()) if table else []
    keys = [(name, each) for each in around for name in each.own_names]
    keys += [(KIND + each.kind, each) for each in around if by_kind]
    return next((found for found in keys if found[0] in table), None)


def key_of(given: object, *, incidents: bool = False) -> str:
    """A key as it is looked up. Only a step's own name has to be exact."""
    if not isinstance(given, str):
        raise ValueError(f"expected the name of a step as a key, got {given!r}")
    prefix, colon, kind = (part.strip().lower() for part in given.partition(":"))
    if prefix + colon not in (KIND, INCIDENT):
        return given
    if prefix + colon == INCIDENT and not incidents:
        raise ValueError(f"{given!r}: expected a step's name, or a kind of step as in 'kind:tool'")
    if prefix + colon == INCIDENT and kind not in RECOVERABLE:
        raise ValueError(f"{given!r}: expected an incident of kind {', '.join(RECOVERABLE)}")
    return prefix + colon + kind


@dataclass(frozen=True)
class Policies:
    """The `on_stall` setting. None stands for "alert": do nothing but report."""

    default: Recover | None = None
    table: Mapping[str, Recover | None] = field(default_factory=dict)

    @classmethod
    def parse(cls, value: object) -> Policies:
        if not isinstance(value, Mapping) or _is_recover(value):
            return cls(_policy(value))
        table = {key_of(key, incidents=True): _policy(policy) for key, policy in value.items()}
        return cls(table.pop(EVERY_OTHER, None), table)

    @property
    def recovers(self) -> bool:
        return any((self.default, *self.table.values()))

    @property
    def retries(self) -> bool:
        return any(policy and policy.retries for policy in (self.default, *self.table.values()))

    @property
    def retries_work(self) -> bool:
        """Whether anything but a model call is ever retried."""
        return any(p and p.retries_of("step") for p in (self.default, *self.table.values()))

    def of(self, step: Named, kind: str = "stall", *, by_kind: bool = True) -> Recover | None:
        """The policy for a step in an incident of this kind."""
        found = lookup(self.table, step, by_kind=by_kind)
        return self.table.get(found[0] if found else INCIDENT + kind, self.default)

    def forbids_retry(self, step: Named) -> bool:
        """Whether the step's own policy says that it must not run twice."""
        own = next((key for key in keys_of(step) if key in self.table), None)
        policy = None if own is None else self.table[own]
        return own is not None and not (policy and policy.retries_of(step.kind))


def _is_recover(table: Mapping[Any, Any]) -> bool:
    return set(table) == {"retries"} and isinstance(table["retries"], int)


def _policy(value: object) -> Recover | None:
    if isinstance(value, Recover):
        return value
    if isinstance(value, Mapping) and _is_recover(value):
        return Recover(**value)
    if isinstance(value, str) and value.strip().lower() in WORDS:
        return WORDS[value.strip().lower()]
    words = ", ".join(f'"{word}"' for word in WORDS)
    raise ValueError(f"expected {words} or Recover(...), got {value!r}")
