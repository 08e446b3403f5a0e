"""`notify`: a push through any service that Apprise has a URL for."""

# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import netrc  # noqa: F401  (or requests would import it at the first alert, on our thread)
import re
from collections.abc import Iterable
from logging import LogRecord
from typing import Any
from urllib.parse import quote

import apprise
import requests
from apprise.conversion import convert_between
from apprise.plugins.jira import JIRA_API_LOOKUP
from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP
from apprise.utils.parse import parse_qsd

from stallwatch.alerts.push import Push, Undelivered, shortened
from stallwatch.alerts.secrecy import masked, unlogged
from stallwatch.cpython.late_gevent import keep_urllib3_working, load_hub_beforehand
from stallwatch.model.errors import SettingError
from stallwatch.model.fields import QUIET, TOP, URGENT

TEXT, MARKDOWN = apprise.NotifyFormat.TEXT, apprise.NotifyFormat.MARKDOWN
MAX_BODY = 4000

# For a recovery, a warning, a stall and a deadlock. Other services go by Apprise's message type.
_PRIORITIES: dict[str, tuple[object, ...]] = {
    "NotifyNtfy": ("low", "default", "high", "max"),
    "NotifyGotify": (QUIET, 5, URGENT, TOP),
    "NotifyPushover": (-1, 0, 1, 1),  # its 2 rings until it is acknowledged
    "NotifyProwl": (-1, 0, 1, 2),
    "NotifyJoin": (-1, 0, 1, 2),
    "NotifyOpsgenie": (5, 3, 2, 1),
    "NotifyJira": (5, 3, 2, 1),
}
# The field by which a pager ties a recovery to its alert.
_TOPIC_FIELDS = {"NotifyPagerDuty": "dedup", "NotifyOpsgenie": "alias", "NotifyJira": "alias"}
_ALERT_APIS = {"NotifyOpsgenie": OPSGENIE_API_LOOKUP, "NotifyJira": JIRA_API_LOOKUP}
_ALERT_ACTIONS = {"close": "close", "acknowledge": "acknowledge", "note": "notes"}
# These draw Markdown even in what Apprise sends them as text.
_ALWAYS_MARKDOWN = ("NotifyDiscord", "NotifyMattermost", "NotifyRocketChat", "NotifyZulip")
_MENTION = re.compile(r"@|<(?=[!#]|at\b|users/)")
# A URL may hold commas and spaces of its own, so a list parts only where a scheme follows, even a
# mistyped one. Apprise's own splitter would drop such a URL, or add it to the one before.
_BETWEEN_URLS = re.compile(r"(?<![\s,;])[\s,;]++(?=[\"']?\w*+(?::+[/\\]|//))")
_AROUND_URLS = " \t\r\n,;"

keep_urllib3_working()
load_hub_beforehand()


def services(urls: Iterable[str]) -> list[Service]:
    """One text may hold several URLs, parted by commas or spaces."""
    texts = (_unquoted(text.strip(_AROUND_URLS)) for text in urls)
    each = [_unquoted(url) for text in texts if text for url in _BETWEEN_URLS.split(text)]
    return [Service(url, number) for number, url in enumerate(each, 1)]


def _unquoted(text: str) -> str:
    """Docker's env files, for one, keep a value's quotes."""
    quoted = re.fullmatch(r"""(["'])((?:(?!\1).)*)\1""", text, re.DOTALL)
    return quoted[2] if quoted else text


