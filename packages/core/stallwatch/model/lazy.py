"""`functools.cached_property` without its lock, which on 3.11 a fork can leave held for good."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, owner: object, kind: object = None) -> T:
        value = vars(owner)[self._compute.__name__] = self._compute(owner)
        return value
