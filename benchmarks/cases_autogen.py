"""AutoGen's core runtime: 1,000 messages from outside to an agent that does nothing."""

import asyncio
from dataclasses import dataclass

from autogen_core import (
    AgentId,
    DefaultInterventionHandler,
    MessageContext,
    RoutedAgent,
    SingleThreadedAgentRuntime,
    TopicId,
    TypeSubscription,
    event,
    rpc,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

from stallwatch import Watchdog
from stallwatch_autogen import StallwatchIntervention

MESSAGES = 1000


@dataclass
class Number:
    value: int


class Counter(RoutedAgent):
    handled = 0

    @rpc
    async def answer(self, message: Number, ctx: MessageContext) -> Number:
        Counter.handled += 1
        return Number(message.value + 1)

    @event
    async def note(self, message: Number, ctx: MessageContext) -> None:
        Counter.handled += 1


class Nowhere(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def variants(post):
    """The wrappers are in place for all four, and idle where nothing is watched."""
    tracing = TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(Nowhere()))
    options = {
        "bare": {},
        "empty handler": {"intervention_handlers": [DefaultInterventionHandler()]},
        "watched": {"intervention_handlers": [StallwatchIntervention(Watchdog())]},
        "OpenTelemetry": {"tracer_provider": tracing},
    }

    async def work(options):
        runtime = SingleThreadedAgentRuntime(**options)
        await Counter.register(runtime, "counter", lambda: Counter("Counts"))
        await runtime.add_subscription(TypeSubscription("numbers", "counter"))
        Counter.handled = 0
        runtime.start()
        for value in range(MESSAGES):
            await post(runtime, Number(value))
        await runtime.stop_when_idle()
        assert Counter.handled == MESSAGES

    return {name: lambda each=each: asyncio.run(work(each)) for name, each in options.items()}


def sends():
    counter = AgentId("counter", "default")
    return variants(lambda runtime, message: runtime.send_message(message, counter))


def publishes():
    numbers = TopicId("numbers", "default")
    return variants(lambda runtime, message: runtime.publish_message(message, numbers))
