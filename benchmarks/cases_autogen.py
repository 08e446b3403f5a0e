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
from harness import compared
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

MESSAGES = 1000
VARIANTS = (
    "bare",
    "stallwatch",
    "not watched, beside a watchdog",
    "an empty handler",
    "OpenTelemetry",
)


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


def options_for(variant):
    if variant == "OpenTelemetry":
        tracing = TracerProvider()
        tracing.add_span_processor(SimpleSpanProcessor(Nowhere()))
        return {"tracer_provider": tracing}
    if variant == "an empty handler":
        return {"intervention_handlers": [DefaultInterventionHandler()]}
    if variant != "bare":
        from stallwatch import Watchdog
        from stallwatch_autogen import StallwatchIntervention

        options_for.handler = StallwatchIntervention(Watchdog())
    return {"intervention_handlers": [options_for.handler]} if variant == "stallwatch" else {}


def posting(variant, post):
    options = options_for(variant)

    async def work():
        runtime = SingleThreadedAgentRuntime(**options)
        await Counter.register(runtime, "counter", lambda: Counter("Counts"))
        await runtime.add_subscription(TypeSubscription("numbers", "counter"))
        Counter.handled = 0
        runtime.start()
        for value in range(MESSAGES):
            await post(runtime, Number(value))
        await runtime.stop_when_idle()
        assert Counter.handled == MESSAGES

    return lambda: asyncio.run(work())


@compared(*VARIANTS)
def sends(variant):
    counter = AgentId("counter", "default")
    return posting(variant, lambda runtime, message: runtime.send_message(message, counter))


@compared(*VARIANTS)
def publishes(variant):
    numbers = TopicId("numbers", "default")
    return posting(variant, lambda runtime, message: runtime.publish_message(message, numbers))
