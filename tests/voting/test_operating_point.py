"""The default vote keeps the classes that training chose to find."""

import warnings
from dataclasses import replace

import lightning as L
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from logifold import Glued, Harvest, LogifoldClassifier, LogifoldModule, Society
from logifold.deploy import compress, export
from logifold.deploy.runner import Committee
from logifold.report.gain import measure_gain
from tests.helpers import trainer
from tests.voting.mixes import SKEWED, evidence, outputs

TWO = (0.97, 0.03)
MANY = tuple(0.7**position for position in range(12))


def rows(count, mix, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.tensor(mix).multinomial(count, True, generator=generator)
    return TensorDataset(torch.randn(count, 12, generator=generator) + 1.2 * torch.eye(12)[labels], labels)


class Model(L.LightningModule):
    def __init__(self, n_classes, weight=None):
        super().__init__()
        self.net = nn.Linear(12, n_classes)
        self.weight = weight

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1], weight=self.weight)

    def validation_step(self, batch, index):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def harvest(path, mix, *ways):
    """One run for each way of training, and their models."""
    society = Society(path, range(len(mix)))
    train = rows(6000, mix, 0)
    rarity = 1 / torch.tensor(mix)
    models = {}
    for way in ways:
        torch.manual_seed(0)
        models[way] = Model(len(mix), rarity if way == "weighted" else None)
        sampler = WeightedRandomSampler(rarity[train.tensors[1]], len(train)) if way == "sampled" else None
        loaders = DataLoader(train, 200, sampler=sampler), DataLoader(rows(4000, mix, 1), 1000)
        trainer(Harvest(society, way), max_epochs=4).fit(models[way], *loaders)
    return society, models


def rare_recall(answer, mix):
    """The mean recall of the rarer half of the classes."""
    inputs, labels = rows(30_000, mix, 2).tensors
    said = torch.as_tensor(answer(inputs))
    return np.mean([float((said[labels == c] == c).float().mean()) for c in range(len(mix) // 2, len(mix))])


def vote_recall(society, models, mix, **options):
    return rare_recall(lambda x: LogifoldModule(society, build=models, **options)(x).prediction, mix)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return harvest(tmp_path_factory.mktemp("society"), TWO, "plain", "weighted")


@pytest.mark.parametrize("mix", [TWO, MANY], ids=["two", "many"])
@pytest.mark.parametrize("way", ["weighted", "sampled"])
def test_the_vote_finds_rare_classes_as_the_network_does(tmp_path, mix, way):
    society, models = harvest(tmp_path, mix, way)
    wanted = rare_recall(lambda x: models[way](x).argmax(1), mix)
    assert vote_recall(society, models, mix) == pytest.approx(wanted, abs=0.08)


@pytest.mark.parametrize("mix", [TWO, MANY], ids=["two", "many"])
def test_an_unweighted_run_on_unbalanced_rows_keeps_the_likeliest_class(tmp_path, mix):
    society, models = harvest(tmp_path, mix, "plain")
    vote = LogifoldModule(society, build=models)(rows(3000, mix, 2).tensors[0])
    assert vote.prediction.equal(vote.probabilities.argmax(1))


@pytest.mark.parametrize("accuracy", [None, 0.98])
def test_a_weighted_run_counts_beside_an_unweighted_one(both, accuracy):
    assert vote_recall(*both, TWO, accuracy=accuracy) > 0.6


def test_plain_accuracy_can_be_asked_for(both):
    assert vote_recall(*both, TWO, rule=Glued(metric="accuracy")) < 0.1


def test_a_cascade_keeps_the_point_of_a_network_that_it_leaves_out(both):
    result = compress(both[0], costs={"plain": 1, "weighted": 100}, budget=1.5)
    assert all(name.startswith("plain") for name in result.chosen.members)
    assert vote_recall(*both, TWO, committee="fast") > 0.6


def test_an_export_keeps_it(both, tmp_path):
    export(both[0], rows(8, TWO, 3).tensors[0], tmp_path / "out", committee=None, build=both[1])
    assert rare_recall(lambda x: Committee(tmp_path / "out")(x.numpy())["prediction"], TWO) > 0.6


def test_the_closing_line_says_so(both):
    run_id = both[0].members["weighted/epoch-000"].run_id
    assert "keeps the operating point of 'weighted/" in str(measure_gain(both[0], run_id))


def test_the_report_says_so(both):
    module = LogifoldModule(both[0], build=both[1])
    trainer().test(module, DataLoader(rows(500, TWO, 2), 500), verbose=False)
    assert module.evaluation.report()["operating_point"]["classes"] == [1]
    assert "keeps the operating point" in module.evaluation.html()


def test_a_balanced_estimator_keeps_its_recall():
    train, val = ([tensor.numpy() for tensor in rows(4000, TWO, seed).tensors] for seed in (0, 1))
    estimator = LogisticRegression(class_weight="balanced").fit(*train)
    ours = LogifoldClassifier({"balanced": estimator}).fit(*val)
    wanted, found = (rare_recall(lambda x, e=e: e.predict(x.numpy()), TWO) for e in (estimator, ours))
    assert found == pytest.approx(wanted, abs=0.05)


def test_one_odd_epoch_is_no_choice():
    known = evidence(3000, SKEWED)
    calibrated = known.logits["a"] + torch.tensor(SKEWED).log()
    atlas = replace(known.atlas, charts=dict.fromkeys("abc", known.atlas.charts["a"]))
    logits = {"a": known.logits["a"], "b": calibrated, "c": calibrated + 0.01}
    known = replace(known, atlas=atlas, logits=logits)
    assert Glued().fit(known).operating_point.chart == "a"
    assert Glued().fit(replace(known, runs=dict.fromkeys("abc", "run"))).operating_point is None


def test_calibration_rows_do_not_choose_it_under_a_promise():
    known = evidence(3000, SKEWED)
    logits, labels = outputs(3000, (1, 1, 1), 5)
    marked = known.calibration
    logits = {name: values.where(marked[:, None], known.logits[name]) for name, values in logits.items()}
    other = replace(known, logits=logits, labels=labels.where(marked, known.labels))
    with warnings.catch_warnings(action="ignore"):
        first, second = (Glued().fit(each, 0.9).operating_point for each in (known, other))
    assert first is not None
    assert first == second
