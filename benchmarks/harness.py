"""How a `cases_*.py` file declares its benchmarks."""

import contextlib
import inspect


def compared(*variants):
    """`case(variant)` returns a job, or yields it. Each variant is set against the first.

    Each gets a process of its own, and the one called "bare" must never import stallwatch.
    """

    def declare(case):
        if inspect.isgeneratorfunction(case):
            case.prepare = contextlib.contextmanager(case)
        else:
            case.prepare = lambda variant: contextlib.nullcontext(case(variant))
        case.variants = variants
        return case

    return declare


def figures(case):
    """`case()` yields lines of figures."""
    case.variants = ()
    return case
