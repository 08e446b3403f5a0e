"""A real deadlock on AutoGen's core runtime, for `stallwatch demo`. Nobody declares a wait."""

# No `from __future__ import annotations`: AutoGen routes messages by the handlers' annotations.
import asyncio
from dataclasses import dataclass

from autogen_core import AgentId, MessageContext, RoutedAgent, SingleThreadedAgentRuntime, rpc

from stallwatch import Watchdog
from stallwatch_autogen import StallwatchIntervention

WRITER, CRITIC = AgentId("writer", "default"), AgentId("critic", "default")


@dataclass
class Text:
    content: str


@dataclass
class SourcesRequest:
    claim: str


class Writer(RoutedAgent):
    def __init__(self) -> None:
        super().__init__("Writes articles")
        self.notes = asyncio.Lock()

    @rpc
    async def write(self, message: Text, ctx: MessageContext) -> Text:
        async with self.notes:
            verdict = await self.send_message(Text(f"A draft on {message.content}"), CRITIC)
        return Text(verdict.content)

    @rpc
    async def list_sources(self, message: SourcesRequest, ctx: MessageContext) -> Text:
        async with self.notes:
            return Text("two interviews")


class Critic(RoutedAgent):
    @rpc
    async def review(self, message: Text, ctx: MessageContext) -> Text:
        sources = await self.send_message(SourcesRequest(message.content), WRITER)
        return Text(f"Sound, given {sources.content}")


async def writer_and_critic(watchdog: Watchdog) -> None:
    """The writer holds its notes while the critic reviews, and the critic asks to see them."""
    runtime = SingleThreadedAgentRuntime(intervention_handlers=[StallwatchIntervention(watchdog)])
    await Writer.register(runtime, WRITER.type, Writer)
    await Critic.register(runtime, CRITIC.type, lambda: Critic("Reviews drafts"))
    runtime.start()
    try:
        await runtime.send_message(Text("tidal power"), WRITER)
    finally:
        await runtime.stop()
