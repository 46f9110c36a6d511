"""What becomes of each type of item, part, block and tool, and of the fields of those we read.

A type that is not here is noted in history, and refused in `tools` unless it is a vendor's own. A
noted part is refused in the user's newest message.
"""

from orchestrator.api.table.row import Fate, rows

_VENDORS_WORK = "A record of another vendor's own work, which its answer then used."
_CITED = "Those of a search in the history become the markers that the model wrote."
_CACHING = "Engines cache prefixes by themselves."
_HOSTED = "It runs at the vendor. A request with no other tool is refused."
_IF_OURS = "If this server made it. Another vendor's is left out."
_IF_SET_UP = "If it is not set up here, it is left out."
_CLIPS = "In a user's message. Elsewhere, or if the engine cannot take it, it is noted."
_EMBEDS = "The same, if callers are trusted with `raw_prompts`."

RESPONSES_ITEMS = {
    **rows("additional_tools compaction custom_tool_call custom_tool_call_output", Fate.OBEYED),
    **rows("function_call function_call_output item_reference", Fate.OBEYED),
    **rows("mcp_approval_request mcp_approval_response mcp_call mcp_list_tools", Fate.OBEYED),
    **rows("message reasoning tool_search_call tool_search_output", Fate.OBEYED),
    **rows("configuration_update compaction_trigger", Fate.OBEYED),
    **rows("agent_message current_time_reminder", Fate.CONVERTED, "A user message."),
    **rows(
        "apply_patch_call apply_patch_call_output computer_call computer_call_output "
        "local_shell_call local_shell_call_output shell_call shell_call_output",
        Fate.OBEYED,
    ),
    **rows("code_interpreter_call file_search_call web_search_call", Fate.OBEYED, _IF_OURS),
    **rows(
        "clock_call clock_call_output ghost_snapshot "
        "image_generation_call multi_agent_call multi_agent_call_output program program_output "
        "reasoning_deadline video_metadata_call video_metadata_call_output video_read_call "
        "video_read_call_output",
        Fate.IGNORED,
        _VENDORS_WORK,
    ),
}
RESPONSES_ITEMS_FIELDS = {
    **rows("type id role content call_id name namespace arguments input output", Fate.OBEYED),
    **rows("status summary encrypted_content tools server_label error", Fate.OBEYED),
    **rows("approval_request_id approve reason reasoning text", Fate.OBEYED),
    **rows("action actions operation", Fate.OBEYED),
    **rows("queries results code outputs container_id", Fate.OBEYED),
    **rows("author current_time", Fate.CONVERTED),
    **rows("phase execution", Fate.IGNORED, "Kept and listed. No template has a place for them."),
    **rows("agent recipient caller async environment max_output_length", Fate.IGNORED),
    **rows("pending_safety_checks acknowledged_safety_checks", Fate.IGNORED),
}

RESPONSES_PARTS = {
    **rows("input_image input_text output_text reasoning_text refusal", Fate.OBEYED),
    **rows("input_file computer_screenshot", Fate.CONVERTED),
    **rows("input_audio input_video", Fate.PASSED, _CLIPS),
    **rows("input_video_reference", Fate.NOTED, "A video is sent as its data or a link."),
    **rows("encrypted_content", Fate.NOTED, "Only another vendor can read it."),
}
RESPONSES_PARTS_FIELDS = {
    **rows("type text refusal image_url detail file_data file_url filename", Fate.OBEYED),
    **rows("file_id", Fate.OBEYED),
    **rows("annotations", Fate.CONVERTED, _CITED),
    **rows("logprobs", Fate.IGNORED, "They describe an earlier answer."),
    **rows("prompt_cache_breakpoint", Fate.IGNORED, _CACHING),
}

RESPONSES_TOOLS = {
    **rows("custom function mcp namespace tool_search", Fate.OBEYED),
    **rows("apply_patch computer computer_use_preview local_shell", Fate.OBEYED),
    **rows("shell", Fate.OBEYED, "With a container as its environment it is hosted, and left out."),
    **rows(
        "code_interpreter file_search web_search web_search_2025_08_26 web_search_preview "
        "web_search_preview_2025_03_11",
        Fate.OBEYED,
        _IF_SET_UP,
    ),
    **rows("clock image_generation programmatic_tool_calling video_read", Fate.IGNORED, _HOSTED),
}
RESPONSES_TOOLS_FIELDS = {
    **rows("type name description parameters strict format tools execution", Fate.OBEYED),
    **rows("server_label server_url headers authorization defer_loading", Fate.OBEYED),
    **rows("allowed_tools require_approval allowed_callers", Fate.OBEYED),
    **rows("environment display_width display_height", Fate.OBEYED),
    **rows("filters search_context_size user_location external_web_access", Fate.OBEYED),
    **rows("vector_store_ids max_num_results ranking_options container", Fate.OBEYED),
    **rows("search_content_types image_settings", Fate.IGNORED, "Only pages are searched."),
    **rows("connector_id tunnel_id", Fate.REFUSED, "Give `server_url`."),
    **rows(
        "server_description", Fate.OBEYED, "It tells the model what a search for tools can find."
    ),
    **rows("output_schema", Fate.IGNORED, "No template shows it."),
    **rows("async", Fate.IGNORED, "Any call's result may come in a later request."),
}

