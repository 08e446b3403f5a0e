import pytest
from autogen_agentchat.agents import AssistantAgent

from stallwatch import StallError
from stallwatch_autogen import watch as watched
from support.teams import Scripted, call, since


@since("0.6.2")
async def test_asking_again_and_again_for_a_tool_that_is_not_there_is_a_livelock(simulate):
    agent = AssistantAgent("clerk", Scripted(lambda _: [call("made_up")]), max_tool_iterations=9999)
    with pytest.raises(StallError, match="clerk keeps calling unknown tool") as stopped:
        await watched(agent, simulate(on_stall="abort")).run(task="Go.")
    assert "made_up" not in stopped.value.incident.to_json()
