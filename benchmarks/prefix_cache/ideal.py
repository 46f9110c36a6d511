"""The floor: what the template alone makes an engine compute again.

This client has no server between. It gives the template every message as it was first written, and
only ever adds to them. It changes no message's role, unless the template refuses that role there.
"""

import json

from benchmarks.prefix_cache.model import PrefixCache, assistant_message


def play(session, model, note_first):
    cache = PrefixCache()
    tools = [{"type": "function", "function": tool} for tool in session.tools]
    variables = {"clear_thinking": False} if session.keeps_reasoning else {}
    messages = [{"role": "system", "content": "\n\n".join(session.instructions)}]

    def note(text):
        role = "system" if model.takes_late_system else "user"
        return [{"role": role, "content": text}] if text else []

    for turn in session.turns:
        asked = [{"role": "user", "content": "\n".join(turn.question)}]
        messages += note(turn.note) + asked if note_first else asked + note(turn.note)
        for step in turn.steps:
            message = assistant_message(step)
            cache.generate(model.render(messages, tools, variables), model.writes(message))
            messages.append(message)
            for call in step.calls:
                result = json.dumps(call.loads) if call.loads else call.result
                messages.append({"role": "tool", "content": result})
            messages += note(step.note)
    return cache.prefills
