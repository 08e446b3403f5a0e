"""The adapter for AutoGen from 0.5 on: `autogen-core`, `autogen-agentchat` and gRPC workers.

`seams` is the table. Teams, turns and calls are specs; the rest follows a runtime's messages.
"""

from stallwatch.adapter import require

require("autogen_core", extra="autogen")

from stallwatch_autogen.agentchat.base import is_a  # noqa: E402
from stallwatch_autogen.agentchat.interventions import StallwatchIntervention  # noqa: E402
from stallwatch_autogen.agentchat.seams import adapter  # noqa: E402

__all__ = ["StallwatchIntervention", "adapter", "refusal"]

_WATCHABLE = ("BaseGroupChat", "ChatAgent", "SingleThreadedAgentRuntime", "GrpcWorkerAgentRuntime")


def refusal(target: object) -> str | None:
    """Why an object of AutoGen's can't be watched, if it can't."""
    if any(is_a(target, name) for name in _WATCHABLE):
        return None
    if is_a(target, "BaseAgent"):
        return "watch the runtime that it is registered with"
    return "it is no group chat, chat agent or runtime; put the call in `with watchdog.run(name):`"
