"""`notifly_url` and `notifly_token`: a push through Notifly or Gotify, which share an API."""

from __future__ import annotations

from string import punctuation
from urllib.parse import quote

from stallwatch.alerts.endpoint import Endpoint
from stallwatch.alerts.push import Push, shortened

MAX_TITLE, MAX_MESSAGE = 250, 4000


class Notifly:
    def __init__(self, url: str, token: str | None) -> None:
        self._endpoint = endpoint = Endpoint("notifly_url", url)
        self.name = f"Notifly at {endpoint.origin}"
        token = token or quote(endpoint.url.params.get("token", ""), safe=punctuation)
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
