"""The forward pass of a Llama-style decoder, with the keys and values of one sequence cached."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from orchestrator_adapters.local.checkpoint import Array, Config


@dataclass(slots=True)
class _Layer:
    attention_norm: Array
    query: Array
    key: Array
    value: Array
    output: Array
    mlp_norm: Array
    gate: Array
    up: Array
    down: Array


def _layer(weights: dict[str, Array], number: int) -> _Layer:
    def weight(name: str) -> Array:
        return weights[f"model.layers.{number}.{name}.weight"]

    if f"model.layers.{number}.shared_mlp.input_linear.weight" in weights:
        gate, up = np.split(weight("shared_mlp.input_linear"), 2)
        down = weight("shared_mlp.output_linear")
    else:
        gate, up, down = (weight(f"mlp.{name}_proj") for name in ("gate", "up", "down"))
    query, key, value, output = (weight(f"self_attn.{name}_proj") for name in "qkvo")
    before = weight("input_layernorm")
    after = weight("post_attention_layernorm")
    return _Layer(before, query, key, value, output, after, gate, up, down)


class Decoder:
    def __init__(self, config: Config, weights: dict[str, Array]) -> None:
        self.tokens: list[int] = []  # those whose keys and values are cached
        self._config = config
        self._embedding = weights["model.embed_tokens.weight"]
        self._head = weights.get("lm_head.weight", self._embedding)
        self._final_norm = weights["model.norm.weight"]
        self._layers = [_layer(weights, number) for number in range(config.num_hidden_layers)]
        self._width = width = config.head_dim or config.hidden_size // config.num_attention_heads
        self._scale = config.attention_multiplier or width**-0.5
        self._frequencies = config.rope_theta ** (-np.arange(0, width, 2) / width)
        shape = (len(self._layers), 2, config.num_key_value_heads, 0, width)
        self._cache: Array = np.empty(shape, np.float32)

    def rewind(self, prompt: list[int]) -> int:
        """Keep the cached prefix of `prompt`, short of its last token. Returns its length."""
        shared = 0
        for cached, wanted in zip(self.tokens, prompt[:-1], strict=False):
            if cached != wanted:
                break
            shared += 1
        del self.tokens[shared:]
        return shared

    def forward(self, tokens: list[int]) -> Array:
        """Append `tokens`, and return the logits for the next."""
        config = self._config
        start = len(self.tokens)
        end = len(self.tokens) + len(tokens)
        if end > self._cache.shape[3]:
            self._cache = np.pad(self._cache, [(0, 0)] * 3 + [(0, end), (0, 0)])
        positions = np.arange(start, end)[:, None]
        angles = positions * self._frequencies
        rotation = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        future = np.where(np.arange(end) > positions, -np.inf, 0).astype(np.float32)

        state = self._embedding[tokens] * config.embedding_multiplier
        for layer, cache in zip(self._layers, self._cache, strict=True):
            normed = self._norm(state, layer.attention_norm)
            attended = self._attend(layer, normed, cache[:, :, :end], rotation, future)
            state += attended * config.residual_multiplier
            normed = self._norm(state, layer.mlp_norm)
            half = normed @ layer.gate.T / 2
            gated = half * (1 + np.tanh(half))  # SiLU, in a form that cannot overflow
            state += (gated * (normed @ layer.up.T)) @ layer.down.T * config.residual_multiplier
        self.tokens += tokens
        logits: Array = self._head @ self._norm(state[-1], self._final_norm)
        return logits / config.logits_scaling

    def _norm(self, state: Array, weight: Array) -> Array:
        power = np.mean(state * state, axis=-1, keepdims=True)
        normed: Array = state / np.sqrt(power + self._config.rms_norm_eps) * weight
        return normed

    def _attend(
        self,
        layer: _Layer,
        state: Array,
        cache: Array,
        rotation: tuple[Array, Array],
        future: Array,
    ) -> Array:
        count = len(state)
        width = self._width
        keys, values = cache

        def heads(weight: Array) -> Array:
            return (state @ weight.T).reshape(count, -1, width).transpose(1, 0, 2)

        keys[:, -count:] = _rotate(heads(layer.key), *rotation)
        values[:, -count:] = heads(layer.value)
        # Several query heads share each key head.
        queries = _rotate(heads(layer.query), *rotation).reshape(len(keys), -1, count, width)
        scores = queries @ keys[:, None].swapaxes(2, 3) * self._scale + future
        scores = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = scores @ values[:, None] / scores.sum(axis=-1, keepdims=True)
        joined: Array = mixed.transpose(2, 0, 1, 3).reshape(count, -1)
        return joined @ layer.output.T


def _rotate(heads: Array, cos: Array, sin: Array) -> Array:
    first, second = np.split(heads, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
