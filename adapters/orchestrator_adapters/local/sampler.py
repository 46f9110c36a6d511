"""Choosing the next token. Greedy unless a temperature is given."""

from __future__ import annotations

import numpy as np

from orchestrator.engine import Sampling
from orchestrator_adapters.local.checkpoint import Array


class Sampler:
    def __init__(self, sampling: Sampling, prompt: list[int], vocabulary_size: int) -> None:
        self._sampling = sampling
        seed = sampling.seed
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)
        self._written = np.zeros(vocabulary_size, np.float32)
        self._prompted = np.bincount(prompt, minlength=vocabulary_size) > 0

    def choose(self, logits: Array) -> int:
        logits = self._penalised(logits)
        temperature = self._sampling.temperature
        token = self._draw(logits, temperature) if temperature else int(logits.argmax())
        self._written[token] += 1
        return token

    def _penalised(self, logits: Array) -> Array:
        sampling = self._sampling
        written = self._written
        factor = sampling.repetition_penalty
        if factor:
            lowered = np.where(logits > 0, logits / factor, logits * factor)
            logits = np.where(self._prompted | (written > 0), lowered, logits)
        if sampling.presence_penalty:
            logits = np.where(written > 0, logits - sampling.presence_penalty, logits)
        if sampling.frequency_penalty:
            logits = logits - written * sampling.frequency_penalty
        return logits

    def _draw(self, logits: Array, temperature: float) -> int:
        sampling = self._sampling
        ranked = np.argsort(-logits)
        if sampling.top_k and sampling.top_k > 0:
            ranked = ranked[: sampling.top_k]
        odds = np.exp((logits[ranked].astype(np.float64) - logits[ranked[0]]) / temperature)
        total = np.cumsum(odds[odds >= min(sampling.min_p or 0, 1)])
        if sampling.top_p is not None:
            total = total[: np.searchsorted(total, sampling.top_p * total[-1]) + 1]
        return int(ranked[np.searchsorted(total, self._random.random() * total[-1])])
