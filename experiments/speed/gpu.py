"""An epoch beside a plain tuned loop, and a whole society's accuracy and time, on a GPU if there is one."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn import functional

from experiments.speed.timing import Record, ratio, spread
from logifold import Chart
from logifold.cli.building import run_config
from logifold.cli.config import RunSettings
from logifold.cli.profiles import read_run
from logifold.cli.trainers import make_trainer
from logifold.data.augment import augment
from logifold.data.images import ImageData
from logifold.data.load import load_data
from logifold.models import build_network
from logifold.training.recipe import configure

CONFIG = str(Path(__file__).with_suffix(".yaml"))
#: The first is a warm-up, and is not counted.
EPOCHS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", help="settings over gpu.yaml, such as compile=true")


def measure(settings: argparse.Namespace) -> Record:
    config = read_run(RunSettings, CONFIG, settings.overrides)
    data, stamps = load_data(config.data), list[float]()
    clock = LambdaCallback(on_train_epoch_end=lambda *_: stamps.append(_now()))
    trainer = make_trainer(config.trainer, max_epochs=EPOCHS, limit_val_batches=0, callbacks=[clock])
    trainer.fit(Chart(_network(config, data), data.classes, recipe=config.recipe), datamodule=data)
    device = trainer.strategy.root_device
    ours, plain = _gaps(stamps), _gaps(_plain_loop(config, data, device, trainer.precision))
    with tempfile.TemporaryDirectory() as folder:
        start = _now()
        run_config(CONFIG, *settings.overrides, f"out={folder}")
        seconds, report = _now() - start, json.loads(Path(folder, "report.json").read_bytes())
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "precision": trainer.precision,
        "epoch_seconds": spread(ours),
        "epoch_over_plain_loop": ratio(ours, plain),
        "society": {"seconds": round(seconds, 1), **report["accuracy"]},
    }


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _gaps(stamps: list[float]) -> list[float]:
    return torch.tensor(stamps, dtype=torch.float64).diff().tolist()


def _network(config: RunSettings, data: ImageData) -> Any:
    net = build_network({**config.network, "outputs": len(data.classes), "shape": data.shape})
    if config.compile:
        net.compile()
    return net


def _plain_loop(config: RunSettings, data: ImageData, device: torch.device, precision: Any) -> list[float]:
    """The same steps with no Lightning and no loader. Returns the time after each epoch."""
    net, recipe, stamps = _network(config, data).to(device), config.recipe, []
    images, labels = (data.train.images.to(device) / 255).permute(0, 2, 3, 1), data.train.labels.to(device)
    steps = len(labels) // data.batch_size
    made = configure(recipe, net, EPOCHS * steps, precision)
    for epoch in range(EPOCHS):
        for rows in torch.randperm(len(labels), device=device).split(data.batch_size)[:steps]:
            inputs = images[rows].permute(0, 3, 1, 2)
            inputs = augment(inputs, shift=data.shift, flip=data.flip, cutout=data.cutout, epoch=epoch)
            with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16-mixed"):
                logits = net(inputs).float()
            made["optimizer"].zero_grad()
            functional.cross_entropy(logits, labels[rows], label_smoothing=recipe.label_smoothing).backward()
            made["optimizer"].step()
            made["lr_scheduler"]["scheduler"].step()
        stamps.append(_now())
    return stamps
