"""NVIDIA Dynamo's frontend, which refuses any field that it does not know."""

from orchestrator.engine import Capabilities
from orchestrator_adapters.remote import RemoteEngine, same

_VERBATIM = {"skip_special_tokens": False, "no_stop_trim": True}


class Dynamo(RemoteEngine):
    kind = "dynamo"
    owner = "nvidia"
    capabilities = Capabilities(clamps_limit=False, stop_needs_end_token=True)
    raw_constants = _VERBATIM
    raw_hints = chat_hints = same("cache_salt")
    raw_schema_field = "guided_json"
