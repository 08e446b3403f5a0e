import json

import pytest

from stallwatch.http.tokens import Tokens

REPLIES = {
    "OpenAI": [{"usage": {"prompt_tokens": 100, "completion_tokens": 23, "total_tokens": 123}}],
    "OpenAI's responses": [
        {"usage": {"input_tokens": 100, "output_tokens": 23, "total_tokens": 123}}
    ],
    "Anthropic": [
        {"usage": {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 1}},
        {"delta": {"text": '"total_tokens": 9999'}},
        {"usage": {"output_tokens": 23}},
    ],
    "Gemini": [{"usageMetadata": {"totalTokenCount": n}} for n in (101, 123)],
    "Bedrock": [{"usage": {"inputTokens": 100, "outputTokens": 23, "totalTokens": 123}}],
    "Ollama": [{"done": True, "prompt_eval_count": 100, "eval_count": 23}],
}


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("events", REPLIES.values(), ids=REPLIES)
def test_each_providers_usage_is_read_however_it_is_cut(events, size):
    body, tokens = "\n\n".join(map(json.dumps, events)).encode(), Tokens()
    for start in range(0, len(body), size):
        tokens.read(body[start : start + size])
    assert tokens.total == 123
