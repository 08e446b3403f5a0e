"""A team whose tool hangs once. stallwatch says where, runs the tool again, and the team finishes.

It needs no key and no network: `python examples/autogen_team.py`
"""

import asyncio

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import FunctionCall
from autogen_core.models import CreateResult, ModelInfo, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient

from stallwatch import Watchdog
from stallwatch_autogen import watch

requests = []


async def request_quote(part: str) -> str:
    """Ask the supplier for the price of a part."""
    requests.append(part)
    if len(requests) == 1:
        await asyncio.Event().wait()  # the supplier never answers the first request
    return f"{part} at 12 euros"


def scripted(reply):
    """Stands in for a real model client."""
    usage = RequestUsage(prompt_tokens=0, completion_tokens=0)
    result = CreateResult(finish_reason="stop", content=reply, usage=usage, cached=False)
    info = ModelInfo(
        vision=False, function_calling=True, json_output=False, structured_output=False, family="x"
    )
    return ReplayChatCompletionClient([result], model_info=info)


async def main():
    call = FunctionCall(id="1", name="request_quote", arguments='{"part": "valves"}')
    buyer = AssistantAgent("buyer", scripted([call]), tools=[request_quote])
    accountant = AssistantAgent("accountant", scripted("Booked."))
    team = RoundRobinGroupChat([buyer, accountant], name="purchasing", max_turns=2)

    watchdog = Watchdog(stall_after=2, on_stall="retry")
    result = await watch(team, watchdog).run(task="Order valves.")
    print(*(message.to_text() for message in result.messages[-2:]), sep="\n")


asyncio.run(main())
