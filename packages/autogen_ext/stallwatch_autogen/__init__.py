"""stallwatch for AutoGen: `watch(team)`, or `intervention_handlers=[StallwatchIntervention()]`.

Each member of the AutoGen family has a subpackage, which is imported only when it is needed.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

from stallwatch import Watchdog
from stallwatch.adapter import RunId

if TYPE_CHECKING:
    from stallwatch_autogen.agentchat import StallwatchIntervention

__all__ = ["StallwatchIntervention", "watch"]

T = TypeVar("T")

# The package that a class or one of its bases comes from -> the subpackage that watches it.
# That has an `adapter`, and a `refusal` function.
_ADAPTERS = {
    **dict.fromkeys(("autogen_core", "autogen_agentchat", "autogen_ext"), "agentchat"),
    "autogen": "classic",
    "agent_framework": "framework",
}


def watch(target: T, watchdog: Watchdog | None = None, *, run_id: RunId | None = None) -> T:
    """Watch an agent, a team, a workflow or a runtime, and all that it starts. Returns `target`.

    `run_id` is the id of its runs, or a function from a run's task or first message to its id.
    """
    kind = type(target)
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    if isinstance(target, type):
        refusal = f"pass an instance of {target.__name__}, not the class"
    elif name := next(filter(None, map(_ADAPTERS.get, packages)), None):
        member = import_module(f"{__name__}.{name}")
        if (refusal := member.refusal(target)) is None:
            member.adapter.watch(target, watchdog, run_id)
            return target
    elif "ag2" in packages:
        refusal = "AG2 1.x has no adapter; put the call in `with watchdog.run(name):`"
    else:
        refusal = "expected an AutoGen team, agent, workflow or runtime"
    raise TypeError(f"stallwatch can't watch this {kind.__name__}: {refusal}")


def __getattr__(name: str) -> Any:
    if name != "StallwatchIntervention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # The extra that is advised otherwise would replace a classic install.
    if not find_spec("autogen_core") and any(map(find_spec, ("autogen", "agent_framework"))):
        raise ImportError(f"{name} is for autogen-core; here, use {__name__}.watch(agent)")
    return import_module(f"{__name__}.agentchat").StallwatchIntervention
