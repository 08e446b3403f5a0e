"""The limits that stallwatch enforces on calls to a model API."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Final

from stallwatch.model.durations import Duration, seconds
from stallwatch.model.errors import SettingError

_UNSET: Final[Any] = object()


def _count(value: object) -> int:
    number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if isinstance(number, bool) or not isinstance(number, int) or number < 1:
        raise ValueError(f"expected a whole number of 1 or more, got {value!r}")
    return number


def _or_off(parse: Callable[[object], Any]) -> Callable[[object], Any]:
    return lambda value: None if value is None else parse(value)


# A reasoning model can be quiet for ten minutes, before its first token or between two.
_FIELDS: dict[str, tuple[Callable[[object], Any], float]] = {
    "connect": (_or_off(seconds), 15.0),
    "first_byte": (_or_off(seconds), 900.0),
    "idle": (_or_off(seconds), 900.0),
    "total": (_or_off(seconds), 3600.0),
    "attempts": (_count, 3),
    "breaker_failures": (_or_off(_count), 10),
    "breaker_cooldown": (seconds, 30.0),
}


@dataclass(frozen=True, init=False)
class HttpLimits:
    """Deadlines, a retry limit and a circuit breaker. None turns a deadline or the breaker off.

    A limit that is given holds for every request. The defaults hold for model calls only.
    """

    connect: float | None
    first_byte: float | None
    idle: float | None
    total: float | None
    attempts: int
    breaker_failures: int | None
    breaker_cooldown: float

    def __init__(
        self,
        *,
        connect: Duration | None = _UNSET,
        first_byte: Duration | None = _UNSET,
        idle: Duration | None = _UNSET,
        total: Duration | None = _UNSET,
        attempts: int = _UNSET,
        breaker_failures: int | None = _UNSET,
        breaker_cooldown: Duration = _UNSET,
        **unknown: object,
    ) -> None:
        arguments = locals()
        if unknown:
            raise SettingError(f"{min(unknown)}: not an HTTP limit; they are {', '.join(_FIELDS)}")
        given = {name for name in _FIELDS if arguments[name] is not _UNSET}
        for name, (parse, default) in _FIELDS.items():
            try:
                vars(self)[name] = parse(arguments[name]) if name in given else default
            except ValueError as error:
                raise SettingError(f"{name}: {error}") from None
        vars(self)["_given"] = given

    def without_defaults(self) -> HttpLimits | None:
        """The limits for a request that is no model call, or None if that leaves none."""
        given = {name: getattr(self, name) for name in vars(self)["_given"]}
        off: dict[str, Any] = {field.name: None for field in fields(self)}
        off |= {"attempts": 1, "breaker_cooldown": self.breaker_cooldown}
        return HttpLimits(**off | given) if given else None
