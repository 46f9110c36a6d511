"""The settings of engines and models."""

from __future__ import annotations

import json
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from orchestrator.core.request import Effort
from orchestrator.core.trust import Trust
from orchestrator.settings.section import Name, Section

Task = Literal["generate", "embed", "rerank"]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OUR_HEADERS = re.compile(
    "content-(length|encoding)|(transfer|accept)-encoding|connection|upgrade|expect|te|proxy-.*"
)
_OUR_FIELDS = ("model", "messages", "prompt", "stream", "tools", "tool_choice", "n")


class EngineSettings(Section):
    """How to call a model. At the top level these apply to every model of `engine`."""

    engine: list[str] = Field(
        default=[],
        description="An engine's URL, or `local` for a small built-in one. Repeat it for replicas.",
    )
    engine_kind: str | None = Field(
        default=None,
        description="vllm, sglang, trtllm, dynamo, llamacpp, ollama or generic. Else detected.",
    )
    engine_api_key: SecretStr | None = Field(
        default=None, description="The key that the engine asks for."
    )
    engine_headers: dict[str, SecretStr] = Field(
        default={}, description="Headers for every request to the engine. They are kept secret."
    )
    engine_body: dict[str, Any] = Field(
        default={}, repr=False, description="Further fields for every request to generate."
    )
    engine_ca_file: Path | None = Field(
        default=None, description="A PEM file of authorities to trust, besides the system's."
    )
    mode: Literal["auto", "raw", "chat"] = Field(
        default="auto",
        description="raw: we render the prompt and parse the output. chat: the engine does.",
    )
    format: str | None = Field(
        default=None,
        description="The model's notation for reasoning and calls. Recognised if left out.",
    )
    tokenizer: str | None = Field(
        default=None,
        description="The model's folder or hub id, for its tokenizer and chat template.",
    )
    chat_template: Path | None = Field(
        default=None, description="A Jinja chat template, to use instead of the model's own."
    )
    template_kwargs: dict[str, Any] = Field(
        default={}, description="Extra variables for the chat template."
    )
    context_length: PositiveInt | None = Field(
        default=None, description="The model's context in tokens. The engine is asked if left out."
    )
    late_system_messages: Literal["user", "merge"] = Field(
        default="user", description="Where a late system message goes if the template refuses it."
    )
    images: bool | None = Field(
        default=None, description="Whether the model takes images. Detected if left out."
    )
    trust_callers_with: list[Trust] = Field(
        default=[], description="What requests may send although it is not safe with strangers."
    )

    @field_validator("engine", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("engine_headers", mode="before")
    @classmethod
    def _numbers_as_text(cls, headers: Any) -> Any:
        if not isinstance(headers, dict):
            return headers
        return {
            name: json.dumps(value) if isinstance(value, int | float) else value
            for name, value in headers.items()
        }

    @field_validator("engine_headers")
    @classmethod
    def _sendable(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name):  # not quoted: it may be a whole header line
                raise ValueError("a header's name cannot have spaces, colons or the like")
            if _OUR_HEADERS.fullmatch(name.lower()):
                raise ValueError(f"{name} belongs to the connection. Leave it out")
            if not value.get_secret_value().strip().isprintable():
                raise ValueError(f"the value of {name} has a control character in it")
        return headers

    @field_validator("engine_body")
    @classmethod
    def _only_further_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        for name in _OUR_FIELDS:
            if name in body:
                raise ValueError(f"{name} is for the orchestrator to set. Leave it out")
        try:
            json.dumps(body, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("it has a value that JSON cannot hold") from None
        return body


class RequestDefaults(Section):
    """Within the bounds that a request's own values have."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0, le=10)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: list[Name] | None = Field(default=None, max_length=16)
    max_output_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    max_tool_calls: int | None = Field(default=None, ge=1, lt=2**31)
    reasoning_effort: Effort | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_any_apis_words(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        ours: dict[str, Any] = {}
        for written, value in values.items():
            name = written
            if name in ("max_tokens", "max_completion_tokens"):
                name = "max_output_tokens"
            elif name == "reasoning" and isinstance(value, dict) and list(value) == ["effort"]:
                name = "reasoning_effort"
                value = value["effort"]
            elif name == "stop" and isinstance(value, str):
                value = [value]
            if name in ours:
                raise ValueError(f"{name} is given twice, once as {written}")
            if name not in cls.model_fields:
                close = get_close_matches(str(name), cls.model_fields, 1) or cls.model_fields
                raise ValueError(f"{name} cannot have a default. Use {', '.join(close)}")
            ours[name] = value
        return ours


class ModelSettings(EngineSettings):
    task: Task = Field(
        default="generate", description="What the model is for: generate, embed or rerank."
    )
    engine_model: str | None = Field(
        default=None, description="The engine's name for the model, if that differs."
    )
    aliases: list[Name] = Field(
        default=[], description="Other names that requests may use. `*` stands for any text."
    )
    fallback: list[Name] = Field(
        default=[], description="Models that answer, in order, while it is down or overloaded."
    )
    defaults: RequestDefaults | None = Field(
        default=None, description="Values for what a request leaves out."
    )

    @field_validator("aliases", "fallback", mode="before")
    @classmethod
    def _one_name_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _embeds_alone(self) -> Self:
        if self.task == "embed" and self.fallback:
            raise ValueError(
                "another model's embeddings would not match its own. "
                "Leave out fallback, and list replicas in engine"
            )
        return self
