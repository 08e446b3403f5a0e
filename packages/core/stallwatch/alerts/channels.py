"""The outside channels that the settings ask for. One that isn't asked for isn't imported."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from stallwatch.model.errors import SettingError
from stallwatch.model.extras import how_to_get

if TYPE_CHECKING:
    from stallwatch.alerts.push import Channel
    from stallwatch.model.settings import Settings


def plugins(settings: Settings) -> list[object]:
    found: list[object] = []
    if channels := push_channels(settings):
        from stallwatch.alerts.pusher import Pusher

        found += map(Pusher, channels)
    if settings.ping_url:
        from stallwatch.alerts.ping import Ping

        found.append(Ping(settings.ping_url))
    return found


def push_channels(settings: Settings) -> list[Channel]:
    channels: list[Channel] = []
    if settings.notifly_url:
        from stallwatch.alerts.notifly import Notifly

        channels.append(Notifly(settings.notifly_url, settings.notifly_token))
    if any(settings.notify):
        if find_spec("apprise") is None:
            raise SettingError(f"notify: Apprise is not installed; {how_to_get('notify')}")
        from stallwatch.alerts.notify import services

        channels += services(settings.notify)
    return channels
