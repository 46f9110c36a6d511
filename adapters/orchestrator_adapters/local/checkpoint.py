"""A model's configuration and weights, from a folder or from the Hugging Face hub."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from msgspec import Struct
from numpy.typing import NDArray

Array = NDArray[np.float32]

_NEEDED = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


class Config(Struct, frozen=True):
    """config.json. The literal types refuse what the decoder would compute wrongly."""

    model_type: Literal["granitemoehybrid", "granite", "llama"]
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    eos_token_id: int | list[int]
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000
    embedding_multiplier: float = 1
    attention_multiplier: float | None = None
    residual_multiplier: float = 1
    logits_scaling: float = 1
    hidden_act: Literal["silu"] = "silu"
    layer_types: list[Literal["attention"]] = []
    position_embedding_type: Literal["rope"] = "rope"
    num_local_experts: Literal[0] = 0
    rope_scaling: None = None
    rope_parameters: None = None
    quantization_config: None = None

    @property
    def end_tokens(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]


def read_config(path: Path) -> Config:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Config)
    except msgspec.ValidationError as error:
        raise ValueError(f"only plain Granite and Llama decoders run here ({error})") from None


def locate(source: str) -> Path:
    """The model's folder. A download shows its progress on standard error."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder.resolve()
    cached = [try_to_load_from_cache(source, name) for name in _NEEDED]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    read_config(Path(hf_hub_download(source, "config.json")))  # refuse before the large download
    wanted = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*"]
    found = snapshot_download(source, allow_patterns=[*wanted, "model*.safetensors"])
    gc.collect()  # its progress bars end only when collected, and would overwrite later output
    return Path(found)


def read_weights(folder: Path) -> dict[str, Array]:
    """As float32. The safetensors package cannot give bfloat16 to numpy."""
    weights = {}
    for path in folder.glob("model*.safetensors"):
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            if size > path.stat().st_size:
                raise ValueError(f"{path.name} is not a safetensors file")
            header: dict[str, Any] = msgspec.json.decode(file.read(size))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                if entry["dtype"] not in _STORED_AS or name.endswith(".bias"):
                    raise ValueError(f"its tensor {name} ({entry['dtype']}) is not supported")
                start, end = entry["data_offsets"]
                file.seek(8 + size + start)
                values = np.frombuffer(file.read(end - start), _STORED_AS[entry["dtype"]])
                if entry["dtype"] == "BF16":  # the upper half of a float32
                    values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
                weights[name] = values.astype(np.float32, copy=False).reshape(entry["shape"])
    if not weights:
        raise ValueError("it has no model.safetensors")
    return weights
