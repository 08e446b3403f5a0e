"""All that an adapter needs. An adapter translates; the core decides."""

from stallwatch.adapter.scopes import Mark, RunId, chosen, joins, scope
from stallwatch.adapter.seams import Seams, Wrapper, for_each_subclass, wrap_methods
from stallwatch.adapter.shells import Begin, as_scope, as_step, as_stream, begun, inside
from stallwatch.cpython.frames import innermost_own_line
from stallwatch.model.extras import require
from stallwatch.model.guard import fault, guarded, warn_once
from stallwatch.recovery.plans import AFTER_THE_WORK
from stallwatch.recovery.threads import PASS_THROUGH
from stallwatch.tracking.fingerprint import UNKNOWN, State, compare_by, latest, mark_of
from stallwatch.tracking.laps import reads_as_failure
from stallwatch.tracking.steps import CONTROL_FLOW, CURRENT, Run, Step, Wait, current
from stallwatch.tracking.streams import aiterate, closing_stream, iterate

__all__ = [
    "AFTER_THE_WORK",
    "CONTROL_FLOW",
    "CURRENT",
    "PASS_THROUGH",
    "UNKNOWN",
    "Begin",
    "Mark",
    "Run",
    "RunId",
    "Seams",
    "State",
    "Step",
    "Wait",
    "Wrapper",
    "aiterate",
    "as_scope",
    "as_step",
    "as_stream",
    "begun",
    "chosen",
    "closing_stream",
    "compare_by",
    "current",
    "fault",
    "for_each_subclass",
    "guarded",
    "innermost_own_line",
    "inside",
    "iterate",
    "joins",
    "latest",
    "mark_of",
    "reads_as_failure",
    "require",
    "scope",
    "warn_once",
    "wrap_methods",
]
