"""A task with two optimizers, which learns to draw digits: python -m runner experiment=gan"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner import Loss, Phase


class Pair(nn.Module):
    def __init__(self, latent: int, width: int) -> None:
        super().__init__()
        self.latent = latent
        self.generator = nn.Sequential(nn.Linear(latent, width), nn.LeakyReLU(0.2), nn.Linear(width, 64))
        self.critic = nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.LeakyReLU(0.2), nn.Linear(width, 1))

    def draw(self, count: int) -> Tensor:
        noise = torch.randn(count, self.latent, device=self.generator[0].weight.device)
        return self.generator(noise).view(count, 1, 8, 8)


class Adversarial:
    def __init__(self, critic_lr: float) -> None:
        self.critic_lr = critic_lr

    def phases(self, model: Pair) -> list[Phase]:
        return [
            Phase("critic", self.critic_loss, model.critic.parameters(), optimizer={"lr": self.critic_lr}),
            Phase("generator", self.generator_loss, model.generator.parameters()),
        ]

    def critic_loss(self, model: Pair, batch: dict) -> Loss:
        real, fake = model.critic(batch["image"]), model.critic(model.draw(len(batch["image"])).detach())
        value = (functional.softplus(-real) + functional.softplus(fake)).mean()
        return Loss(value, metrics={"fooled": (fake > 0).float().mean()})

    def generator_loss(self, model: Pair, batch: dict) -> Tensor:
        return functional.softplus(-model.critic(model.draw(len(batch["image"])))).mean()

    def figures(self, model: Pair) -> dict[str, np.ndarray]:
        """Sixteen drawings, for TensorBoard. Evaluation is seeded, so they come from the same noise each time."""
        sheet = model.draw(16).view(2, 8, 8, 8).permute(0, 2, 1, 3).reshape(16, 64)
        grey = (255 * torch.sigmoid(-2 * sheet)).byte().cpu().numpy().repeat(8, 0).repeat(8, 1)
        return {"drawings": np.stack([grey] * 3, axis=-1)}
