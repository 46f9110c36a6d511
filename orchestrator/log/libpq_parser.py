"""A program that prints what libpq makes of an address, its service file and PG* variables.

It is a process of its own because libpq and its bindings would add 16 MB to a server for good.
"""

from __future__ import annotations

import json
import os
import sys


def resolve(text: str) -> dict[str, str]:
    from psycopg import OperationalError
    from psycopg.pq import Conninfo

    def defaults() -> dict[str, str]:
        """Without those that are only compiled in."""
        return {
            option.keyword.decode(): option.val.decode()
            for option in Conninfo.get_defaults()
            if option.val is not None
            and (option.val != option.compiled or os.fsdecode(option.envvar or b"") in os.environ)
        }

    try:
        parsed = Conninfo.parse(text.encode())
    except OperationalError as error:
        raise ValueError(str(error)) from None
    given = {each.keyword.decode(): each.val.decode() for each in parsed if each.val is not None}
    service = given.pop("service", None) or os.environ.get("PGSERVICE")
    if not service:
        return defaults() | given
    os.environ["PGSERVICE"] = service
    resolved = defaults() | given
    del resolved["service"]
    # Here libpq passes over a service that it cannot find, and we would connect somewhere else.
    for name in [name for name in os.environ if name.startswith("PG")]:
        if name not in ("PGSERVICE", "PGSERVICEFILE", "PGSYSCONFDIR"):
            del os.environ[name]
    with_service = defaults()
    del os.environ["PGSERVICE"]
    if with_service == defaults() | {"service": service}:
        raise ValueError(f"no service file defines the service {service}")
    return resolved


if __name__ == "__main__":
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    try:
        json.dump({"options": resolve(request["text"])}, sys.stdout)
    except ValueError as error:
        json.dump({"error": str(error)}, sys.stdout)
