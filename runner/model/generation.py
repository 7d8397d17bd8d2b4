"""Text drawn from a next-token model."""

from typing import Any

import torch

from runner.model.model import Model
from runner.seeds import derive_seed

NUM_TOKENS = 200
TEMPERATURE = 0.8


@torch.no_grad()
def continue_text(model: Model, module: Any, prompt: str) -> str:
    """The characters that follow `prompt`. They are drawn with a generator of their own, seeded by the prompt."""
    schema, window = model.schema, model.schema.inputs[0]
    generator = torch.Generator().manual_seed(derive_seed("sample", prompt))
    start = next((char for char in "\n " if char in schema.vocabulary), schema.vocabulary[-1])
    tokens = schema.encode_text(prompt or start)
    for _ in range(NUM_TOKENS):
        batch = {window.key: torch.tensor([tokens[-window.shape[0] :]], device=model.device)}
        probabilities = model.decode(model.output(module, batch)[0, -1].cpu())
        # Token 0 stands for the characters that training did not see. A diverged model's NaN becomes an even chance.
        weights = probabilities[1:].nan_to_num().clamp_min(1e-20) ** (1 / TEMPERATURE)
        tokens.append(1 + int(torch.multinomial(weights, 1, generator=generator)))
    return "".join(schema.vocabulary[token] for token in tokens[-NUM_TOKENS:])
