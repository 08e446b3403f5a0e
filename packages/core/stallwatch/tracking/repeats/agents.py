"""Judges an agent by its tool calls and its replies.

- A tool's result or a model's reply is judged in every scope around it, since a loop can go round
  inside one agent or between several.
- A reply that asks for tools is judged by those calls. While they repeat, other steps between them
  are housekeeping, and no news. A prompt that shows the model something new is.
- What goes on inside a tool can be news outside it, but never a repeat.
"""

from __future__ import annotations

from math import inf
from typing import Any

from stallwatch.tracking.repeats import prompts
from stallwatch.tracking.repeats.fingerprints import fingerprint, unique
from stallwatch.tracking.repeats.loops import UNSEEN, Kind, Loop, Shape
from stallwatch.tracking.repeats.news import HEAD_START, MAX_FINGERPRINTS, NEWS, REPEAT, Lap
from stallwatch.tracking.repeats.outcomes import THINKS
from stallwatch.tracking.repeats.places import place_of
from stallwatch.tracking.repeats.scopes import Repeats, Tracked, allowance_of, note_repeat, of
from stallwatch.tracking.repeats.sketches import SHORT

MAX_SCOPES = 8  # around one call
MAX_STALE = 1000
ASIDES = 2  # new replies that may come between two repeated tool calls, as from a summariser

Scopes = list[tuple[Tracked, Repeats, Tracked | None]]


def scopes_of(step: Tracked, parent: Tracked, nearest: Repeats) -> Scopes:
    """Each step around a call, with the child that the call is in: None beyond a tool."""
    found: Scopes = [(parent, nearest, step)]
    child: Tracked | None = parent
    while (around := parent.parent) is not None and len(found) < MAX_SCOPES:
        child = None if child is None or parent.kind == "tool" else parent
        found.append((around, around.repeats or of(around), child))
        parent = around
    return found


def note_tool(step: Tracked, scopes: Scopes, now: float) -> None:
    """Until the run has earned a sketch, a new call is news, and a long result is not even read."""
    nearest, asked, output = scopes[0][1], False, step.output
    call = nearest.call_of(step)
    is_short = output is None or (type(output) is str and len(output) <= SHORT)
    result = hash((hash((output,)), step.name)) if is_short else 0  # as a `Lap` has it
    allowance = scopes[-1][1].allowance or allowance_of(step)
    in_doubt = now + HEAD_START * is_short >= allowance.free_at
    for _, scope, child in scopes:
        if scope.loop is not None or call in scope.memory or result in scope.memory:
            in_doubt = True
        if child is not None:
            scope.unanswered = False
            if scope.asked:
                scope.asked -= 1
                asked = True
            elif scope.has_model and step.origin is not None and step.origin.answers_model:
                asked = True  # as a block of code in a reply is
    if not asked:
        nearest.note_pace(now)
        if step.input is None and output is None and not (step.repeats and step.repeats.inside):
            call = unique()  # it doesn't say what it works on
    if in_doubt:
        lap = Lap(step.name, call, step.input, output, step.failed, now)
        lap.asked = asked
        return _judge(step, lap, scopes)
    for _, scope, child in scopes:
        if len(seen := scope.memory) > MAX_FINGERPRINTS:
            seen.clear()
        seen.update((call, result, call ^ result) if is_short else (call,))
        scope.since_call = 0
        if child is step:
            scope.last_end = now
        elif child is not None:
            scope.note_child(child, step, now)


def _judge(step: Tracked, lap: Lap, scopes: Scopes) -> None:
    allowance = allowance_of(step)
    for around, scope, child in scopes:
        loop, scope.since_call = scope.loop, 0
        verdict = scope.memory.judge(lap, allowance, loop is not None)
        if child is None:
            if verdict is NEWS:
                scope.end_loop()
        elif loop is not None and loop.shape is Shape.TOOL_CALLS and not lap.asked:
            pass
        elif verdict is not NEWS:
            note_repeat(around, scope, child, step, lap, verdict)
        else:
            if loop is not None and not _is_idle_thought(lap, loop):
                scope.end_loop()
            scope.note_child(child, step, lap.now)


