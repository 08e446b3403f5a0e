"""Sketches of inputs and results: hashes of their words, for telling near-equal from new.

Of a large value only the start, the middle and the end are read, so size has no bearing on cost.
"""

from __future__ import annotations

import contextlib
import json
import re
from enum import Enum, auto
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from stallwatch.tracking.repeats.fingerprints import SCALARS, reducer_of

WINDOW = 6000  # characters that are read
MAX_ITEMS = 60  # of one list or table
MAX_VALUES = 1000
SHORT = 400  # up to this length, a result can be a receipt, a status or an error
ENDS = 160
FEW_WORDS = 8

_TOKEN = re.compile(r"\w+(?:[-:.]\w+)*")
_LETTERS = re.compile(r"[^\W\d]+")
_SENTENCE_END = re.compile(r"[.!?]+(?:\s|$)|\n")
_COURTESY = re.compile(
    r"thank|welcome|pleasure|glad|happy|appreciate|bye|cheers|take care|have a|let me know"
    r"|feel free|reach out|any ?time|likewise|you too|good luck|all the best|great working"
)
_ID_OR_TIME = re.compile(
    r"""  (?=.*[a-z]) [\w:.-]{8,}          # letters and digits mixed, as in a UUID or an ISO time
        | (?=.*[a-f]) [\da-f]{6,}
        | \d\d?:\d\d:[\d:.-]+z? | 1\d{9}(?:\d{3}){0,3}(?:\.\d+)?      # a clock; Unix time
        | \d+(?:\.\d+){3}:[3-6]\d{4}                                   # a client's port
        | [\d.]+(?:ms|s)""",
    re.VERBOSE | re.ASCII,
)
# A serial number, as in ORD-1042 or `order_id`, names a piece of work, unless it is a request's.
_REQUEST = "(?:req|resp|trace|span|corr|call|run|msg|query|search|session|log|error)"
_SERIAL = re.compile(rf"(?!{_REQUEST})[a-z]+[-_]\d{{1,6}}(?:\.[a-z]+)?")
_BAR = re.compile(r"([^\w\s])\1{2,}")
# A number after one of these words, or before a unit of time, is no news either.
_LABEL = re.compile(
    rf"(?:.*[_-])?(?:{_REQUEST}[a-z]*[_-]?id|pid|ts|ms|seconds|took|attempt|retry|nonce)|id"
    r"|.*(?:time|timestamp|elapsed|latency|duration)(?:ms)?|.+_at"
)
_UNITS = frozenset({"ms", "s", "sec", "secs", "seconds", "milliseconds"})
# Unless the time is a share of a whole, as in "10 s of 600 s".
_TIME_DONE = re.compile(
    r"(?<!\d)(\d+) ?(?:s|secs?|seconds)(?: ?/ ?\d| (?:out )?of \d| left| remain)"
)

_ERROR = re.compile(
    r"""(?<!no\ )(?<!0\ )(?<!without\ )(?<!/)(?:error|exception|traceback|failure)\b(?!/)
        (?!\W{0,4}(?:null|none|false|0)\b | ["']?\s*[:=]\s*(?:""|''|\[\]|\{\}) | \n\n | \s*$)
        (?!(?:\ (?!not\b|cannot|never|already)[\w\#-]+){0,4}  # a receipt: "Error report 17 filed"
           \ (?:filed|logged|recorded|saved|created|updated|submitted|resolved|fixed|cleared)\b)
        | ^\W*failed""",
    re.VERBOSE,
)
_NOTHING = re.compile(
    r"\b(?:no (?:\w+ )?(?:results?|match|such|data|hits|records|rows)|(?:not|nothing) found"
    r"|0 results|could ?n[o']t|cannot|can't|unable to|unknown|invalid|denied|forbidden"
    r"|do(?:es)? ?n[o']t \w+)|^\W*(?:\[\]|\{\})\W*$|(?:results|items|hits|matches|data)\W+\[\]"
)
_RATE_LIMIT = re.compile(
    r"\b429\b|rate.?limit|too many requests|overloaded|throttl|resource.?exhausted"
    r"|(?:again|retry) (?:later|(?:in|after) \d)"
)
_TRANSIENT = re.compile(r"\b50[234]\b|time(?:d )?out|connect|unavailable|temporar")
_WAITING = re.compile(
    r"\b(?:pending|running|queued|in.progress|processing|waiting|still|busy|not (?:yet|ready|done"
    r"|finished|complete)|no(?:thing)? new|(?:please|to) wait"
    r"|(?:done|ready|finished|completed?)\W+false)|\wcreating\b"
    r"|^\W*(?!\w*thing|missing|warning)\w+ing\W*$"
)
_UNDER_WAY = re.compile(
    r"(?:status|state|phase)\W+(?:(?!missing|warning|failing)\w+ing|in.progress|queued|started"
    r"|submitted|scheduled|busy|not.(?:yet|ready))\b"
)


class Outcome(Enum):
    """What a result reads as. Tools mostly hand their errors to the model as text."""

    ERROR = auto()
    TRANSIENT = auto()  # an error that may go away by itself
    NOTHING = auto()
    WAITING = auto()
    RECEIPT = auto()
    CONTENT = auto()


class Sketch(NamedTuple):
    words: frozenset[int]
    pairs: frozenset[int]  # of neighbouring words
    facts: int  # what must be exactly equal: the numbers, and an input's one-word values
    echoes: bool = False  # a result that names its input


