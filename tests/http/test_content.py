import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch.http.content import LONG_LINE, Events

KEEP_ALIVES = [
    b": OPENROUTER PROCESSING\n\n",
    b": ping\r\n\r\n",
    b"\n",
    b"retry: 1000\n\n",
    b"data:\n\n",
    b"data: {}\n\n",
    b"data: [KEEP-ALIVE]\n\n",
    b'event: ping\ndata: {"type": "ping"}\n\n',
    b"event: ping\r\ndata: 2027-01-01 10:00:00\r\n\r\n",
    b'data: {"type":"keepalive","sequence_number":7}\n\n',
    b'event: response.in_progress\ndata: {"type":"response.in_progress"}\n\n',
    b'data: {"choices":[{"delta":{},"finish_reason":null}]}\n\n',
    b'data: {"choices": [{"delta": {"role": "assistant", "content": "", "refusal": null}}]}\n\n',
    b'data: {"choices":[]}\n\n',
]


def any_content(data, cuts):
    events, places = Events(), sorted({0, len(data), *(cut % len(data) for cut in cuts)})
    return sum(events(data[a:b]) for a, b in pairwise(places)) > 0


@given(st.lists(st.sampled_from(KEEP_ALIVES), min_size=1), st.lists(st.integers(0, 10_000)))
def test_keep_alives_are_no_content_however_they_are_cut(beats, cuts):
    assert not any_content(b"".join(beats), cuts)


@given(
    st.lists(st.sampled_from(KEEP_ALIVES), max_size=3),
    st.text(min_size=1) | st.sampled_from(["assistant", *map(bytes.decode, KEEP_ALIVES)]),
    st.sampled_from(["content", "reasoning_content"]),
    st.lists(st.integers(0, 10_000)),
)
def test_whatever_a_model_writes_is_content_however_it_is_cut(beats, text, field, cuts):
    event = json.dumps({"choices": [{"delta": {"role": "assistant", field: text}}]})
    assert any_content(b"".join(beats) + f"data: {event}\n\n".encode(), cuts)


@pytest.mark.parametrize(("start", "counts"), [(b"data: ", True), (b": ", False)])
def test_a_large_event_counts_while_it_arrives(start, counts):
    events = Events()
    events(start + b"x" * LONG_LINE)
    assert [events(b"x" * 100) for _ in range(3)] == [counts] * 3
