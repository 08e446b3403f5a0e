"""Which requests count as asking a model, and as the same request."""

import httpx
import pytest

from stallwatch.http.content import sieve
from stallwatch.http.headers import Target


def target(path, **headers):
    request = httpx.Request("POST", f"http://127.0.0.1{path}", json={}, headers=headers)
    return Target(request, in_model_step=True)


@pytest.mark.parametrize(
    ("path", "generates"),
    [
        ("/v1/chat/completions", True),
        ("/api/chat", True),
        ("/charges", False),
        ("/channels/7/messages", False),
    ],
)
def test_a_callbacks_own_post_inside_a_model_step_is_not_safe_to_repeat(path, generates):
    assert target(path).generates == generates


def test_the_same_request_under_another_key_is_another_call():
    first, again, other = (target("/v1/messages", authorization=key).mark for key in "aab")
    assert first == again != other


def test_pings_in_json_lines_are_no_content():
    has_content = sieve(httpx, {"content-type": "application/x-ndjson"}, model=True)
    chunks = [b'{"type":"ping"}\n', b"{}\n", b'{"type":"ping"}\n{"response":"ping"}\n']
    assert [has_content(chunk) for chunk in chunks] == [False, False, True]
