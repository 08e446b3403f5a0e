"""`notifly_url` and `notifly_token`: a push through Notifly or Gotify, which share an API."""

from __future__ import annotations

import re

from stallwatch.alerts.endpoint import Endpoint
from stallwatch.alerts.push import Push, shortened
from stallwatch.model.errors import SettingError

MAX_TITLE, MAX_MESSAGE = 250, 4000


class Notifly:
    def __init__(self, url: str | None, token: str | None) -> None:
        if not url:
            raise SettingError("notifly_url (NOTIFLY_URL): needed, since a token is set")
        self._endpoint = endpoint = Endpoint("notifly_url", url)
        self.name = f"Notifly at {endpoint.origin}"
        token = token or endpoint.url.params.get("token")
        if not token:
            raise SettingError("notifly_token (NOTIFLY_TOKEN): needed, since a URL is set")
        if not re.fullmatch(r"[!-~]+", token):
            raise SettingError("notifly_token (NOTIFLY_TOKEN): expected ASCII with no spaces")
        base = endpoint.url.path.rstrip("/").removesuffix("/message")
        endpoint.url = endpoint.url.copy_with(path=f"{base}/message").copy_remove_param("token")
        self._headers = {"Authorization": f"Bearer {token}"}
        if endpoint.url.userinfo:  # a proxy's password takes that header
            endpoint.url = endpoint.url.copy_set_param("token", token)

    def send(self, push: Push) -> None:
        message = {
            "title": shortened(push.title, MAX_TITLE),
            "message": push.text(MAX_MESSAGE, titled=len(push.title) > MAX_TITLE),
            "priority": push.priority,
        }
        self._endpoint.request("POST", json=message, headers=self._headers)
