"""One request to a vote of three small convolutional networks, against running the three by hand."""

import tempfile
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.utils.data import DataLoader, TensorDataset

from experiments.speed.timing import Record, in_turns, ratio, spread
from logifold import Glued, LogifoldModule, Society

CLASSES = 10
CALLS = 50
#: Each network's channels. The smaller is that of `experiments.one_run`.
SIZES = {"small": (16, 32, 64), "medium": (64, 128, 256)}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=15)


def measure(settings: Namespace) -> Record:
    return {size: _request(widths, settings.rounds) for size, widths in SIZES.items()}


def network(widths: tuple[int, ...]) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in zip((3, *widths), widths, strict=False):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * widths[-1], CLASSES)).eval()


@torch.no_grad()
def voters(widths: tuple[int, ...], folder: str) -> tuple[LogifoldModule, list[nn.Module]]:
    """Random bodies, each under a last layer that names the nearest class, so that all three get a weight."""
    torch.manual_seed(0)
    labels = torch.arange(400) % CLASSES
    patterns = torch.randn(CLASSES, 3, 32, 32)
    images = patterns[labels] + 1.5 * torch.randn(400, 3, 32, 32)
    society = Society(folder, range(CLASSES))
    networks: list[Any] = [network(widths) for _ in range(3)]
    for number, net in enumerate(networks):
        means = net[:-1](patterns + 1.5 * torch.randn(8, *patterns.shape).mean(0))
        net[-1].weight.copy_(means - means.mean(0))
        net[-1].bias.copy_(-net[-1].weight @ net[:-1](images[:50]).mean(0))
        society.add(f"net{number}", net, val=DataLoader(TensorDataset(images, labels), 100))
    if len(Glued().fit(society.evidence()).voters) < 3:
        raise RuntimeError("Not all three networks vote, so the times would not be comparable.")
    return LogifoldModule(society, build=dict(zip(society.members, networks, strict=True))), networks


def _request(widths: tuple[int, ...], rounds: int) -> Record:
    image = torch.randn(1, 3, 32, 32)

    @torch.no_grad()
    def repeat(call: Callable[[], Any]) -> None:
        for _ in range(CALLS):
            call()

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        module, networks = voters(widths, folder)
        stacked = stack_module_state(networks)
        batched = torch.vmap(lambda state: functional_call(networks[0], state, image))
        calls: dict[str, Callable[[], Any]] = {
            "by_hand": lambda: torch.stack([net(image).softmax(1) for net in networks]).mean(0).argmax(1),
            "vmap": lambda: batched(stacked).softmax(2).mean(0).argmax(1),
            "vote": partial(module, image),
        }
        jobs = {name: partial(repeat, call) for name, call in calls.items()}
        in_turns(jobs, 1)
        seconds = in_turns(jobs, rounds)
    return {
        "by_hand_ms": spread([1000 * each / CALLS for each in seconds["by_hand"]]),
        "vote_over_by_hand": ratio(seconds["vote"], seconds["by_hand"]),
        "vmap_over_by_hand": ratio(seconds["vmap"], seconds["by_hand"]),
    }
