"""Loaded by Schemathesis. Random names are all unknown, so most are swapped for real ones."""

import os
import zlib

import schemathesis


@schemathesis.hook
def before_call(_context, case, _options):
    chance = zlib.crc32(ascii((case.body, case.path_parameters, case.query)).encode())
    if chance % 8 == 0:
        return
    if isinstance(case.body, dict):
        if isinstance(case.body.get("model"), str):
            case.body["model"] = "scripted"
        for key in ("previous_response_id", "conversation"):
            case.body.pop(key, None)
    if "id" in (case.path_parameters or {}) and case.method.upper() != "DELETE":
        kind = "CONVERSATION" if "conversations" in case.path else "RESPONSE"
        case.path_parameters["id"] = os.environ[f"KNOWN_{kind}"]
