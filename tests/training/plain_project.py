"""A small image project, as a stranger would write it."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def pictures(rows, seed):
    """Noisy 6 by 6 images. The class is a bright left half, a bright right half, or neither."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (rows,), generator=generator)
    halves = torch.eye(3)[labels][:, :2].repeat_interleave(3, dim=1)[:, None, None]
    return TensorDataset(torch.randn(rows, 1, 6, 6, generator=generator) + 0.6 * halves, labels)


def loaders():
    return DataLoader(pictures(320, 0), 32, shuffle=True), DataLoader(pictures(301, 1), 64)


class Small(L.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        layers = nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.Dropout(0.1)
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36 * width, 3))

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
