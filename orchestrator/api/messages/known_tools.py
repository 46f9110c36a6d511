"""The tools that a client runs and declares by type alone, since Anthropic's models know them.

Other models do not, so each gets a description and a schema here. The names of the arguments and
commands are those that clients' handlers expect.
"""

from __future__ import annotations

import re

from orchestrator.api.messages.body import MessagesTool
from orchestrator.core.tools import FunctionTool, Schema

_KNOWN = re.compile(r"(bash|text_editor|memory|computer)_(\d{8})")


def is_known_tool(kind: str | None) -> bool:
    return _KNOWN.fullmatch(kind or "") is not None


def known_tool(tool: MessagesTool) -> FunctionTool:
    family, _, date = (tool.type or "").rpartition("_")
    match family:
        case "bash":
            return _bash(tool.name or "bash")
        case "text_editor":
            older = date < "20250429"
            usual_name = "str_replace_editor" if older else "str_replace_based_edit_tool"
            return _editor(tool.name or usual_name, can_undo=older)
        case "memory":
            return _memory(tool.name or "memory")
    return _computer(tool, date)


def _bash(name: str) -> FunctionTool:
    return _tool(
        name,
        "Run a command in a bash shell, which keeps its state between calls.",
        command=_text("The command. Required unless `restart` is true."),
        restart={"type": "boolean", "description": "True to start a new shell."},
    )


def _editor(name: str, *, can_undo: bool) -> FunctionTool:
    return _tool(
        name,
        "View a file or a directory, create a file, replace text in one, or insert lines.",
        "command",
        "path",
        command=_one_of("view create str_replace insert" + " undo_edit" * can_undo),
        path=_text("The file or directory."),
        **_editing("new_str" if can_undo else "insert_text"),
    )


def _memory(name: str) -> FunctionTool:
    return _tool(
        name,
        "Keep notes that outlast this conversation, as files under /memories. View that "
        "directory before you start a task.",
        "command",
        command=_one_of("view create str_replace insert delete rename"),
        path=_text("A path under /memories. Required except for `rename`."),
        **_editing("insert_text"),
        old_path=_text("For `rename`: the present path."),
        new_path=_text("For `rename`: the new path."),
    )


def _editing(inserted: str) -> dict[str, Schema]:
    fields = {
        "view_range": _numbers("For `view`: the first and last line, from 1. -1 is the end."),
        "file_text": _text("For `create`: the whole content."),
        "old_str": _text("For `str_replace`: text that occurs exactly once."),
        "new_str": _text("For `str_replace`: what takes its place."),
        "insert_line": {"type": "integer", "description": "For `insert`: after which line."},
    }
    also = fields[inserted]["description"] + " " if inserted in fields else ""
    return fields | {inserted: _text(f"{also}For `insert`: the text to insert.")}


def _computer(tool: MessagesTool, date: str) -> FunctionTool:
    actions = "screenshot cursor_position key type mouse_move left_click left_click_drag"
    actions += " right_click middle_click double_click"
    fields = {
        "coordinate": _numbers("[x, y] in pixels, from the top left."),
        "text": _text("What to type, or keys such as `ctrl+s` or `Return`."),
    }
    if date >= "20250124":
        actions += " triple_click left_mouse_down left_mouse_up scroll hold_key wait"
        fields["start_coordinate"] = _numbers("For `left_click_drag`: where it starts.")
        fields["scroll_direction"] = _one_of("up down left right")
        fields["scroll_amount"] = {"type": "integer"}
        fields["duration"] = {"type": "number", "description": "Seconds to hold a key or wait."}
    if tool.enable_zoom:
        actions += " zoom"
        fields["region"] = _numbers("For `zoom`: [left, top, right, bottom].")
    description = "Use a computer's screen, mouse and keyboard."
    if tool.display_width_px and tool.display_height_px:
        description += f" The screen is {tool.display_width_px} by {tool.display_height_px} pixels."
    return _tool(tool.name or "computer", description, "action", action=_one_of(actions), **fields)


def _tool(name: str, description: str, /, *required: str, **properties: Schema) -> FunctionTool:
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return FunctionTool(name=name, description=description, parameters=schema)


def _text(description: str) -> Schema:
    return {"type": "string", "description": description}


def _numbers(description: str) -> Schema:
    return {"type": "array", "items": {"type": "integer"}, "description": description}


def _one_of(words: str) -> Schema:
    return {"type": "string", "enum": words.split()}