def outcome_of(text: str, *, failed: bool) -> Outcome:
    start, short = text[:SHORT].lower(), len(text) <= SHORT
    error = _ERROR.search(start, 0, 120)
    # A job's record may have its status anywhere, and further fields that speak of errors.
    if not (failed or (error and error.start() < 16)) and _UNDER_WAY.search(text[:WINDOW].lower()):
        return Outcome.WAITING
    if failed or error:
        if _RATE_LIMIT.search(start):
            return Outcome.WAITING
        return Outcome.TRANSIENT if _TRANSIENT.search(start) else Outcome.ERROR
    if not short:
        return Outcome.CONTENT
    if _WAITING.search(start) or _RATE_LIMIT.search(start):
        return Outcome.WAITING
    return Outcome.NOTHING if _NOTHING.search(start) else Outcome.RECEIPT


def is_courtesy(text: str) -> bool:
    """Whether a reply is nothing but thanks and goodbyes, which models can word without end."""
    sentences = [each for each in _SENTENCE_END.split(text[: SHORT + 1].lower()) if each.strip()]
    plain = (len(s) < 80 and _COURTESY.search(s) and not re.search(r"[\d:]", s) for s in sentences)
    return 0 < len(text) <= SHORT and all(plain)


def text_of(value: object) -> str | None:
    """A bounded part of a value as text, or None if it holds what can't be read."""
    if type(value) is str:
        return str(_excerpt(value))
    values = _values(value, keys=True)
    # A key stays on its value's line, since it tells an id or a time from a count.
    return None if values is None else _excerpt("\n".join(values).replace(":\n", ": "))


def sketch_ends(text: str) -> frozenset[int]:
    """The pairs of words at both ends, where most long results show that they are new."""
    return frozenset(map(hash, pairwise(_LETTERS.findall(f"{text[:ENDS]} {text[-ENDS:]}"))))


def sketch_result(text: str, echoed: frozenset[int]) -> Sketch:
    """Ids, times and the words of the input, which many results echo, are left out."""
    # Pairs are taken within sentences, whose order is no news.
    tokens = _TOKEN.findall(_SENTENCE_END.sub(" _ ", text.lower()))
    kept, numbers, ids = [], [], []
    for before, token, after in zip(chain([""], tokens), tokens, [*tokens[1:], ""], strict=False):
        if hash(token) in echoed:
            continue
        if token.isalpha() or not any(map(str.isdigit, token)):
            kept.append(token)
        elif after in _UNITS or _is_id_or_time(token) or _LABEL.fullmatch(before):
            ids.append(token)
        else:
            numbers.append(token)
    words = frozenset(map(hash, kept))
    echoes = len(kept) + len(numbers) + len(ids) < len(tokens)
    if len(set(ids)) > max(len(words), 4):  # a list of ids, where they are the content
        numbers += ids
    elif ids:
        numbers += _TIME_DONE.findall(text, 0, SHORT)
    if len(words) <= FEW_WORDS:  # a progress bar
        numbers += [bar[0] for bar in _BAR.finditer(text)]
    pairs = frozenset([hash(pair) for pair in pairwise(kept) if "_" not in pair])
    return Sketch(words, pairs, hash(tuple(sorted(numbers))), echoes)


def _is_id_or_time(token: str) -> bool:
    return bool(_ID_OR_TIME.fullmatch(token)) and not _SERIAL.fullmatch(token)


def sketch_input(value: Any) -> Sketch | None:
    """Here ids and times count, since they say what to work on. Free text may be reworded."""
    if type(value) is str and value.startswith("{") and len(value) <= WINDOW:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if (values := _values(value, keys=False)) is None:
        return None
    tokens = _TOKEN.findall(_excerpt(" ".join(values)).lower())
    facts = (*(each for each in values if " " not in each), *filter(str.isdigit, tokens))
    return Sketch(frozenset(map(hash, tokens)), frozenset(), hash(facts))


def _excerpt(text: Any) -> Any:
    if len(text) <= WINDOW:
        return text
    third, middle = WINDOW // 3, len(text) // 2
    pieces = (text[:third], text[middle : middle + third], text[-third:])
    if type(text) is bytes:
        return b"".join(pieces)
    # A cut can fall inside an id, and half of one would pass for news.
    first, second, last = (piece.split(" ") for piece in pieces)
    return " ".join((*(first[:-1] or first), *(second[1:-1] or second), *(last[1:] or last)))


def _values(value: object, *, keys: bool) -> list[str] | None:
    found: list[str] = []
    waiting: list[Any] = [value]
    size = 0
    for _ in range(MAX_VALUES):
        if not waiting or size > 3 * WINDOW:
            break
        part = waiting.pop()
        kind = type(part)
        if kind is str:
            found.append(_excerpt(part))
            size += len(found[-1])
        elif kind in SCALARS:
            found.append(str(part))
        elif kind is bytes:
            found.append(str(hash(_excerpt(part)) % 10**9))
        elif kind is tuple and keys and len(part) == 2 and type(part[0]) is str:
            found.append(f"{part[0][:SHORT]}:")
            size += len(found[-1])
            waiting.append(part[1])
        elif kind is dict or kind is list or kind is tuple:
            items = part if kind is not dict else part.items() if keys else part.values()
            if not part or len(part) > MAX_ITEMS:
                found.append(f"[{len(part) or ''}]")
            half = MAX_ITEMS // 2
            waiting += islice(reversed(items), max(min(len(part) - half, half), 0))
            waiting += reversed([*islice(items, half)])
        elif reduce := reducer_of(kind):
            waiting.append(reduce(part))
        else:
            return None
    return found
