"""Tools' names: beside a server's label, and in allow lists and block lists.

A name that a server does not have is a slip, or a tool that it has dropped, and we cannot tell
which. An error would end every conversation in the second case, so it is a warning. A slip in a
block list would let the tool run, so whatever the name may stand for is held back too.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple
from unicodedata import normalize

from msgspec.structs import replace

from orchestrator.core.safe_names import UNSAFE
from orchestrator.core.tools import ApprovalFilters, ListedTool, McpTool, ToolFilter
from orchestrator.settings import McpServerSettings

_LONGEST_PAIR = 60  # leaves room for the `__` between them, and for a `_` after a clash
_MOST_OF_A_REQUEST = 16  # names whose likeness is worked out, which is slow
_LONGEST_NAME = 100


class Strays(NamedTuple):
    warnings: list[str]
    held_back: set[str]


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def permits(config: McpServerSettings, name: str) -> bool:
    allowed = config.allowed_tools
    return (allowed is None or matches(name, allowed)) and not matches(name, config.blocked_tools)


def needs_approval(config: McpServerSettings, name: str) -> bool:
    asks = config.require_approval
    return asks if isinstance(asks, bool) else name in asks


def allowed_by_both(first: list[str] | None, second: list[str] | None) -> list[str] | None:
    if first is None or second is None:
        return second if first is None else first
    both = [name for name in first if matches(name, second)]
    return both + [name for name in second if matches(name, first) and name not in both]


def with_shared_name(tool: ListedTool, label: str) -> ListedTool:
    """Adds the name to use if another tool has this one's, where the label would make it unsafe."""
    name = tool.offered_as or tool.name
    if len(label) + len(name) <= _LONGEST_PAIR and label.isascii():
        return tool
    checksum = zlib.crc32(f"{label}\0{tool.name}".encode(errors="replace"))
    start = f"{UNSAFE.sub('_', label[:16])}__{name}"[: _LONGEST_PAIR - 9]
    return replace(tool, shared_as=f"{start}_{checksum:08x}")


def strays_of_operator(label: str, config: McpServerSettings, names: Collection[str]) -> Strays:
    strays = Strays([], set())
    for key, patterns in (("allowed", config.allowed_tools), ("blocked", config.blocked_tools)):
        for pattern in patterns or ():
            if pattern != "*" and not any(matches(name, [pattern]) for name in names):
                _note(strays, label, f"{key}_tools", pattern, names)
    return strays


def strays_of_request(spec: McpTool, names: Collection[str]) -> Strays:
    strays = Strays([], set())
    lists = {"blocked_tools": spec.blocked_tools, "allowed_tools": _named(spec.allowed_tools)}
    rule = spec.require_approval
    if isinstance(rule, ApprovalFilters):
        lists["require_approval"] = [*_named(rule.always), *_named(rule.never)]
    unknown = [
        (key, name)
        for key, given in lists.items()
        for name in dict.fromkeys(given)
        if name not in names
    ]
    for key, name in unknown[:_MOST_OF_A_REQUEST]:
        _note(strays, spec.server_label, key, name, names)
    rest = unknown[_MOST_OF_A_REQUEST:]
    if rest:
        strays.warnings.append(f"MCP server {spec.server_label!r} lacks {len(rest)} more of them.")
        blocked = {_plain(name) for key, name in rest if key == "blocked_tools"}
        strays.held_back.update(name for name in names if _plain(name) in blocked)
    return strays


def _named(given: list[str] | ToolFilter | None) -> Sequence[str]:
    return (given.tool_names if isinstance(given, ToolFilter) else given) or ()


def _note(strays: Strays, label: str, key: str, name: str, names: Collection[str]) -> None:
    name = name[:_LONGEST_NAME]
    meant = _meant(name, names)
    warning = f"{key} names {name!r}, which MCP server {label!r} does not offer."
    likely = meant or get_close_matches(name, names, 1)
    if likely:
        warning += f" Did you mean {' or '.join(likely[:5])}?"
    if meant and key == "blocked_tools":
        warning += " That is not offered until the name is corrected or removed."
        strays.held_back.update(meant)
    strays.warnings.append(warning)


def _meant(name: str, names: Collection[str]) -> list[str]:
    if name.count("*") in (1, 2):  # more would be slow to match
        return [each for each in names if fnmatchcase(each, name)]
    bare = re.split(r"__|[./:]", name.rstrip("./:"))[-1]  # other tools put the server's label first
    plain = {each: _plain(each) for each in names}
    wanted = {_plain(name), _plain(bare)}
    if wanted.isdisjoint(plain.values()):
        close = get_close_matches(_plain(bare), plain.values(), 5)
        wanted = {each for each in close if _is_slip(_plain(bare), each)}
        wanted |= {*get_close_matches(_plain(bare), plain.values(), 5, 0.9)}
    return [each for each in names if plain[each] in wanted]


def _is_slip(given: str, name: str) -> bool:
    """One letter is wrong, missing or extra, or two are swapped. `sign_out` is not `sign_in`."""
    start = _common_start(given, name)
    end = _common_start(given[start:][::-1], name[start:][::-1])
    typed = given[start : len(given) - end]
    meant = name[start : len(name) - end]
    longer = max(len(typed), len(meant))
    return longer <= 1 or (longer == 2 and typed == meant[::-1])


def _common_start(first: str, second: str) -> int:
    shorter = min(len(first), len(second))
    return next((at for at in range(shorter) if first[at] != second[at]), shorter)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", normalize("NFKC", name[:_LONGEST_NAME])).lower()
