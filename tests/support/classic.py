"""Agents of classic AutoGen on the scripted model server."""

import autogen

NEVER = {"human_input_mode": "NEVER", "max_consecutive_auto_reply": 1000}


def llm(*servers, **options):
    entries = [{"model": "gpt-4o-mini", "api_key": "none", "base_url": s.url} for s in servers]
    return {"config_list": entries, "cache_seed": None, **options}


def assistant(model, name="clerk", **options):
    return autogen.ConversableAgent(name, **{"llm_config": llm(model), **NEVER, **options})


def pair(model, *tools, **options):
    """A user who runs tools and ends the chat at the first plain reply, and a clerk."""
    ends = {"is_termination_msg": lambda message: not message.get("tool_calls")}
    user, clerk = autogen.ConversableAgent("user", **{**NEVER, **ends, **options}), assistant(model)
    for tool in tools:
        autogen.register_function(tool, caller=clerk, executor=user, description=tool.__name__)
    return user, clerk


def replying(name, reply, **options):
    """An agent with no model, whose `reply` gets the last message's text."""
    agent = autogen.ConversableAgent(name, **{**NEVER, **options})
    agent.register_reply(
        [autogen.Agent, None], lambda _, messages, **__: (True, reply(messages[-1]["content"]))
    )
    return agent


def manager_of(*agents, method="round_robin", rounds=1000, **options):
    group = autogen.GroupChat([*agents], [], max_round=rounds, speaker_selection_method=method)
    return autogen.GroupChatManager(group, **{"llm_config": False, **options})
