"""stallwatch for AutoGen: `watch(team)`, or `intervention_handlers=[StallwatchIntervention()]`."""

from stallwatch.adapter import require

require("autogen_core", extra="autogen")

from stallwatch_autogen.api import StallwatchIntervention, watch  # noqa: E402
from stallwatch_autogen.internals import seams  # noqa: E402
from stallwatch_autogen.wrappers import attach, install, probe  # noqa: E402

__all__ = ["StallwatchIntervention", "attach", "install", "probe", "seams", "watch"]
