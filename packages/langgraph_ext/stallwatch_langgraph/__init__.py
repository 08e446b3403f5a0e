"""stallwatch for LangGraph: `graph.invoke(inputs, {"callbacks": [StallwatchCallback()]})`."""

from stallwatch.adapter import require

require("langgraph.pregel", extra="langgraph")

from stallwatch_langgraph.callback import StallwatchCallback  # noqa: E402
from stallwatch_langgraph.seams import attach, attach_to_loaded, install, seams  # noqa: E402

attach_to_loaded()

__all__ = ["StallwatchCallback", "attach", "install", "seams"]
