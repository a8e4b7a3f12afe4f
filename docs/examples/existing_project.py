"""An existing Lightning project gets a society by adding one callback, and its old checkpoints join too."""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from logifold import Harvest, LogifoldModule, Society

# A stand-in for your image folder: the digits of Alpaydin and Kaynak that come with scikit-learn.
digits = load_digits()
for row, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    path = Path("images", ("train", "train", "val", "test")[row % 4], f"digit-{label}", f"{row}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((image * 15).astype("uint8")).save(path)


# The project as it was, which knows nothing of logifold.
class Classifier(L.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images):
        return self.model(images)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.3, 0.4)])
train, val, test = (
    DataLoader(datasets.ImageFolder(f"images/{split}", transform), 64, shuffle=split == "train")
    for split in ("train", "val", "test")
)

# Last month's run left its checkpoints.
L.seed_everything(0)
checkpoints = ModelCheckpoint("old", save_top_k=-1, save_last=True)
L.Trainer(max_epochs=3, callbacks=[checkpoints]).fit(Classifier(), train, val)

# Today's run has one more callback.
L.Trainer(max_epochs=3, callbacks=[Harvest("society", name="new")]).fit(Classifier(), train, val)

society = Society("society")
society.add("old", "old", network=Classifier, val=val)
print(list(society.members))

module = LogifoldModule(society, build={"new": Classifier, "old": Classifier})
(scores,) = L.Trainer().test(module, test)
