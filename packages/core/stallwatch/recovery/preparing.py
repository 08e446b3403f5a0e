"""What has to be in place before a step gets stuck."""

from __future__ import annotations

from stallwatch.cpython import interrupts
from stallwatch.cpython.patches import Patch
from stallwatch.cpython.sleep import replacing_sleep
from stallwatch.recovery import resending
from stallwatch.tracking.steps import Host


def prepare(host: Host) -> None:
    if host.settings.on_stall.recovers:
        _sleep.hold(host)
    if interrupts.is_main_thread():
        interrupts.wake_signal.hold(host)  # `Watchdog.cancel` works under any policy


_sleep = Patch(lambda: replacing_sleep(resending.check))
