import base64
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch.http.clients.framing import Framing
from stallwatch.http.content import LONG_EVENT, ServerSentEvents, sieve
from support.http_server import aws_message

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
    b'data: {"choices":[{"delta":{"content":null,"role":"assistant"}}]}\n\n',
    b'data: {"choices":[{"delta":{"role":"assistant","reasoning":" \\n"}}]}\n\n',
]


def any_content(data, cuts):
    events, places = ServerSentEvents(), sorted({0, len(data), *(cut % len(data) for cut in cuts)})
    return sum(events(data[a:b]) for a, b in pairwise(places)) > 0


@given(st.lists(st.sampled_from(KEEP_ALIVES), min_size=1), st.lists(st.integers(0, 10_000)))
def test_keep_alives_are_no_content_however_they_are_cut(beats, cuts):
    assert not any_content(b"".join(beats), cuts)


@given(
    st.lists(st.sampled_from(KEEP_ALIVES), max_size=3),
    (st.text() | st.sampled_from(["assistant", *map(bytes.decode, KEEP_ALIVES)])).filter(str.strip),
    st.sampled_from(["content", "reasoning_content"]),
    st.lists(st.integers(0, 10_000)),
)
def test_whatever_a_model_writes_is_content_however_it_is_cut(beats, text, field, cuts):
    event = json.dumps({"choices": [{"delta": {"role": "assistant", field: text}}]})
    assert any_content(b"".join(beats) + f"data: {event}\n\n".encode(), cuts)


@pytest.mark.parametrize(("start", "counts"), [(b"data: ", True), (b": ", False)])
def test_a_large_event_counts_while_it_arrives(start, counts):
    events = ServerSentEvents()
    events(start + b"x" * LONG_EVENT)
    assert [events(b"x" * 100) for _ in range(3)] == [counts] * 3


SSE, LINES, JSON = "text/event-stream", "application/x-ndjson", "application/json"


def anthropic(**delta):
    return {"type": "content_block_delta", "index": 1, "delta": delta}


def gemini(**part):
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, "index": 0}]}


def cohere(kind, **message):
    return {"type": kind, "delta": {"message": message}}


def ollama(text):
    return {"model": "m", "message": {"role": "assistant", "content": text}, "done": False}


def judged(media, event, model=True):
    """Whether it is content, and the status that it stands for."""
    text = json.dumps(event)
    judge = sieve(None, {"content-type": media}, model=model)
    return judge((f"data: {text}\n\n" if media == SSE else f"{text}\n").encode()), judge.error


@pytest.mark.parametrize(
    ("media", "event"),
    [
        (SSE, lambda text: anthropic(type="input_json_delta", partial_json=text)),
        (SSE, lambda text: anthropic(type="thinking_delta", thinking=text)),
        (SSE, lambda text: anthropic(type="text_delta", text=text)),
        (SSE, lambda text: {"type": "response.output_text.delta", "item_id": "i", "delta": text}),
        (SSE, lambda text: gemini(text=text, thought=True) | {"responseId": "r"}),
        (SSE, lambda text: cohere("content-delta", content={"text": text})),
        (SSE, lambda text: {"choices": [{"index": 0, "text": text, "logprobs": None}]}),
        (SSE, lambda text: {"choices": [{"delta": {"content": [{"type": "text", "text": text}]}}]}),
        (SSE, lambda a: {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": a}}]}}]}),
        (LINES, ollama),
        (LINES, lambda text: {"model": "m", "response": text, "done": False}),
    ],
)
def test_each_providers_delta_is_content_only_with_something_in_it(media, event):
    assert [judged(media, event(text)) for text in ("", " ", " a")] == [
        *[(False, 0)] * 2,
        (True, 0),
    ]


@pytest.mark.parametrize(
    "event",
    [
        {"choices": [], "prompt_filter_results": [{"prompt_index": 0}]},
        {"type": "response.reasoning_summary_part.added", "part": {"text": ""}},
        {"type": "response.queued", "response": {"id": "r", "error": None}},
        {"usageMetadata": {"promptTokenCount": 9}, "modelVersion": "m"},
        cohere("message-start", role="assistant", content=[]),
    ],
)
def test_preambles_are_no_content(event):
    assert judged(SSE, event) == (False, 0)


@pytest.mark.parametrize("event", [{"percent": 5}, {"delta": 0}, [1], "text", {"error": None}])
def test_an_unknown_format_is_content(event):
    assert judged(SSE, event) == (True, 0)


@pytest.mark.parametrize(
    ("media", "event", "status"),
    [
        (SSE, {"type": "error", "error": {"type": "overloaded_error"}}, 500),
        (SSE, {"type": "error", "error": {"type": "rate_limit_error"}}, 429),
        (SSE, {"type": "error", "error": {"type": "invalid_request_error"}}, 400),
        (SSE, {"error": {"code": 502}, "choices": [{"finish_reason": "error"}]}, 502),
        (SSE, {"error": {"code": 503, "status": "UNAVAILABLE"}}, 503),
        (SSE, {"type": "error", "code": "server_error", "message": "m"}, 500),
        (SSE, {"type": "response.failed", "response": {"error": {"code": "invalid_prompt"}}}, 400),
        (SSE, {"object": "error", "type": "BadRequestError", "code": 400}, 400),
        (LINES, {"error": "the runner has stopped"}, 500),
        (JSON, {"error": {"code": 429, "message": "m"}}, 429),
    ],
)
def test_an_error_in_a_models_reply_stands_for_a_status(media, event, status):
    assert judged(media, event) == (False, status)
    assert judged(media, event, model=False) == (True, 0)


def test_pings_in_json_lines_are_no_content():
    has_content = sieve(None, {"content-type": LINES}, model=True)
    chunks = [b'{"type":"ping"}\n', b"{}\n", b'{"type":"ping"}\n{"response":"ping"}\n']
    assert [has_content(chunk) for chunk in chunks] == [False, False, True]


def wrapped(event):
    return aws_message("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (aws_message("messageStart", {"role": "assistant", "p": "abc"}), (False, 0)),
        (aws_message("contentBlockDelta", {"delta": {"text": ""}, "p": "abc"}), (False, 0)),
        (aws_message("contentBlockDelta", {"delta": {"text": "a"}}), (True, 0)),
        (wrapped({"type": "ping"}), (False, 0)),
        (wrapped(anthropic(type="text_delta", text="a")), (True, 0)),
        (aws_message("throttlingException", {"message": "m"}), (False, 429)),
        (aws_message("modelStreamErrorException", {"message": "m"}), (False, 500)),
        (aws_message("validationException", {"message": "m"}), (False, 400)),
    ],
    ids=range(8),
)
def test_bedrocks_messages_are_judged_however_they_are_cut(message, expected):
    for cut in range(1, len(message)):
        judge = sieve(None, {"content-type": "application/vnd.amazon.eventstream"}, model=True)
        assert (judge(message[:cut]), judge(message[cut:]), judge.error) == (False, *expected)


@given(st.lists(st.binary(min_size=1, max_size=40), max_size=5), st.lists(st.integers(0, 999)))
def test_a_chunked_body_is_found_however_it_is_cut(chunks, cuts):
    wire = b"".join(b"%x;a=b\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks) + b"0\r\n"
    framing = Framing(chunked=True, length=None)
    places, body = sorted({0, len(wire), *(cut % len(wire) for cut in cuts)}), b""
    for start, end in pairwise(places):
        assert not framing.ended
        body += framing(wire[start:end])
    assert (body, framing.ended) == (b"".join(chunks), True)
