"""What kind of request this is: whether it asks a model, and whether it is safe to send twice.

Of its URL, only the host is ever shown.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from math import inf
from typing import Any

import msgspec

from stallwatch.model.names import plain

SIGNATURE_LASTS = 240.0  # seconds; AWS refuses a signature that is five minutes old

# Paths that only a model API has. Others, such as /v1/messages, may as well send an SMS.
_MODEL_PATH = re.compile(
    r"(/chat/completions|/v1/completions|/v1/embeddings|:(streamG|g)enerateContent"
    r"|^/model/.+/(converse(-stream)?|invoke(-with-response-stream)?))/?$"
)
# Enough inside a model's step, though a callback may post to any service from there.
_LIKELY_MODEL_PATH = re.compile(r"(/v1/(messages|responses)|/api/(chat|generate))/?$")
# Enough from a provider's SDK. A path such as /v1/threads/7/messages adds to a conversation.
_GENERATION_PATH = re.compile(
    r"((^|/v\d\w*|/api|/openai)/(responses|messages|chat|generate|embed)"
    r"|(?<!/agents)/completions|/embeddings|:(streamR|r)awPredict)/?$"
)
_MODEL_CLIENT = re.compile(
    r"openai|anthropic|groq|cerebras|together|mistral|ollama|cohere|litellm|google-genai", re.I
)
# With these, a generation starts a job, adds to a stored conversation or acts on other systems.
_FIELDS_WITH_EFFECTS = ("background", "conversation", "conversation_id", "container", "mcp_servers")
# Tools that the caller runs itself, and those of the provider that only read.
_HARMLESS_TOOL = re.compile(
    r"function|custom|namespace|(web|file|tool)_search|bash|text_editor|computer|memory"
)
# Headers that differ between the attempts at one call. Any other may choose the account.
_PER_ATTEMPT = re.compile(
    r"^x-stainless-|^amz-sdk-|idempotency|trace|span|baggage|^b3$|date$|timeout|^cookie$"
    r"|(request|correlation|call)-?id"
)
_AWS_ATTEMPT = re.compile(r"attempt=(\d{1,6})")


class Target:
    def __init__(
        self,
        method: str,
        scheme: str,
        host: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | str | None,
        *,
        in_model_step: bool,
    ) -> None:
        """`path` has the query, `headers` has lower-case names, and a streamed `body` is None."""
        self.method, self.host = plain(method, 16), plain(host)
        self.origin = f"{scheme}://{self.host}"
        self.fingerprint = hash((self.method, self.origin, path, body))
        self._headers, self._body = headers, body

        path, posts = path.partition("?")[0], self.method == "POST"
        client = _MODEL_CLIENT.search(headers.get("user-agent", "")) is not None
        self.model_path = posts and _MODEL_PATH.search(path) is not None
        # A model's step also fetches images, vocabularies and credentials.
        self.model = (in_model_step and posts) or client or self.model_path
        self.reads = self.method in ("GET", "HEAD", "OPTIONS")
        self.subscribes = (
            self.reads and not self.model and "text/event-stream" in headers.get("accept", "")
        )

        # The openai and anthropic SDKs, others of their make, and botocore number their retries.
        aws = _AWS_ATTEMPT.search(headers.get("amz-sdk-request", ""))
        count = headers.get("x-stainless-retry-count", "")
        self.botocore = aws is not None and self.model_path
        self.sdk = self.botocore or "x-stainless-lang" in headers
        self.sdk_retries = int(aws[1]) - 1 if aws else int(count) if count.isdecimal() else 0
        self.wants_stream = headers.get("x-stainless-raw-response") == "stream"
        self.generates = posts and (
            ((self.sdk or in_model_step) and self.model_path)
            or (client and _GENERATION_PATH.search(path) is not None)
            or (in_model_step and _LIKELY_MODEL_PATH.search(path) is not None)
        )
        self.expires = time.monotonic() + SIGNATURE_LASTS if "x-amz-date" in headers else inf

    def __str__(self) -> str:
        return f"{self.method} {self.host}"

    def account(self) -> int:
        """The same request under another key is a fallback, and no retry. This tells them apart."""
        kept = (
            (name, value.partition(", Signature=")[0])
            for name, value in self._headers.items()
            if not _PER_ATTEMPT.search(name)
        )
        return hash(frozenset(kept))

    def is_safe_to_repeat(self, *, trust_path: bool) -> bool:
        """With `trust_path`, a model's path is proof enough that it only asks for an answer."""
        if self._body is None:
            return False
        asks = self.generates or (trust_path and self.model_path)
        return self.reads or (asks and _has_no_effects(self._body))

    def drop_content(self) -> None:
        """A target outlives its request, and must keep neither the prompt nor the key alive."""
        self._headers, self._body = {}, None


def _has_no_effects(body: bytes | str) -> bool:
    try:
        fields = msgspec.json.decode(body or b"{}", type=dict[str, msgspec.Raw])
        effects = [msgspec.json.decode(fields.get(name, b"null")) for name in _FIELDS_WITH_EFFECTS]
        tools = msgspec.json.decode(fields.get("tools", b"null"), type=list[dict[str, Any]] | None)
    except (ValueError, RecursionError):
        return False
    kinds = (str(tool.get("type", "function")) for tool in tools or ())
    return not any(effects) and all(map(_HARMLESS_TOOL.match, kinds))
