import pickle

import pytest

from stallwatch_autogen import StallwatchIntervention
from stallwatch_crewai import StallwatchStepCallback
from stallwatch_langgraph import StallwatchCallback


@pytest.mark.parametrize(
    "kind", [StallwatchCallback, StallwatchStepCallback, StallwatchIntervention]
)
def test_each_frameworks_mark_can_be_pickled(watch, kind):
    copy = pickle.loads(pickle.dumps(kind(dog := watch(), run_id="order-17")))
    mark = getattr(copy, "mark", copy)
    assert (type(copy), mark.watchdog, mark.run_id) == (kind, dog, "order-17")
