import math

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import Chart, LogifoldError
from logifold.cli.trainers import make_trainer
from logifold.data.images import ImageData, Images
from logifold.models import build_network
from logifold.training.optimizers import orthogonalize
from logifold.training.recipe import OPTIMIZERS, SCHEDULES, Recipe, best_precision, configure, rate_factor

LABELS = torch.arange(32) % 2
IMAGES = (
    torch.rand(32, 3, 8, 8, generator=torch.Generator().manual_seed(0)) / 2 + LABELS.view(-1, 1, 1, 1) / 2
)


class Learner(L.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        torch.manual_seed(0)
        self.recipe = recipe
        self.net = build_network({"name": "fast", "outputs": 2, "shape": [3, 8, 8], "widths": [8, 8]})

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return configure(self.recipe, self.net, self.trainer.estimated_stepping_batches)


def fit(learner, resume=None, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", enable_checkpointing="callbacks" in settings, **quiet, **settings)
    trainer.fit(learner, DataLoader(TensorDataset(IMAGES, LABELS), 8), ckpt_path=resume, weights_only=True)
    return learner


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_learns_and_resumes_exactly(tmp_path, optimizer):
    recipe = Recipe(optimizer=optimizer, lr=0.05)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(Learner(recipe), max_epochs=5, callbacks=[saver])
    assert (whole.net.eval()(IMAGES).argmax(dim=1) == LABELS).float().mean() > 0.9
    resumed = fit(Learner(recipe), tmp_path / "epoch=1.ckpt", max_epochs=5)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_one_clipped_step_in_mixed_precision_moves_only_what_is_not_frozen(optimizer):
    learner = Learner(Recipe(optimizer=optimizer, lr=0.05))
    learner.net.body[2].requires_grad_(False)
    before = [weight.clone() for weight in learner.parameters()]
    fit(learner, max_steps=1, precision="bf16-mixed", gradient_clip_val=1.0)
    for old, new in zip(before, learner.parameters(), strict=True):
        assert torch.equal(old, new) != new.requires_grad


def test_the_papers_schedule():
    rates = [rate_factor(Recipe(schedule="steps"), epoch, 200) for epoch in (0, 79, 80, 120, 160, 180, 199)]
    assert rates == [1, 1, 0.1, 0.01, 0.001, 0.0005, 0.0005]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("total", [1, None, math.inf, -1, 0])
def test_a_run_of_one_step_or_unknown_length_has_the_full_rate(schedule, total):
    assert rate_factor(Recipe(schedule=schedule), 0, total) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalize_keeps_directions_and_evens_their_lengths(shape, dtype):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-4
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    result = orthogonalize(matrix.to(dtype)).float()
    torch.testing.assert_close(left.T @ result @ right.T, torch.eye(8), atol=0.35, rtol=0)


def test_muon_moves_a_zero_layer_and_bears_a_zero_gradient():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    nn.init.zeros_(net[0].weight)
    optimizer = configure(Recipe(optimizer="muon"), net, None)["optimizer"]
    for scale in (0, 1):
        (net(torch.ones(3, 4)).sum() * scale).backward()
        optimizer.step()
        assert net[0].weight.isfinite().all() and bool(net[0].weight.any()) == bool(scale)


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": "lion"},
        {"schedule": "x"},
        {"lr": -1},
        {"lr": math.nan},
        {"warmup": 5},
        {"factors": [0.1]},
    ],
)
def test_bad_recipes_are_refused(changes):
    with pytest.raises(LogifoldError, match=next(iter(changes))):
        OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Recipe), changes))


def test_a_frozen_network_is_refused():
    with pytest.raises(LogifoldError, match="no trainable"):
        configure(Recipe(), nn.Linear(1, 1).requires_grad_(False), 10)


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_bf16_only_where_the_cpu_has_it(monkeypatch, native, precision):
    assert best_precision("cpu") in ("bf16-mixed", "32-true")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert best_precision("cpu") == precision
    assert best_precision("mps") == "32-true"


@pytest.mark.parametrize("network", [{"name": "fast", "widths": [8, 8]}, {"name": "resnet_v1", "depth": 8}])
def test_a_cpu_with_bf16_trains_every_layer_in_it_and_channels_last(monkeypatch, network):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    net, seen = build_network({**network, "outputs": 2, "shape": [3, 8, 8]}), set()

    def note(layer, inputs, outputs):
        seen.add((outputs.dtype, outputs.is_contiguous(memory_format=torch.channels_last)))

    for layer in net.modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
            layer.register_forward_hook(note)
    images = Images((255 * IMAGES).byte(), LABELS, ["a", "b"], list(map(str, range(32))))
    data = ImageData(images, images, images, 16, shift=1, flip=True, cutout=2)
    settings = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False}
    make_trainer(settings).fit(Chart(net, data.classes), datamodule=data)
    assert seen == {(torch.bfloat16, True)}


def test_muon_computes_in_the_trainers_precision_even_after_resuming(monkeypatch, tmp_path):
    seen, checkpoint = [], None
    monkeypatch.setattr(
        "logifold.training.optimizers.orthogonalize", lambda m: seen.append(m.dtype) or orthogonalize(m)
    )
    for epochs, precision, dtype in [(1, "bf16-mixed", torch.bfloat16), (2, "32-true", torch.float32)]:
        seen.clear()
        chart = Chart(Learner(None).net, [0, 1], recipe=Recipe(optimizer="muon"))
        trainer = make_trainer({"accelerator": "cpu", "max_epochs": epochs, "precision": precision})
        trainer.fit(chart, DataLoader(TensorDataset(IMAGES, LABELS), 16), ckpt_path=checkpoint)
        assert set(seen) == {dtype}
        trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")
