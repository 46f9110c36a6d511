"""A model's chat template and tokenizer, from a folder or from the Hugging Face hub."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.core.problems import Problem

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

_WANTED = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
]


class Tokenizer:
    """Loaded at its first use, since most prompts go as text. Call it in a thread."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _compiled(self) -> CompiledTokenizer:
        import tokenizers

        return tokenizers.Tokenizer.from_file(self._path).compile()

    def encode(self, segments: list[str]) -> list[int]:
        """Tokenize each segment on its own, adding no BOS."""
        encodings = self._compiled.encode_batch(
            segments, add_special_tokens=False, padding=None, truncation=None
        )
        return [token for encoding in encodings for token in encoding.ids]


@dataclass(frozen=True)
class ModelFiles:
    template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # bos_token, eos_token...
    added_tokens: dict[str, bool] = field(default_factory=dict)  # and whether each is special
    tokenizer: Tokenizer | None = None


def read_model_files(source: str, *, download: bool = True) -> ModelFiles:
    """Read a folder, or a hub id: from the hub's cache if it is there, else over the network."""
    folder = Path(source).expanduser()
    try:
        return _read_folder(folder if folder.is_dir() else _from_hub(source, download))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0]
        raise Problem(
            f"Cannot read the tokenizer {source!r} as a folder or a hub id: {reason}",
            code="invalid_tokenizer",
        ) from error


def _from_hub(name: str, download: bool) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "tokenizer_config.json")
    if isinstance(cached, str) and (Path(cached).parent / "tokenizer.json").exists():
        return Path(cached).parent
    return Path(snapshot_download(name, allow_patterns=_WANTED, local_files_only=not download))


def _read_folder(folder: Path) -> ModelFiles:
    config = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
    vocabulary = folder / "tokenizer.json"
    added = config.get("added_tokens_decoder", {}).values() or _json(vocabulary).get("added_tokens")
    named = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token")
    }
    return ModelFiles(
        _template(folder, config),
        {name: token for name, token in named.items() if isinstance(token, str)},
        {token["content"]: bool(token.get("special")) for token in added or ()},
        Tokenizer(vocabulary) if vocabulary.exists() else None,
    )


def _template(folder: Path, config: dict[str, Any]) -> str | None:
    """Of several, take the one for tools: a prompt's head must not change when tools come in."""
    for name in ("additional_chat_templates/tool_use.jinja", "chat_template.jinja"):
        if (folder / name).exists():
            return (folder / name).read_text(encoding="utf-8")
    found = config.get("chat_template") or _json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        by_name = {entry["name"]: entry["template"] for entry in found}
        found = by_name.get("tool_use") or by_name.get("default")
    return found if isinstance(found, str) else None


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