CHAT_ROLES = {
    **rows("assistant developer system tool user", Fate.OBEYED),
    **rows("function", Fate.CONVERTED, "A tool's result."),
}
CHAT_ROLES_FIELDS = {
    **rows("role content refusal tool_calls tool_call_id tools", Fate.OBEYED),
    **rows("function_call reasoning reasoning_content reasoning_details", Fate.CONVERTED),
    **rows("thinking thinking_blocks", Fate.CONVERTED),
    **rows("audio", Fate.NOTED, "Its transcript is read, if it has one."),
    **rows("name", Fate.IGNORED, "It only pairs a result that has no id with its call."),
}

CHAT_PARTS = {
    **rows("image_url refusal text", Fate.OBEYED),
    **rows("file thinking", Fate.CONVERTED),
    **rows("input_audio audio_url video_url", Fate.PASSED, _CLIPS),
    **rows("image_embeds audio_embeds video_embeds prompt_embeds", Fate.PASSED, _EMBEDS),
}
CHAT_PARTS_FIELDS = {
    **rows("type text refusal image_url file", Fate.OBEYED),
    **rows("prompt_cache_breakpoint", Fate.IGNORED, _CACHING),
}

CHAT_TOOLS = rows("custom function", Fate.OBEYED)
CHAT_TOOLS_FIELDS = rows("type custom function", Fate.OBEYED)

MESSAGES_ROLES = rows("assistant system user", Fate.OBEYED)
MESSAGES_ROLES_FIELDS = rows("role content clear_at output_config", Fate.OBEYED)

MESSAGES_BLOCKS = {
    **rows("image mcp_tool_result mcp_tool_use text thinking tool_result tool_use", Fate.OBEYED),
    **rows("compaction tool_addition tool_removal", Fate.OBEYED),
    **rows("document search_result tool_reference browser_state", Fate.CONVERTED, "Text."),
    **rows("container_upload", Fate.OBEYED, "Code can read the file."),
    **rows(
        "code_execution_tool_result server_tool_use tool_search_tool_result web_search_tool_result",
        Fate.OBEYED,
        _IF_OURS,
    ),
    **rows(
        "advisor_tool_result bash_code_execution_tool_result fallback mcp_tool_listing "
        "redacted_thinking text_editor_code_execution_tool_result web_fetch_tool_result",
        Fate.IGNORED,
        _VENDORS_WORK,
    ),
}
MESSAGES_BLOCKS_FIELDS = {
    **rows("type text source title context content thinking signature id name", Fate.OBEYED),
    **rows("input server_name tool_use_id is_error status tool tool_changes file_id", Fate.OBEYED),
    **rows("tool_name tabs state_changes", Fate.CONVERTED),
    **rows("citations", Fate.CONVERTED, _CITED),
    **rows("caller toolset_name transformations encrypted_content", Fate.IGNORED),
    **rows("cache_control", Fate.IGNORED, _CACHING),
}

MESSAGES_TOOLS = {
    **rows("custom mcp_toolset", Fate.OBEYED),
    **rows(
        "bash_20241022 bash_20250124 computer_20241022 computer_20250124 computer_20251124 "
        "memory_20250818 text_editor_20241022 text_editor_20250124 text_editor_20250429 "
        "text_editor_20250728",
        Fate.CONVERTED,
        "A client's tool, with a schema of ours.",
    ),
    **rows(
        "browser_toolset_20260801 computer_toolset_20260801",
        Fate.REFUSED,
        "Declare each member with an `input_schema`.",
    ),
    **rows(
        "code_execution_20250522 code_execution_20250825 code_execution_20260120 "
        "code_execution_20260521 tool_search_tool_bm25 tool_search_tool_bm25_20251119 "
        "tool_search_tool_regex tool_search_tool_regex_20251119 web_search_20250305 "
        "web_search_20260209 web_search_20260318",
        Fate.OBEYED,
        _IF_SET_UP,
    ),
    **rows(
        "advisor_20260301 wait_20261101 web_fetch_20250910 web_fetch_20260209 web_fetch_20260309 "
        "web_fetch_20260318",
        Fate.IGNORED,
        _HOSTED,
    ),
}
MESSAGES_TOOLS_FIELDS = {
    **rows("type name description input_schema input_examples strict", Fate.OBEYED),
    **rows("allowed_callers mcp_server_name default_config configs", Fate.OBEYED),
    **rows("display_width_px display_height_px enable_zoom", Fate.CONVERTED),
    **rows("tools", Fate.REFUSED, "We always ask the server for its tools."),
    **rows("defer_loading allowed_domains blocked_domains max_uses user_location", Fate.OBEYED),
    **rows("response_inclusion", Fate.IGNORED, "It is for searches that code makes."),
    **rows("display_number max_characters", Fate.IGNORED, "The client acts on them."),
    **rows("eager_input_streaming", Fate.IGNORED, "A call arrives whole, after the gate."),
    **rows("cache_control", Fate.IGNORED, _CACHING),
}
