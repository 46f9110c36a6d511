"""The settings as keyword arguments, so that a type checker knows their names.

They are described in `orchestrator.settings`. A test keeps the two lists the same.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from orchestrator.calls.guards.guard import Guard
from orchestrator.core.trust import Trust
from orchestrator.sdk.options import Options

_File = str | os.PathLike[str]


class SettingArguments(TypedDict, total=False):
    engine_kind: str | None
    engine_api_key: str | None
    engine_headers: Mapping[str, str]
    engine_body: Mapping[str, Any]
    engine_ca_file: _File | None
    mode: Literal["auto", "raw", "chat"]
    format: str | None
    tokenizer: str | None
    chat_template: _File | None
    template_kwargs: Mapping[str, Any]
    context_length: int | None
    late_system_messages: Literal["user", "merge"]
    images: bool | None
    trust_callers_with: Sequence[Trust]
    models: Mapping[str, Any]
    default_model: str | None
    mcp_servers: Mapping[str, Any]
    mcp_config: _File | None
    secret: str | None
    previous_secrets: Sequence[str]
    api_key: str | None
    oidc: Mapping[str, Any]
    web_search: Mapping[str, Any]
    code_interpreter: Mapping[str, Any]
    file_search: Mapping[str, Any]
    quotas: Mapping[str, Any]
    keep_unstored: bool
    search_index: Literal["auto", "on", "off"]
    retention_days: float | None
    purge_days: float | None
    host: str
    port: int
    public_url: str | None
    workers: int
    log_level: Literal["debug", "info", "warning", "error"]
    allow_mcp: Sequence[str]
    allow_public_mcp: bool
    reasoning_events: Literal["openai", "open-responses"]
    max_iterations: int
    max_batch_calls: int
    max_calls_in_flight: int
    repair_attempts: int
    answer_retries: int
    auto_compact: bool
    engine_retries: int
    max_takeovers: int
    lease_seconds: float
    keep_alive_seconds: float
    drain_seconds: float
    max_tick_ms: int
    engine_timeout_seconds: float
    tool_timeout_seconds: float
    mcp_task_seconds: float
    tool_list_seconds: float
    mcp_idle_seconds: float
    mcp_approval_seconds: float
    max_run_seconds: float
    max_body_bytes: int
    max_file_bytes_per_tenant: int
    max_nesting: int
    max_json_values: int
    max_upload_seconds: float
    max_input_items: int
    max_tools: int
    max_schema_bytes: int
    max_result_bytes: int
    max_responses: int
    max_responses_per_tenant: int
    max_mcp_connections: int
    max_mcp_connections_per_tenant: int
    max_mcp_processes: int
    max_mcp_processes_per_tenant: int
    max_open_requests: int
    max_held_bytes: int
    cors_origins: str | Sequence[str]


class AgentArguments(SettingArguments, Options, total=False):
    pass


class AppArguments(SettingArguments, total=False):
    database: str | None
    guards: Sequence[Guard | str]