class Service:
    def __init__(self, url: str, number: int) -> None:
        asset = apprise.AppriseAsset(
            # Either would need a thread pool, which is shut once main has ended.
            async_mode=False,
            service_timeout=0,  # the socket timeouts stay
            # An icon would have the recipient's device call a host that nobody configured.
            image_url_mask="",
            image_url_logo="",
            app_id="stallwatch",
            app_desc="stallwatch",
        )
        label = f"notify (STALLWATCH_NOTIFY): URL {number} ({masked(url)})"
        # A password and a query may have spaces, and a list of targets one after each comma.
        if re.search(r"(?<!,)\s|,\s*\w+[:.][^,]*/", url.partition("?")[0].rpartition("@")[2]):
            raise SettingError(
                f"{label} runs on into other text; start each URL with its scheme://, "
                "and write a space inside one as %20"
            )
        with unlogged():
            service: Any = apprise.Apprise.instantiate(url, asset=asset)
        if service is None:
            raise SettingError(
                f"{label} is not one that Apprise can use; "
                "check its scheme, and that no part is missing"
            )
        self._service, self._kind = service, type(service).__name__
        self._apprise = apprise.Apprise(service, asset=asset)
        self._chosen = set(parse_qsd(url.partition("?")[2])["qsd"])  # what the URL says stands
        self.name = f"{service.service_name} (notify URL {number})"
        if self._kind == "NotifyPagerDuty":
            self._set("action", "map")  # or a recovery would page someone

    def _set(self, field: str, value: object) -> None:
        if field not in self._chosen:
            setattr(self._service, field, value)

    def send(self, push: Push) -> None:
        level = (push.priority > QUIET) + (push.priority >= URGENT) + (push.priority >= TOP)
        if self._kind in _PRIORITIES:
            self._set("priority", _PRIORITIES[self._kind][level])
        kind = "success" if push.recovery else ("info", "warning", "failure", "failure")[level]
        title, body = self._written(push)
        field = _TOPIC_FIELDS.get(self._kind)
        several = push.recovery and field is not None and field not in self._chosen
        for topic in (push.topic, *(push.other_topics if several else ())):
            if field is not None:
                self._set(field, f"stallwatch-{topic}")
            with unlogged() as records:
                sent = self._deliver(title, body, apprise.NotifyType(kind))
            if not sent:
                raise _failure(records)

    def _deliver(self, title: str, body: str, kind: apprise.NotifyType) -> object:
        service = self._service
        if self._kind in _ALERT_APIS:
            action = service.mapping[kind] if service.action == "map" else service.action
            if path := _ALERT_ACTIONS.get(action):
                return self._act_on_alert(path, f"{title}\n{body}")
        return self._apprise.notify(body, title, kind, TEXT)

    def _act_on_alert(self, action: str, note: str) -> object:
        """By its alias. Apprise would go by the ids of the requests that this process has made."""
        service = self._service
        alerts = _ALERT_APIS[self._kind][service.region_name]
        url = f"{alerts}/{quote(service.alias, safe='')}/{action}"
        user = {"user": service.user} if service.user else {}
        payload = {"source": "stallwatch", "note": note, **user}
        return service._fetch(requests.post, url, payload, {"identifierType": "alias"})[0]

    def _written(self, push: Push) -> tuple[str, str]:
        """The title and the body. Apprise escapes only a body, and only for a format it knows."""
        service = self._service
        target = service.resolve_format(TEXT)
        escaped = MARKDOWN if target == TEXT and self._kind in _ALWAYS_MARKDOWN else TEXT

        def inert(text: str) -> str:
            return str(convert_between(TEXT, escaped, _MENTION.sub("\\g<0>\u200b", text)))

        def size(text: str) -> int:
            return len(convert_between(TEXT, target, inert(text)).encode())

        if service.title_maxlen <= 0 or escaped == MARKDOWN:
            title = ""
        else:
            title = "stallwatch" if target == MARKDOWN else inert(push.title)
            title = shortened(title, service.title_maxlen)
        limit = min(service.body_maxlen, MAX_BODY) - len(title) * service.overflow_amalgamate_title
        return title, inert(push.text(limit, size, titled=title != inert(push.title)))


def _failure(records: list[LogRecord]) -> Undelivered:
    """Apprise says why only in its log, from which no more than a status is safe to repeat."""
    said = " ".join(record.getMessage() for record in records if record.levelname == "WARNING")
    if status := re.search(r"error=(\d{3})\b", said):
        return Undelivered.by_status(int(status[1]))
    if "connection error" in said.lower():
        return Undelivered("can't connect, or no answer in time")
    return Undelivered("the service did not take it")
