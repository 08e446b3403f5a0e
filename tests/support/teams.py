"""Small AutoGen agents, runtimes and model clients, for tests."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import pytest
from autogen_agentchat.agents import BaseChatAgent
from autogen_agentchat.base import Response
from autogen_agentchat.messages import BaseChatMessage, TextMessage
from autogen_core import (
    AgentId,
    BaseAgent,
    FunctionCall,
    SingleThreadedAgentRuntime,
    TopicId,
    TypeSubscription,
)
from autogen_core.models import AssistantMessage, CreateResult, RequestUsage, UserMessage
from autogen_core.tools import Workbench
from autogen_ext.models.replay import ReplayChatCompletionClient
from packaging.version import Version

from stallwatch_autogen import StallwatchIntervention
from support import PATIENCE

USER_ID = "user-4417"  # the key of every agent; no incident may hold it
INFO = {
    "vision": False,
    "function_calling": True,
    "json_output": False,
    "structured_output": False,
    "family": "unknown",
}


@dataclass
class Text:
    content: str


def agent_id(name):
    return AgentId(name, USER_ID)


def topic(name):
    return TopicId(name, USER_ID)


class Acting(BaseAgent):
    """Handles every message with `await act(self, message)`."""

    def __init__(self, act):
        super().__init__("Acts")
        self.act = act

    async def on_message_impl(self, message, ctx):
        return await self.act(self, message)

    def ask(self, name, message):
        return self.send_message(message, agent_id(name))

    def tell(self, name, message):
        return self.publish_message(message, topic(name))


async def runtime_of(watchdog, *, handlers=None, start=True, options=None, **acts):
    """Each keyword is an agent, which also subscribes to the topic of its name."""
    handlers = [StallwatchIntervention(watchdog)] if handlers is None else handlers
    runtime = SingleThreadedAgentRuntime(intervention_handlers=handlers, **options or {})
    for name, act in acts.items():
        await Acting.register(runtime, name, partial(Acting, act))
        await runtime.add_subscription(TypeSubscription(name, name))
    if start:
        runtime.start()
    return runtime


class Speaker(BaseChatAgent):
    """Says what `await speak(messages)` returns."""

    produced_message_types = (TextMessage,)

    def __init__(self, name, speak=None):
        super().__init__(name, "Speaks")
        self.speak, self.turns = speak, 0

    async def on_messages(self, messages, cancellation_token):
        self.turns += 1
        text = await self.speak(messages) if self.speak else f"{self.name} {self.turns}"
        return Response(chat_message=TextMessage(content=text, source=self.name))

    async def on_reset(self, cancellation_token):
        pass


def named(name, team):
    """Teams take a name only from AutoGen 0.7 on."""
    setattr(team, "_name" if hasattr(team, "name") else "name", name)
    return team


def since(release):
    """Marks a test of something that earlier releases of AutoGen lack."""
    older = Version(version("autogen-agentchat")) < Version(release)
    return pytest.mark.skipif(older, reason=f"needs AutoGen {release}")


def call(name, **arguments):
    return FunctionCall(id=uuid.uuid4().hex, name=name, arguments=json.dumps(arguments))


class Scripted(ReplayChatCompletionClient):
    """Replies with what `script(messages)` returns or awaits: text, or a list of calls."""

    def __init__(self, script):
        super().__init__([], model_info=INFO)
        self.script = script

    async def create(self, messages, **options):
        for message, following in zip(messages, [*messages[1:], None], strict=True):
            if isinstance(message, AssistantMessage) and isinstance(message.content, list):
                assert following.type == "FunctionExecutionResultMessage", "as real APIs insist"
        await asyncio.sleep(0.001)
        reply = self.script(messages)
        reply = await reply if asyncio.iscoroutine(reply) else reply
        usage = RequestUsage(prompt_tokens=1, completion_tokens=1)
        return CreateResult(finish_reason="stop", content=reply, usage=usage, cached=False)


class Remote(Workbench):
    async def list_tools(self):
        return [{"name": "quote"}]

    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        await forever()

    start = stop = reset = save_state = load_state = None


async def warm_client(server):
    """A real client. Its first call imports much of the SDK, which a short limit would blame."""
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    client = OpenAIChatCompletionClient(model="gpt-4o-mini", base_url=server.url, api_key="none")
    await client.create([UserMessage(content="Hello.", source="user")])
    return client


async def forever():
    await asyncio.Event().wait()  # waits for ever


def hangs_once(then):
    """An async function whose first call never returns. `.calls` counts them."""

    async def act(*arguments):
        act.calls += 1
        if act.calls == 1:
            await forever()
        return then

    act.calls = 0
    return act


def said(result):
    return [m.to_text() for m in result.messages if isinstance(m, BaseChatMessage)]


async def incident_of(watchdog, status="open", count=1):
    async with asyncio.timeout(PATIENCE):
        while len(found := watchdog.having(status)) < count:
            await asyncio.sleep(0.05)
    return found[count - 1]


@asynccontextmanager
async def nothing_left(watchdog):
    """The block leaves no task running and no run open."""
    before = asyncio.all_tasks()
    yield
    async with asyncio.timeout(PATIENCE):
        while asyncio.all_tasks() - before or watchdog.engine.runs:
            await asyncio.sleep(0.01)
