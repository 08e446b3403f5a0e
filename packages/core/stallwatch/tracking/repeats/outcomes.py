"""What a result reads as, and what a tool's name says that it does.

Tools mostly hand their errors to the model as text, so results are read for a few English words.
A result in another language could mean anything, and gets the patience of one that says to wait.
"""

from __future__ import annotations

import re
from enum import Enum, auto

from stallwatch.model.lazy import Pattern
from stallwatch.tracking.repeats.sketches import SENTENCE_END, SHORT, WINDOW


def _named(words: str) -> Pattern:
    return Pattern(rf"(?i)(?<![a-z])(?:{words})|(?<=[a-z])(?=(?-i:[A-Z]))(?:{words})")


WRITES = _named("create|add(?!r)|insert|upsert|update|save|write|edit|replace|patch|send")
READS = _named("get|list|search|find|fetch|read|query|look|browse")
CHECKS = _named("check|status|poll")
HANDS_OUT = _named("next|pop(?!u)|claim|dequeue|allocate|new(?!s)|uuid")
WAITS = Pattern(r"(?i)wait|sleep|poll|status|progress")
THINKS = Pattern(r"(?i)think|reflect")

_ERROR = Pattern(
    r"""(?x)(?<!no\ )(?<!\b\d\ )(?<!without\ )(?<!/)(?:error|exception|traceback|failure)\b(?!/)
        (?!\W{0,4}(?:null|none|false|0)\b | ["']?\s*[:=]\s*(?:""|''|\[\]|\{\}) | \n\n | \s*$)
        (?!(?:\ (?!not\b|cannot|never|already)[\w\#-]+){0,4}  # a receipt: "Error report 17 filed"
           \ (?:filed|logged|recorded|saved|created|updated|submitted|resolved|fixed|cleared)\b)
        | ^\W*failed"""
)
_NOTHING = Pattern(
    r"\b(?:no (?:\w+ )?(?:results?|match|such|data|hits|records|rows)|(?:not|nothing) found"
    r"|0 results|could ?n[o']t|cannot|can't|unable to|unknown|invalid|denied|forbidden"
    r"|do(?:es)? ?n[o']t \w+)|^\W*(?:\[\]|\{\})\W*$|(?:results|items|hits|matches|data)\W+\[\]"
)
_OF_AN_ITEM = Pattern(
    r"\b(?:404|409|not ?found|no such|does ?n[o']t exist|already exists|exit (?:code|status):? 1$)"
)
_RATE_LIMIT = Pattern(
    r"\b429\b|rate.?limit|too many requests|overloaded|throttl|resource.?exhausted"
    r"|(?:again|retry) (?:later|(?:in|after) \d)"
)
_TRANSIENT = Pattern(r"\b50[234]\b|time(?:d )?out|connect|unavailable|temporar")
_WAITING = Pattern(
    r"\b(?:pending|running|queued|in.progress|processing|waiting|still|busy|not (?:yet|ready|done"
    r"|finished|complete)|no(?:thing)? new|(?:please|to) wait"
    r"|(?:done|ready|finished|completed?)\W+false)|\wcreating\b"
    r"|^\W*(?!\w*thing|missing|warning)\w+ing\W*$"
)
_UNDER_WAY = Pattern(
    r"(?:status|state|phase)\W+(?:(?!missing|warning|failing)\w+ing|in.progress|queued|started"
    r"|submitted|scheduled|busy|not.(?:yet|ready))\b"
)
_COURTESY = Pattern(
    r"thank|welcome|pleasure|glad|happy|appreciate|bye|cheers|take care|have a|let me know"
    r"|feel free|reach out|any ?time|likewise|you too|good luck|all the best|great working"
)

_ENGLISH = Pattern(
    r"\b(?:the[nm]?|is|are|be|been|has|can|not|of|to|and|if|with|from|for|at|by|about|until|it|my"
    r"|y?our|you|this|that|each|what|which|how|get|find|found|failed|invalid|please)\b"
)
# A letter that English lacks, or a common word or a word for waiting of a language that has few.
_FOREIGN = Pattern(
    r"[^\W\d\x00-\xbf]|\b(?:de[lr]?|l[ae]|e[lnm]|est[ae]|pas|sur|sin|sem|di|il|von|ist|wird|und"
    r"|nicht|niet|noch|nog|het|keine?|aucune?|bitte|c[ou]rso|bearbeitung|bezig|pendi?ente|ausstehend"
    r"|process?(?:ando|o)|esper\w+|aguard\w+|att(?:esa|ente)|warte\w+|wacht\w*)\b"
)
_WORD = Pattern(r"[^\W\d]{3}|[^\W\d\x00-\xbf]")
_HAS_STATUS = Pattern(r"(?:stat[a-z]{1,2}|phase|estado|état|状态)\W?:")


class Outcome(Enum):
    ERROR = auto()
    TRANSIENT = auto()  # an error that may go away by itself
    NOTHING = auto()
    WAITING = auto()
    RECEIPT = auto()
    CONTENT = auto()


ERRORS = (Outcome.ERROR, Outcome.TRANSIENT)


def outcome_of(text: str, *, failed: bool) -> Outcome:
    start, short = text[:SHORT].lower(), len(text) <= SHORT
    error = _ERROR.search(start, 0, 120)
    if error and error.start() > 2 and is_foreign(text):  # as in "guardado sin error"
        error = None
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


def is_about_an_item(error: str) -> bool:
    return bool(_OF_AN_ITEM.search(error[:SHORT].lower()))


def is_foreign(text: str, *, presumed: bool = False) -> bool:
    """Whether a text has no common English word, and looks foreign or is `presumed` to be."""
    start = text[:SHORT].lower()
    return not _ENGLISH.search(start) and bool((_WORD if presumed else _FOREIGN).search(start))


def may_say_wait(text: str, *, presumed: bool) -> bool:
    """Whether a result that can't be read has a form in which English would say to wait."""
    has_form = len(text) <= SHORT or _HAS_STATUS.search(text[:WINDOW].lower())
    return bool(has_form) and is_foreign(text, presumed=presumed)


def is_courtesy(text: str) -> bool:
    """Whether a reply is nothing but thanks and goodbyes, which models can word without end."""
    sentences = [each for each in SENTENCE_END.split(text[: SHORT + 1].lower()) if each.strip()]
    plain = (len(s) < 80 and _COURTESY.search(s) and not re.search(r"[\d:]", s) for s in sentences)
    return 0 < len(text) <= SHORT and all(plain)
