import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from logifold import Chart, LogifoldError
from logifold.training.recipe import Recipe
from tests.helpers import CLASSES, blobs, chart, loader, network, trainer

INPUTS, LABELS = blobs(121, 1).tensors


def test_it_relabels_and_measures_inside_its_flat_target():
    module, fitting = chart(["fox", "dog"]), trainer()
    fitting.fit(module, loader(192, 0), loader(121, 1))
    inside = LABELS > 0
    right = (module.eval()(INPUTS[inside]).argmax(1) == 2 - LABELS[inside]).float().mean()
    assert right > 0.8
    assert fitting.callback_metrics["val/accuracy"] == pytest.approx(right)


def test_inputs_outside_the_flat_target_leave_no_trace():
    inputs, labels = blobs(96, 0).tensors
    # Sorted, so that some batches have no input of the flat target, and with one that has a single one.
    order = labels.argsort(stable=True).roll(-1)
    states = []
    for noise in (0, 1000):
        data = TensorDataset((inputs + noise * (labels == 0)[:, None])[order], labels[order])
        module = chart(["dog", "fox"])
        trainer().fit(module, DataLoader(data, 16), loader(121, 1))
        states.append(module.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_emphasis_raises_a_classs_recall():
    recalls = []
    for emphasis in (None, {"fox": 20}):
        module = Chart(network(), CLASSES, recipe=Recipe(lr=0.03), emphasis=emphasis)
        trainer(limit_val_batches=0).fit(module, loader(192, 0))
        recalls.append((module.eval()(INPUTS[LABELS == 2]).argmax(1) == 2).sum())
    assert recalls[1] > recalls[0]


def test_a_network_of_the_wrong_width_is_refused():
    with pytest.raises(LogifoldError, match="2 targets"):
        trainer().fit(Chart(network(3), CLASSES, ["cat", "dog"]), loader(32, 0), loader(32, 1))
