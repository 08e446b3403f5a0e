"""stallwatch for LangGraph: `graph.invoke(inputs, {"callbacks": [StallwatchCallback()]})`."""

from stallwatch.adapter import require

require("langgraph.pregel", extra="langgraph")

from stallwatch_langgraph.callback import StallwatchCallback  # noqa: E402
from stallwatch_langgraph.seams import attach, install, seams  # noqa: E402

# In `graph.stream(x, {"callbacks": [StallwatchCallback()]})` the method is looked up before the
# callback is made, so that would be too late.
attach()

__all__ = ["StallwatchCallback", "attach", "install", "seams"]
