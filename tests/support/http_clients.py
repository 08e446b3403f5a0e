"""The real SDKs, sync and async, behind one blocking `ask`."""

import asyncio
import contextvars
import functools
import importlib
import inspect
import ssl
import threading
import time
from concurrent.futures import Future

import pytest

from support import until
from support.idle_time import settle

SECRET = "sk-very-secret"
FLAVOURS = ["openai", "openai-async", "anthropic", "anthropic-async"]


@functools.cache
def no_certificates():
    """Loading the system's would take longer than most tests."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Sdk:
    def __init__(self, flavour, url, verify=None, adapt=lambda client: client, **options):
        self.name, _, awaited = flavour.partition("-")
        self.module = module = pytest.importorskip(self.name)
        self.loop = asyncio.new_event_loop() if awaited else None
        prefix = "Async" if awaited else ""
        default = getattr(module, f"Default{prefix}HttpxClient")
        self.library = importlib.import_module(
            next(c for c in default.__mro__ if c.__module__.startswith("httpx")).__module__
        )
        pool = {"limits": self.library.Limits(max_connections=options.pop("connections", 100))}
        http = adapt(default(verify=verify or no_certificates(), **pool))
        kind = getattr(module, prefix + ("OpenAI" if self.name == "openai" else "Anthropic"))
        self.client = kind(base_url=f"{url}/{SECRET}", api_key=SECRET, http_client=http, **options)
        self.heard = []

    def _create(self, stream, prompt):
        api = self.client.chat.completions if self.name == "openai" else self.client.messages
        messages = [{"role": "user", "content": prompt}]
        return api.create(model="m", max_tokens=9, messages=messages, stream=bool(stream))

    def _hear(self, event):
        if self.name == "openai":
            self.heard.append(event.choices[0].delta.content or "")
        elif event.type == "content_block_delta":
            self.heard.append(event.delta.text)

    def _text(self, reply):
        return reply.choices[0].message.content if self.name == "openai" else reply.content[0].text

    async def _ask(self, stream, prompt):
        reply = await self._create(stream, prompt)
        if not stream:
            return self._text(reply)
        async for event in reply:
            self._hear(event)
        return "".join(self.heard)

    def ask(self, stream=False, prompt=SECRET):
        self.heard = []
        if self.loop:
            return self.loop.run_until_complete(self._ask(stream, prompt))
        reply = self._create(stream, prompt)
        if not stream:
            return self._text(reply)
        for event in reply:
            self._hear(event)
        return "".join(self.heard)

    def open_stream(self):
        """A stream that nobody reads."""
        reply = self._create(True, SECRET)
        return self.loop.run_until_complete(reply) if self.loop else reply

    def close(self):
        if self.loop and self.loop.is_running():
            return
        if inspect.isawaitable(closing := self.client.close()):
            self.loop.run_until_complete(closing)
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
            self.loop.close()


def in_thread(fn, *args, **kwargs):
    """A future for the call, which runs in the caller's context."""
    future = Future()

    def work():
        try:
            future.set_result(fn(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future


def in_step(watchdog, fn, *args, kind="step", **kwargs):
    with watchdog.run("job") as run:
        return run.step("ask", kind=kind).call(fn, *args, **kwargs)


def open_exchange(watchdog):
    """The one request that the program is waiting on."""
    steps = [step for run in list(watchdog.engine.runs) for step in list(run.steps)]
    open_ = [e for step in steps if step.io for e in list(step.io.exchanges) if e.busy]
    return open_[0] if open_ else None


def stall(watchdog, settled, seconds=11):
    """On a simulated clock: once the request is as far as it will get, let it become a stall."""
    until(lambda: (exchange := open_exchange(watchdog)) and settled(exchange))
    time.sleep(0.2)  # for some keep-alives
    settle()
    watchdog.advance(seconds, tick=1)
    [incident] = watchdog.opened
    assert SECRET not in incident.to_json()
    assert incident.culprits[0].blocked_on == "http"
    return incident
