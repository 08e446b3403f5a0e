"""What has to be in place before a step gets stuck."""

from __future__ import annotations

from stallwatch.cpython import interrupts
from stallwatch.cpython.patches import Patch
from stallwatch.cpython.sleep import replacing_sleep
from stallwatch.recovery import resending
from stallwatch.tracking.steps import CURRENT, Host


def prepare(host: Host) -> None:
    if host.settings.on_stall.recovers:
        _sleep.hold(host)
    if interrupts.is_main_thread():
        interrupts.wake_signal.hold(host)  # `Watchdog.cancel` works under any policy


def _may_be_stopped() -> bool:
    return (step := CURRENT.get()) is not None and step.run.host.settings.on_stall.recovers


_sleep = Patch(lambda: replacing_sleep(_may_be_stopped, resending.check))
