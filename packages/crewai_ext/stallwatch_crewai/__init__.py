"""stallwatch for CrewAI: `Crew(..., step_callback=StallwatchStepCallback())`, or `watch(flow)`."""

from stallwatch.adapter import require

require("crewai", extra="crewai")

from stallwatch_crewai.marks import StallwatchStepCallback, watch  # noqa: E402
from stallwatch_crewai.seams import attach, install, seams  # noqa: E402

__all__ = ["StallwatchStepCallback", "attach", "install", "seams", "watch"]
