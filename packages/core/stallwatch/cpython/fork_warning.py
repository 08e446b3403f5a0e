"""Keeps our threads from being the cause of Python's warning about a fork, which 3.12 brought.

A child needs nothing that they hold: our locks are made anew in it, and they import nothing. Ending
them for the fork would not do, since some releases count the threads only after the handlers that
would start them again. So a filter is put first just before each fork, and counts again when
the warning comes. By then a library may have ended its own threads, as OpenBLAS does.
"""

from __future__ import annotations

import os
import sys
import warnings
from contextlib import suppress
from typing import Any

from stallwatch.cpython.threads import count_programs_threads


class _AboutOurThreads:
    """Stands in for a filter's regular expression."""

    pattern = "(?!)"  # for code that copies the filters to another process

    def match(self, message: str) -> bool:
        with suppress(OSError):
            if "is multi-threaded, use of fork" in message and count_programs_threads() == 1:
                remove_filter()  # not otherwise, or the search would skip the filter after it
                return True
        return False


_FILTER = ("ignore", _AboutOurThreads(), DeprecationWarning, None, 0)


def _filters() -> Any:
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()


def _add_filter() -> None:
    remove_filter()
    with suppress(OSError):
        if len(os.listdir("/proc/self/task")) > count_programs_threads():
            _filters().insert(0, _FILTER)


def remove_filter() -> None:
    with suppress(ValueError):
        _filters().remove(_FILTER)


if sys.version_info >= (3, 12) and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_add_filter, after_in_child=remove_filter)
