"""Refusing the fields that would change a result and that we do not act on.

Any other unknown field concerns a vendor's own service, and is ignored.
"""

from __future__ import annotations

from collections.abc import Mapping

from orchestrator.api.body import Json, unsupported

_SCHEMA = "Use this API's own structured output."
# What users of an engine's own server send as `extra_body`, with the way out where there is one.
ENGINE_FIELDS = {
    "chat_template": "The operator sets the template.",
    "continue_final_message": "An assistant message cannot be continued.",
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_choice"), _SCHEMA),
    **dict.fromkeys(("guided_regex", "guided_grammar", "grammar", "json_schema"), _SCHEMA),
    **dict.fromkeys(("logit_bias", "bad_words", "allowed_token_ids", "stop_token_ids"), ""),
    **dict.fromkeys(("ignore_eos", "min_tokens", "use_beam_search", "echo", "documents"), ""),
    "include_stop_str_in_output": "",
}


def refuse_fields(body: Json, fields: Mapping[str, str]) -> None:
    """An empty or false value asks for nothing, and passes."""
    for name, value in body.items():
        if name in fields and value:
            raise unsupported(name, fields[name])
