"""An HTTP address that the user configured, and whose path or query may be a secret."""

from __future__ import annotations

import ssl
from typing import Any

import httpx

from stallwatch.alerts.push import Undelivered
from stallwatch.alerts.secrecy import unlogged
from stallwatch.cpython.late_gevent import load_hub_beforehand
from stallwatch.model.errors import SettingError
from stallwatch.model.settings import variable

TIMEOUT = 5.0  # each of connecting, writing and reading


class Endpoint:
    def __init__(self, setting: str, url: str) -> None:
        label = f"{setting} ({variable(setting)})"
        try:
            self.url = httpx.URL(url)
        except (httpx.InvalidURL, ValueError):
            raise SettingError(f"{label}: the URL's host can't be used") from None
        self.origin = f"{self.url.scheme}://{self.url.netloc.decode()}"
        try:
            # Now, so that the first alert waits for no import and no certificates.
            self._tls = httpx.create_ssl_context()
            self._client().close()
            load_hub_beforehand()
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            why = f"the proxy or certificate variables can't be used ({type(error).__name__})"
            raise SettingError(f"{label}: {why}") from None

    def _client(self) -> httpx.Client:
        """One for each request: they are rare, and a forked process must share no connection."""
        if not isinstance(self._tls, ssl.SSLContext):  # gevent has replaced the class since
            self._tls = httpx.create_ssl_context()
        return httpx.Client(verify=self._tls, timeout=TIMEOUT, headers={"User-Agent": "stallwatch"})

    def request(self, method: str, **options: Any) -> None:
        try:
            with unlogged(), self._client() as client:  # noqa: SIM117
                with client.stream(method, self.url, **options) as response:
                    pass  # the body is of no use, and could be endless
        except httpx.TimeoutException:
            raise Undelivered(f"no answer within {TIMEOUT:g}s") from None
        except httpx.ConnectError as error:
            raise Undelivered(f"can't connect: {error}") from None
        except httpx.HTTPError as error:  # its text may quote the request
            raise Undelivered(f"the exchange failed ({type(error).__name__})") from None
        if not response.is_success:
            pause = response.headers.get("Retry-After", "")
            raise Undelivered.by_status(response.status_code, float(pause.isdecimal() and pause))
