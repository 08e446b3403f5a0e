"""How long a step may be quiet."""

from __future__ import annotations

from math import inf

from stallwatch.model.policy import lookup
from stallwatch.model.settings import Settings
from stallwatch.tracking.steps import Step


def budget_of(step: Step, settings: Settings) -> float | None:
    """The budget that the user gave this step, or one around it."""
    found = lookup(settings.budgets, step) if settings.budgets else None
    return settings.budgets[found[0]] if found else None


def allowances(step: Step, settings: Settings) -> tuple[float, float | None]:
    """Until when a step is meant to be quiet, and the budget that it runs under."""
    excused = inf if step.parked else -inf
    for each in step.lineage():
        excused = max(excused, inf if each.pauses else each.excused)
    budget = budget_of(step, settings)
    io = step.io  # the step may let go of it at any moment
    if budget is None and (step.kind == "model" if io is None else io.connected):
        budget = settings.model_patience
    return excused, budget