def _is_idle_thought(lap: Lap, loop: Loop) -> bool:
    return bool(THINKS.search(lap.name)) or (loop.kind is Kind.FAILING and lap.text == "")


def note_model(step: Tracked, scopes: Scopes, now: float) -> None:
    prompt, reply, unanswered = step.input, step.output, None
    asks = not step.failed and (reply is None or (type(reply) is str and prompts.is_action(reply)))
    for _, scope, child in scopes:
        if (loop := scope.loop) is not None:
            if not loop.model_calls:  # a framework may call its tools far from the user's code
                loop.where, loop.is_foreign = place_of(step), prompts.is_in_another_language(prompt)
                if loop.is_foreign:  # which was not known at its first repeat
                    loop.kinds.clear()
            loop.model_calls += 1
            loop.model_time += now - step.started
        if child is not None:
            scope.has_model = True
            if unanswered is None:
                unanswered = scope.unanswered
            if asks:
                scope.asked, scope.unanswered = prompts.MAX_CALLS, True
    continues = unanswered is not None and prompt is not None and prompts.ends_in_result(prompt)
    if continues and unanswered and not step.failed:
        _note_unseen_call(step, scopes, now)
    if not asks:
        _note_reply(step, scopes, unanswered, now)
        for _, scope, child in scopes if not step.failed else ():
            if child is not None:  # plain steps don't tell a reply from words around a tool call
                scope.asked = prompts.MAX_CALLS * continues
                scope.unanswered = scope.unanswered and False
    elif not continues and prompt is not None:  # something has come after the tools' results
        shown = _shown(step, unanswered)
        for _, scope, child in scopes:
            if child is not None and not scope.memory.has_seen(shown):
                scope.end_loop()


def _shown(step: Tracked, unanswered: bool | None) -> int:
    if step.input is None:
        return unique()
    stale, after_tools = of(step.run).stale or (), unanswered is not None
    return prompts.fingerprint_prompt(step.input, stale, after_tools=after_tools)


def _note_unseen_call(step: Tracked, scopes: Scopes, now: float) -> None:
    """A call that was refused, answered from a cache or made by plain code shows only in the next
    prompt. Its name is the model's output there, and so private."""
    prompt: Any = step.input
    asked, result = prompts.last_call(prompt)
    call = hash((step.agent, fingerprint(asked) or unique()))
    lap = Lap(UNSEEN, call, asked, result, False, now)
    lap.asked = True
    _judge(step, lap, scopes)


def _note_reply(step: Tracked, scopes: Scopes, unanswered: bool | None, now: float) -> None:
    lap = Lap(step.name, hash((step.name, step.agent)), None, step.output, step.failed, now)
    lap.reply = True
    run, allowance, shown = of(step.run), allowance_of(step), None
    for around, scope, child in scopes:
        loop, memory, scope.since_call = scope.loop, scope.memory, 0
        repeat = memory.judge(lap, allowance, loop is not None) is REPEAT
        if repeat and child is not None:
            if run.stale is None or len(run.stale) > MAX_STALE:
                run.stale = set()
            run.stale.add(lap.got)
            shown = shown or _shown(step, unanswered) + (step.repeats.key if step.repeats else 0)
            repeat = memory.has_seen(shown)
        # Nor does one stray phrase end a loop that has been reported.
        stray = loop is not None and not repeat and loop.due_at < inf
        if child is not None and loop is not None and (stray or loop.shape is Shape.TOOL_CALLS):
            loop.replies += 1
            if loop.replies > ASIDES:
                scope.end_loop()
        elif not repeat:
            scope.end_loop()
            if child is not None:
                scope.note_child(child, step, now)
        elif child is not None:
            note_repeat(around, scope, child, step, lap, REPEAT)
