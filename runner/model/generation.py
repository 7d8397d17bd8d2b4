"""Sampling text from a next-token model."""

from typing import Any

import torch

from runner.model.model import Model
from runner.seeds import derive_seed

NUM_TOKENS = 200
TEMPERATURE = 0.8


@torch.no_grad()
def continue_text(model: Model, module: Any, prompt: str) -> str:
    """Sample a continuation of `prompt`. The prompt seeds a local generator, so the global ones are not touched."""
    schema, window = model.schema, model.schema.inputs[0]
    generator = torch.Generator().manual_seed(derive_seed("sample", prompt))
    start = next((char for char in "\n " if char in schema.vocabulary), schema.vocabulary[-1])
    tokens = schema.encode_text(prompt or start)
    for _ in range(NUM_TOKENS):
        batch = {window.key: torch.tensor([tokens[-window.shape[0] :]], device=model.device)}
        probabilities = model.decode(model.output(module, batch)[0, -1].cpu())
        # Token 0, the unknown character, is never sampled. If a diverged model gives NaN, sampling is uniform.
        weights = probabilities[1:].nan_to_num().clamp_min(1e-20) ** (1 / TEMPERATURE)
        tokens.append(1 + int(torch.multinomial(weights, 1, generator=generator)))
    return "".join(schema.vocabulary[token] for token in tokens[-NUM_TOKENS:])
