"""Small chat templates, each with a habit that some real ones have."""

# Each runs for every message `m`, and may refuse it or change what is shown of it.
HABITS = {
    "no_system": "{{ raise_exception('System role not supported') if m.role == 'system' }}",
    "no_late_system": "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}",
    "system_only_before_a_question": (
        "{% if m.role == 'system' and messages[-1].role != 'user' %}{% continue %}{% endif %}"
    ),
    "developer_only_first": (
        "{% if m.role == 'developer' and loop.index > 2 %}{% continue %}{% endif %}"
    ),
    "needs_user": (
        "{{ raise_exception('No user query') if 'user' not in messages | map(attribute='role') }}"
    ),
    "first_is_a_question": (
        "{% if tools and m.role != 'system' and not ns.seen %}{% set calls = [] %}{% endif %}"
        "{% set ns.seen = ns.seen or m.role != 'system' %}"
    ),
    "alternates": (
        "{% if m.role in ('user', 'assistant') and not calls %}"
        "{{ raise_exception('Roles must alternate') if (m.role == 'user') != ns.turn is even }}"
        "{% set ns.turn = ns.turn + 1 %}{% endif %}"
    ),
    "one_answer_at_a_time": (
        "{% if m.role == 'assistant' and not loop.first and loop.previtem.role == m.role %}"
        "{% continue %}{% endif %}"
    ),
    "no_empty": "{{ raise_exception('An assistant message is empty') if not (text or calls) "
    "and m.role != 'tool' }}",
    "one_call": "{% set calls = calls[:1] %}",
    "one_result": (
        "{% if m.role == 'tool' and loop.previtem.role == 'tool' %}{% continue %}{% endif %}"
    ),
    "short_ids": "{% for c in calls if c.id | length != 9 %}{{ raise_exception('') }}{% endfor %}",
    "drops_text_beside_calls": "{% set text = '' if calls else text %}",
    "calls_only_beside_null": "{% set calls = calls if m.content is none else [] %}",
    "ignores_calls": "{% set calls = [] %}",
    "no_tool_role": "{{ raise_exception('Unknown role') if m.role == 'tool' }}",
    "ignores_results": "{% if m.role == 'tool' %}{% continue %}{% endif %}",
}
_HEAD = "{{ tools | tojson if tools }}"
_MESSAGES = (
    "{% set ns = namespace(turn=0, seen=false) %}{% for m in messages %}"
    "{% set text = m.content or '' %}{% set calls = m.tool_calls or [] %}HABITS"
    "({{ m.role }}){{ text }}"
    "{% for c in calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
    "{% endfor %}"
)
LISTS_FIELDS = (
    "{% macro fields(schema) %}"
    "{% for name, field in (schema.properties or {}).items() if name != 'description' %}"
    "{{ name + ': ' + (field.type or 'any') }} {{ field.description }} {{ fields(field) }}"
    "{% endfor %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.description }} {{ fields(t.function.parameters) }}"
    "{% endfor %}" + _MESSAGES.replace("HABITS", "")
)
THREE_LEVELS = (
    "{% set level = reasoning_effort | default('xhigh') %}"
    "{{ raise_exception('Unexpected effort') if level not in ['low', 'medium', 'xhigh'] }}"
    "(effort {{ level }})"
)


def source_of(*habits):
    return _HEAD + _MESSAGES.replace("HABITS", "".join(HABITS[name] for name in habits))


def call(call_id, arguments="{}"):
    return {"type": "function_call", "call_id": call_id, "name": "find", "arguments": arguments}


def output(call_id, text):
    return {"type": "function_call_output", "call_id": call_id, "output": text}
