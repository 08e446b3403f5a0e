"""Background runs: for work that a run sets off, and that its result doesn't depend on.

Such work may outlast the run, and stopping it must not cost the run its result. So it is a run of
its own, named after the one that set it off.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stallwatch.model.errors import StallError
from stallwatch.tracking.calls import Call
from stallwatch.tracking.steps import CURRENT, Run, Step

SUFFIX = " (background)"


def in_background(original: Callable[..., Any], *, awaited: bool = False) -> Callable[..., Any]:
    """Make each call from a watched run, open or ended, in a background run.

    `awaited` says that the calling step waits for the call, and so is meant to be quiet. An abort
    raises a plain `StallError`, which a framework treats like any other failure of this work.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if (source := CURRENT.get()) is None:
            return original(*args, **kwargs)
        with _run_for(source, awaited):
            return original(*args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        if (source := CURRENT.get()) is None:
            return await original(*args, **kwargs)
        with _run_for(source, awaited):
            return await original(*args, **kwargs)

    return acall if inspect.iscoroutinefunction(original) else call


@contextmanager
def _run_for(source: Step, awaited: bool) -> Iterator[None]:
    first = source.run
    run = Run(first.host, first.name.removesuffix(SUFFIX) + SUFFIX, None)
    run.agent, run.ids, run.origin = source.agent, first.ids, Call()
    run.origin.called_at = next(filter(None, (each.called_at for each in source.origins())), None)
    token = CURRENT.set(source if awaited else None)
    try:
        with run:
            yield
    except StallError as error:
        raise StallError(error.incident) from None
    finally:
        CURRENT.reset(token)
