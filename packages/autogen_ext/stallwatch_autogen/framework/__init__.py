"""The adapter for Microsoft Agent Framework, which is imported as `agent_framework`.

`seams` is the table, `calls` has agents, models and tools, and `workflows` their graphs.
"""

from agent_framework import BaseAgent, Workflow

from stallwatch_autogen.framework.seams import seams as adapter

__all__ = ["adapter", "refusal"]


def refusal(target: object) -> str | None:
    """Why an object of Agent Framework's can't be watched, if it can't."""
    if isinstance(target, BaseAgent | Workflow) or type(target).__name__ == "FunctionalWorkflow":
        return None
    if hasattr(target, "build"):
        return "watch the workflow that its build() returns"
    return "it is no agent or workflow; put the call in `with watchdog.run(name):`"
