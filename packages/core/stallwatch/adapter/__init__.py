"""All that an adapter needs. An adapter translates; the core decides.

`table` holds the `Adapter`, `specs` and `rows` what its table is made of, and `running` the
wrappers that turn a spec into steps.
"""

from stallwatch.adapter.background import in_background
from stallwatch.adapter.detached import DetachedStep, OpenEndedRun
from stallwatch.adapter.marks import Mark, RunId, Tags, chosen, joins, scope
from stallwatch.adapter.rows import After, AllOrNone, Before, Compared, Pause, Tokens
from stallwatch.adapter.running import blocked_in, is_stopped, stopped_inside
from stallwatch.adapter.seams import Seams, Wrapper, wrap_methods
from stallwatch.adapter.specs import (
    Entry,
    Internal,
    InternalStep,
    Model,
    Spec,
    Tool,
    Work,
    call_of,
    next_try,
)
from stallwatch.adapter.table import Adapter
from stallwatch.adapter.wrappers import as_scope, as_step, as_stream, inside
from stallwatch.cpython.frames import innermost_own_line
from stallwatch.integrations.mcp import explain_mcp_wait
from stallwatch.model.extras import require
from stallwatch.model.guard import fault, guarded, warn_once
from stallwatch.recovery.effects import forbid_retry, keep_results
from stallwatch.recovery.replacements import STOPPED_CALL
from stallwatch.tracking.calls import Call
from stallwatch.tracking.remote import RemoteWait
from stallwatch.tracking.repeats import cut_off, distinct, start_over
from stallwatch.tracking.repeats.fingerprints import UNKNOWN, State, fingerprint
from stallwatch.tracking.repeats.notes import with_note
from stallwatch.tracking.repeats.prompts import ASK, RESULT
from stallwatch.tracking.steps import CURRENT, Run, Step, current
from stallwatch.tracking.streams import aiterate, arelay, closing_stream, iterate, relay

__all__ = [
    "ASK",
    "CURRENT",
    "RESULT",
    "STOPPED_CALL",
    "UNKNOWN",
    "Adapter",
    "After",
    "AllOrNone",
    "Before",
    "Call",
    "Compared",
    "DetachedStep",
    "Entry",
    "Internal",
    "InternalStep",
    "Mark",
    "Model",
    "OpenEndedRun",
    "Pause",
    "RemoteWait",
    "Run",
    "RunId",
    "Seams",
    "Spec",
    "State",
    "Step",
    "Tags",
    "Tokens",
    "Tool",
    "Work",
    "Wrapper",
    "aiterate",
    "arelay",
    "as_scope",
    "as_step",
    "as_stream",
    "blocked_in",
    "call_of",
    "chosen",
    "closing_stream",
    "current",
    "cut_off",
    "distinct",
    "explain_mcp_wait",
    "fault",
    "fingerprint",
    "forbid_retry",
    "guarded",
    "in_background",
    "innermost_own_line",
    "inside",
    "is_stopped",
    "iterate",
    "joins",
    "keep_results",
    "next_try",
    "relay",
    "require",
    "scope",
    "start_over",
    "stopped_inside",
    "warn_once",
    "with_note",
    "wrap_methods",
]
