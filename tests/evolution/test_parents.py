"""Children of every kind of parent can be rebuilt, and answer as they did when they joined."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import LogifoldError, Society
from logifold.evolution import Training, clone, marry, migrate, scale, specialize, widen
from logifold.models import build_network, prime_network
from logifold.models.calling.state import weights_of
from logifold.society.admission.joining import enrol, network_answers
from logifold.society.inference.loading import Networks
from logifold.society.member import Member
from tests.evolution.helpers import CLASSES, QUIET, network, rerun, rows, stored, training, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than chance")


def pictures(tmp_path, net, side=8, transform=None):
    torch.manual_seed(0)
    images = torch.rand(24, 3, side, side)
    loader = DataLoader(TensorDataset(images, torch.arange(24) % 4), 12)
    society = Society(tmp_path / "society", CLASSES)
    return society, society.add("old", net, val=loader, transform=transform), loader, images


@pytest.mark.parametrize("name", ["fast", "mlp", "simple_cnn", "resnet_v1"])
def test_children_of_reference_networks_need_no_build(tmp_path, name):
    options = {"fast": {"widths": [8, 32], "depths": [1, 3]}, "resnet_v1": {"depth": 8}}.get(name, {})
    net = build_network({"name": name, "outputs": 4, "shape": [3, 8, 8], "mirror": True, **options})
    prime_network(net, torch.rand(50, 3, 8, 8))
    society, parent, loader, images = pictures(tmp_path, net)

    wide = widen(society, Training(loader, loader, trainer=QUIET), "old", factor=1.5)
    assert sum(map(torch.numel, weights(society, wide).values())) > sum(
        map(torch.numel, net.state_dict().values())
    )
    torch.testing.assert_close(Networks(society).logits(wide, [images]), stored(society, parent))

    child = specialize(society, Training(loader, loader, trainer=QUIET, epochs=1), ["cat", "owl"], "old")
    assert child.network == {**parent.network, "outputs": 2}
    torch.testing.assert_close(Networks(society).logits(child, [images]), stored(society, child))
    if name == "fast":
        fresh = weights(society, clone(society, Training(loader, loader, trainer=QUIET, epochs=0), "old"))
        assert fresh["body.0.weight"].equal(net.body[0].weight)
        assert not fresh["head.weight"].equal(net.head.weight)


@pytest.mark.parametrize(("name", "head"), [("shufflenet_v2_x0_5", "fc"), ("squeezenet1_1", "classifier.1")])
def test_torchvisions_last_layer_is_found_and_the_transform_carries_over(tmp_path, name, head):
    from torchvision import models, transforms

    net, transform = models.get_model(name, num_classes=4), transforms.Resize(32)
    society, parent, loader, images = pictures(tmp_path, net, transform=transform)
    child = specialize(society, Training(loader, loader, trainer=QUIET, epochs=1), ["cat", ["dog", "owl"]])
    assert child.lineage.settings["head"] == head and child.transform == parent.transform
    before, after = weights(society, parent), weights(society, child)
    assert {key for key in before if not before[key].equal(after[key])} == {f"{head}.weight", f"{head}.bias"}
    torch.testing.assert_close(Networks(society).logits(child, [images]), stored(society, child))


class Keyed(nn.Module):
    """Takes keywords, returns a dict, and registers its last layer first."""

    def __init__(self):
        super().__init__()
        self.out, self.hidden = nn.Linear(4, 4), nn.Linear(6, 4)

    def forward(self, x):
        return {"logits": self.out(self.hidden(x).tanh())}


def test_a_network_of_dicts_specializes_and_marries(tmp_path):
    inputs, labels = rows(64, 0).tensors
    loader = DataLoader([{"x": x, "labels": y} for x, y in zip(inputs, labels, strict=True)], 32)
    society, build = Society(tmp_path / "society", CLASSES), {"keyed": Keyed}
    society.add("keyed", Keyed(), val=loader)
    given = Training(loader, loader, trainer=QUIET, epochs=1, build=build)
    pair = specialize(society, given, ["cat", "dog"])
    assert pair.lineage.settings["head"] == "out"
    for child in (pair, marry(society, given, ["keyed", pair.name])):
        torch.testing.assert_close(rerun(society, child, build, {"x": inputs}), stored(society, child))


PARENTS = {
    "softmax": (lambda: nn.Sequential(network(), nn.Softmax(1)), {"kind": "probs"}),
    "sigmoid": (
        lambda: nn.Sequential(network(1), nn.Sigmoid()),
        {"kind": "probs", "targets": [["cat"], ["dog"]]},
    ),
    "linear": (lambda: nn.Linear(6, 4), {}),
    "merged": (lambda: network(6), {"merge": {"width": 6, "columns": [[0, 5], [1], [2], [3, 4]]}}),
}


@pytest.mark.parametrize("kind", PARENTS)
def test_the_way_a_parent_is_read_carries_over(tmp_path, kind):
    make, fields = PARENTS[kind]
    society, given = Society(tmp_path / "society", CLASSES), training(epochs=1, build={"odd": make})
    member = Member("odd", "odd", **{"targets": [[name] for name in CLASSES], **fields})
    net = make()
    parent = enrol(society, *network_answers(society, member, net, given.val, None, None), weights_of(net))
    special = specialize(society, given, ["fox", "cat", "dog"], "odd")
    wide = widen(society, training(epochs=0, build=given.build), "odd")
    torch.testing.assert_close(
        stored(society, wide).float().softmax(1), stored(society, parent).float().softmax(1)
    )
    for child in (
        special,
        wide,
        migrate(society, given, "odd"),
        marry(society, given, ["odd", special.name]),
    ):
        again = rerun(society, child, given.build).float()
        torch.testing.assert_close(again.softmax(1), stored(society, child).softmax(1))
    if kind == "merged":
        with pytest.raises(LogifoldError, match="cannot be scaled"):
            scale(society, given, "odd")


def test_a_transform_of_ones_own_carries_over_and_unequal_ones_cannot_marry(society):
    def halve(inputs):
        return inputs / 2

    build = {"base": network, "own": (network, halve)}
    given = training(epochs=1, build=build)
    society.add("own", network(), val=given.val, transform=halve)
    child = specialize(society, given, ["cat", "dog"], "own")
    torch.testing.assert_close(rerun(society, child, build), stored(society, child))
    with pytest.raises(LogifoldError, match="preprocess their inputs differently"):
        marry(society, given, ["base", "own"])


def test_integer_classes_are_names_for_a_frozen_head_too(tmp_path):
    inputs, labels = rows(256, 0).tensors
    loader = DataLoader(TensorDataset(inputs, torch.tensor([30, 2, 1, 0])[labels]), 32)
    society = Society(tmp_path / "society", [30, 2, 1, 0])
    society.add("base", network(), val=loader)
    child = specialize(society, Training(loader, loader, trainer=QUIET, build={"base": network}), [30, 1])
    assert society.evidence().accuracy(child.name) > 0.85


def test_saved_outputs_cannot_be_a_parent(society):
    evidence = society.evidence()
    society.add("table", evidence.logits["base/epoch-000"], kind="logits", val=evidence.labels)
    with pytest.raises(LogifoldError, match="needs stored weights"):
        migrate(society, training(), "table")
