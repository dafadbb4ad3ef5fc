"""The data, and the small variational autoencoder that turns it into latents."""

from pathlib import Path

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import LightningModule, Trainer
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_latents.trainer.precompute.callback import PrecomputeLatents

CREDIT = (
    "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (1998), "
    "UCI Machine Learning Repository, as bundled with scikit-learn"
)
CHANNELS = 8


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    """1,797 images of 8 x 8 pixels in [0, 1], and their labels."""
    data = load_digits()
    return torch.tensor(data.images / 16, dtype=torch.float32), torch.tensor(data.target, dtype=torch.int64)


class Autoencoder(LightningModule):
    """A small network that turns the demo's 8 x 8 digits into latents, and back."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.SiLU(), nn.Linear(256, 2 * CHANNELS))
        self.decoder = nn.Sequential(nn.Linear(CHANNELS, 256), nn.SiLU(), nn.Linear(256, 64), nn.Unflatten(1, (8, 8)))

    def learn(self, images: torch.Tensor, steps: int) -> None:
        """This stands in for a pretrained encoder, so a plain loop will do."""
        optimizer = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
        for _ in range(steps):
            batch = images[torch.randint(len(images), (128,))]
            mean, logvar = self.encoder(batch).chunk(2, 1)
            logits = self.decoder(mean + (logvar / 2).exp() * torch.randn_like(mean))
            error = nn.functional.binary_cross_entropy_with_logits(logits, batch, reduction="sum")
            divergence = (mean**2 + logvar.exp() - logvar - 1).sum() / 2
            optimizer.zero_grad()
            ((error + 0.1 * divergence) / len(batch)).backward()
            optimizer.step()
            schedule.step()

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid(self.decoder(latents))

    def predict_step(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        images, labels, numbers = batch
        # With its number stored in each row, the count does not rest on the loader's word for which row it gave.
        return {"latent": self.encoder(images), "label": labels, "number": numbers}


def precompute(autoencoder: Autoencoder, images: torch.Tensor, labels: torch.Tensor, folder: Path) -> None:
    writer = PrecomputeLatents(folder, provenance={"data": CREDIT, "latent": "mean, then logvar"}, overwrite=True)
    trainer = Trainer(
        accelerator="cpu", callbacks=[writer], logger=False, enable_progress_bar=False, plugins=[LightningEnvironment()]
    )
    trainer.predict(autoencoder, DataLoader(TensorDataset(images, labels, torch.arange(len(images))), batch_size=256))
