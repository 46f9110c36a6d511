"""What becomes of each type of item, part and block."""

from orchestrator.api.table.row import Fate, rows

RESPONSES_ITEMS = {
    **rows("additional_tools compaction custom_tool_call custom_tool_call_output", Fate.OBEYED),
    **rows("function_call function_call_output item_reference", Fate.OBEYED),
    **rows("mcp_approval_request mcp_approval_response mcp_call mcp_list_tools", Fate.OBEYED),
    **rows("message reasoning tool_search_call tool_search_output", Fate.OBEYED),
    **rows("apply_patch_call apply_patch_call_output clock_call", Fate.REFUSED),
    **rows("clock_call_output code_interpreter_call compaction_trigger", Fate.REFUSED),
    **rows("computer_call computer_call_output configuration_update", Fate.REFUSED),
    **rows("current_time_reminder file_search_call image_generation_call", Fate.REFUSED),
    **rows("local_shell_call local_shell_call_output program program_output", Fate.REFUSED),
    **rows("reasoning_deadline shell_call shell_call_output video_metadata_call", Fate.REFUSED),
    **rows("video_metadata_call_output video_read_call video_read_call_output", Fate.REFUSED),
    **rows("web_search_call", Fate.REFUSED),
}

RESPONSES_PARTS = {
    **rows("input_image input_text output_text reasoning_text refusal", Fate.OBEYED),
    **rows("input_audio input_file input_video_reference", Fate.REFUSED),
}

CHAT_ROLES = {
    **rows("assistant developer system tool user", Fate.OBEYED),
    **rows("function", Fate.REFUSED),
}

CHAT_PARTS = {
    **rows("image_url refusal text", Fate.OBEYED),
    **rows("file input_audio", Fate.REFUSED),
}

MESSAGES_BLOCKS = {
    **rows("document image mcp_tool_result mcp_tool_use redacted_thinking text", Fate.OBEYED),
    **rows("thinking tool_result tool_use", Fate.OBEYED),
    **rows("advisor_tool_result bash_code_execution_tool_result", Fate.REFUSED),
    **rows("code_execution_tool_result compaction container_upload fallback", Fate.REFUSED),
    **rows("mcp_tool_listing search_result server_tool_use", Fate.REFUSED),
    **rows("text_editor_code_execution_tool_result tool_addition tool_removal", Fate.REFUSED),
    **rows("tool_search_tool_result web_fetch_tool_result web_search_tool_result", Fate.REFUSED),
}
