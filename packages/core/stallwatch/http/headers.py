"""What a request's and a response's headers say. Of a URL, only the host is ever shown."""

from __future__ import annotations

import math
import re
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from stallwatch.http.content import is_event_stream
from stallwatch.model.names import plain

# Paths that only a model API has. Others, such as /v1/messages, may as well send an SMS.
_MODEL_PATH = re.compile(
    r"(/chat/completions|/v1/completions|/v1/embeddings|:(streamG|g)enerateContent)/?$"
)
_GENERATION_PATH = re.compile(r"/(completions|responses|messages|embeddings|chat|generate)/?$")
# Enough inside a model's step, though a callback may post to any service from there.
_LIKELY_MODEL_PATH = re.compile(r"(/v1/(messages|responses)|/api/(chat|generate))/?$")
_ACCOUNT = ("authorization", "x-api-key", "api-key", "openai-organization", "openai-project")
_MODEL_CLIENT = re.compile(
    r"openai|anthropic|groq|cerebras|together|mistral|ollama|cohere|litellm|google-genai", re.I
)


class Target:
    """What kind of request this is, and where it goes."""

    def __init__(self, request: Any, *, in_model_step: bool) -> None:
        url, headers, body = request.url, request.headers, getattr(request, "_content", None)
        self.method = plain(request.method, 16)
        self.host = plain(url.netloc.decode("ascii"))
        self.origin = f"{url.scheme}://{self.host}"
        # The same request under another key is a fallback, not a retry.
        account = tuple(map(headers.get, _ACCOUNT))
        self.mark = hash((self.method, self.origin, url.raw_path, body, account))
        self.replayable = body is not None

        # The openai and anthropic SDKs, and others of their make, count their own retries.
        count = headers.get("x-stainless-retry-count", "")
        self.sdk = "x-stainless-lang" in headers
        self.sdk_retries = int(count) if count.isdecimal() else 0
        client = _MODEL_CLIENT.search(headers.get("user-agent", "")) is not None
        posts, path = self.method == "POST", url.path
        self.model_path = posts and _MODEL_PATH.search(path) is not None
        # Whether it only asks a model for an answer, so that asking twice does no harm.
        self.generates = posts and (
            ((self.sdk or in_model_step) and self.model_path)
            or (client and _GENERATION_PATH.search(path) is not None)
            or (in_model_step and _LIKELY_MODEL_PATH.search(path) is not None)
        )
        self.model = in_model_step or client or self.model_path
        self.reads = self.method in ("GET", "HEAD", "OPTIONS")
        self.wants_stream = headers.get("x-stainless-raw-response") == "stream"
        self.subscribes = (
            self.reads and not self.model and is_event_stream(headers.get("accept", ""))
        )

    def __str__(self) -> str:
        return f"{self.method} {self.host}"


def is_refusal(status: int) -> bool:
    """Whether a status is the server's trouble, rather than the caller's own mistake."""
    return status >= 500 or status in (408, 429)


def retry_after(headers: Any) -> float:
    """The pause that a response asks for, in seconds; 0 if it asks for none that makes sense."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            pause = float(headers.get(name, "")) * unit
            return pause if 0 < pause < math.inf else 0.0
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(mktime_tz(date) - time.time(), 0.0)
    return 0.0
