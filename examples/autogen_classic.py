"""A classic AutoGen chat whose tool hangs. stallwatch stops the tool and tells the model.

It needs pyautogen 0.2 or AG2 0.x, but no key and no network: `python examples/autogen_classic.py`
"""

import threading

from autogen import ConversableAgent

from stallwatch import Watchdog
from stallwatch_autogen import watch


def charge_card(amount: int) -> str:
    threading.Event().wait()  # the payment provider never answers
    return "Charged."


def scripted(agent, messages, sender, config):
    """Stands in for a real model."""
    if "[stallwatch]" in messages[-1]["content"]:
        return True, "The payment is unconfirmed."
    call = {"name": "charge_card", "arguments": '{"amount": 30}'}
    return True, {"tool_calls": [{"id": "1", "type": "function", "function": call}]}


clerk = ConversableAgent("clerk", human_input_mode="NEVER")
clerk.register_reply(ConversableAgent, scripted)
user = ConversableAgent("user", human_input_mode="NEVER", function_map={"charge_card": charge_card})

watch(user, Watchdog(stall_after=2, on_stall="recover"))
print(user.initiate_chat(clerk, message="Charge 30 euros.", max_turns=2, silent=True).summary)
