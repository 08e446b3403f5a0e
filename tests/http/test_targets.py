"""Which requests count as asking a model, as safe to repeat, and as the same request."""

import json

import pytest

from stallwatch.http.target import Target

SDK = {"user-agent": "OpenAI/Python", "x-stainless-lang": "python"}


def target(path, body=None, headers=(), method="POST", in_model_step=True):
    data = json.dumps(body or {}).encode()
    return Target(method, "http", "h", path, dict(headers), data, in_model_step=in_model_step)


@pytest.mark.parametrize(
    ("path", "generates"),
    [
        ("/v1/chat/completions", True),
        ("/api/chat", True),
        ("/model/amazon.nova-lite-v1%3A0/converse-stream", True),
        ("/v1beta/models/gemini:streamGenerateContent?alt=sse", True),
        ("/charges", False),
        ("/channels/7/messages", False),
    ],
)
def test_a_callbacks_own_post_inside_a_model_step_is_not_safe_to_repeat(path, generates):
    assert target(path).is_safe_to_repeat(trust_path=False) == generates


@pytest.mark.parametrize(
    ("path", "body", "safe"),
    [
        ("/v1/responses", {"input": '{"background": true}', "background": False}, True),
        ("/openai/responses?api-version=1", {"tools": [{"type": "web_search"}]}, True),
        ("/v1/messages?beta=true", {"tools": [{"name": "conversation"}]}, True),
        ("/openai/deployments/d/embeddings", {}, True),
        ("/v1/responses", {"background": True}, False),
        ("/v1/responses", {"conversation": "conv_1"}, False),
        ("/v1/responses", {"tools": [{"type": "function"}, {"type": "mcp"}]}, False),
        ("/v1/responses", {"tools": [{"type": "not_yet_invented"}]}, False),
        ("/v1/messages", {"mcp_servers": [{"name": "crm"}]}, False),
        ("/v1/threads/t1/messages", {}, False),
        ("/v1/agents/completions", {}, False),
        ("/v1/messages/batches", {}, False),
    ],
)
def test_an_sdks_request_is_safe_to_repeat_only_if_it_has_no_effects(path, body, safe):
    assert target(path, body, SDK, in_model_step=False).is_safe_to_repeat(trust_path=False) == safe


@pytest.mark.parametrize("header", ["authorization", "x-goog-api-key", "x-portkey-virtual-key"])
def test_the_same_request_under_another_key_is_another_call(header):
    first, again, other = (
        target("/v1/messages", headers={header: key, "x-request-id": str(n)}).account()
        for n, key in enumerate("aab")
    )
    assert first == again != other


def test_a_new_aws_signature_is_the_same_account():
    signed = "AWS4-HMAC-SHA256 Credential={}/20270102, SignedHeaders=host, Signature={}"
    first, again, other = (
        target(
            "/", headers={"authorization": signed.format(key, n), "x-amz-date": str(n)}
        ).account()
        for n, key in enumerate("aab")
    )
    assert first == again != other


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_what_a_model_step_fetches_on_the_side_is_no_model_call(method):
    assert not target("/picture.png", method=method).model
