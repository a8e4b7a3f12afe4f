"""Rows that were trained on, other rows under the same labels, and labels that contradict a promise."""

import json
import random
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from rich.console import Console
from sklearn.datasets import make_classification
from sklearn.ensemble import ExtraTreesClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler, TensorDataset

from logifold import LogifoldClassifier, LogifoldError, LogifoldModule, Society
from logifold.evolution import Training, clone
from logifold.report.results import result_files
from logifold.report.terminal import print_evaluation
from logifold.society.premises import check_run
from tests.helpers import CLASSES, blobs, chart, loader, network, only_epochs, trainer

pytestmark = pytest.mark.filterwarnings("ignore:An accuracy of|.*no better than chance")
DATA = blobs(600, 0)


@contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(validation rows|promise does not)")
        yield


@pytest.fixture
def society(tmp_path):
    return Society(tmp_path / "society", CLASSES)


class Noisy(TensorDataset):
    """Augments from every random stream there is."""

    def __init__(self, *tensors, ids=None):
        super().__init__(*tensors)
        self.own, self.sample_ids = np.random.default_rng(0), ids

    def __getitem__(self, row):
        inputs, label = super().__getitem__(row)
        return inputs + torch.rand(()) + random.random() + np.random.rand() + self.own.random(), label


def batches(data, **options):
    return DataLoader(data, 100, **options)


def leaks():
    noisy, names = Noisy(*DATA.tensors), [f"row{row}" for row in range(600)]
    return {
        "subsets": (batches(Subset(noisy, range(400))), Subset(noisy, range(350, 600))),
        "sampler": (batches(noisy, sampler=SubsetRandomSampler(range(400))), Subset(noisy, range(300, 600))),
        "copy": (batches(DATA, shuffle=True), TensorDataset(*DATA[torch.arange(100, 300)])),
        "joined": ({"a": batches(blobs(99, 1)), "b": [batches(ConcatDataset([blobs(99, 2), DATA]))]}, DATA),
        "ids": (batches(Noisy(*DATA.tensors, ids=names)), Noisy(*DATA[:99], ids=names[:99])),
    }


@pytest.mark.parametrize("how", leaks())
def test_training_on_validation_rows_is_seen(society, how):
    train, val = leaks()[how]
    with pytest.warns(UserWarning, match="is trained on about"):
        check_run(society, "run", "id", train, batches(val))


def test_sound_splits_raise_nothing_and_no_random_stream_moves(society):
    noisy, numbers = Noisy(*DATA.tensors), list(range(600))
    coarse = [TensorDataset(blobs(900, seed)[:][0].round(), blobs(900, seed)[:][1]) for seed in (1, 2)]
    pairs = [
        (batches(noisy, sampler=SubsetRandomSampler(range(400))), Subset(noisy, range(400, 600))),
        (batches(Noisy(*DATA.tensors, ids=numbers)), Noisy(*blobs(600, 1).tensors, ids=numbers)),
        (batches(coarse[0], shuffle=True), coarse[1]),
        (batches(ConcatDataset([blobs(600, 1), Subset(DATA, range(5))])), DATA),
        (iter([]), DATA),
    ]

    def streams():
        own = noisy.own.bit_generator.state
        return str([torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:], own])

    before = streams()
    with quiet():
        for train, val in pairs:
            check_run(society, "run", "id", train, batches(val))
    assert streams() == before


def test_a_large_training_set_is_only_sampled(society):
    class Large:
        def __len__(self):
            return 10**6

        def __getitem__(self, row):
            read.append(row)
            return torch.full((6,), float(row)), 0

    read = []
    check_run(society, "run", "id", batches(Large()), batches(DATA))
    assert len(read) == 2048


def test_the_society_remembers_and_withholds_the_promise_from_that_run_and_its_children(society):
    with quiet():
        trainer(only_epochs(society, "sound"), max_epochs=1).fit(chart(), loader(300, 5), batches(DATA))
    with pytest.warns(UserWarning, match="'leaky' is trained on about 100%"):
        trainer(only_epochs(society, "leaky"), max_epochs=1).fit(chart(), batches(DATA), batches(DATA))
    society = Society(society.path)
    assert "used to train 'leaky/epoch-000'" in society.fit(accuracy=0.6, committee="leaky").promise.message
    assert list(society.fit(accuracy=0.6).atlas.charts) == ["sound/epoch-000"]
    training = Training(
        loader(300, 5), batches(DATA), epochs=1, build={"leaky": network}, trainer={"accelerator": "cpu"}
    )
    with pytest.warns(UserWarning, match="goes on from a chart that was trained"):
        child = clone(society, training, parent="leaky/epoch-000")
    society.remove(["leaky/epoch-000"])
    assert not society.fit(accuracy=0.6, committee=[child.name]).promise.certified
    society.remove([child.name])
    assert society.fit(accuracy=0.6).promise.certified and not society.check()


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(5, random_state=0),
        ExtraTreesClassifier(5, random_state=0),
        GradientBoostingClassifier(n_estimators=5, random_state=0),
        make_pipeline(StandardScaler(), KNeighborsClassifier(3)),
    ],
)
def test_an_estimator_that_was_fitted_on_the_rows_promises_nothing(tmp_path, estimator):
    X, y = make_classification(1200, 6, flip_y=0.2, random_state=0)
    estimator.fit(X[:600], y[:600])
    with pytest.warns(UserWarning, match="used to train 'a'"):
        assert (
            not LogifoldClassifier({"a": estimator}, accuracy=0.6)
            .fit(X[:600], y[:600])
            .vote(X)
            .accepted.any()
        )
    society = Society(tmp_path, [0, 1])
    with pytest.warns(UserWarning, match="was trained on the validation rows"):
        society.add("a", estimator, val=(X[:600], y[:600]))
    assert society.fit(accuracy=0.6).promise.withheld
    society.remove(["a"])
    with quiet():
        society.add("a", estimator.fit(X[600:], y[600:]), val=(X[:600], y[:600]))
    assert society.fit(accuracy=0.6).promise.certified


def by_class(seed, strength=3.0):
    labels = torch.arange(900) // 300
    noise = torch.randn(900, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(noise + strength * torch.eye(3)[labels], labels)


def test_other_rows_under_the_same_labels_are_refused_and_other_preprocessing_is_not(society):
    data = by_class(0)
    society.add("first", nn.Identity(), val=batches(Subset(data, range(0, 900, 2))))
    with pytest.raises(LogifoldError, match="another subset"):
        society.add("other", nn.Identity(), val=batches(Subset(data, range(1, 900, 2))))
    turned = torch.arange(0, 900, 2).view(3, -1).flip(1).flatten()
    with pytest.raises(LogifoldError, match="in other places"):
        society.add("other", nn.Identity(), val=batches(TensorDataset(*data[turned])))
    with pytest.raises(LogifoldError, match="trains on the society's"):
        check_run(
            society,
            "other",
            "id",
            batches(TensorDataset(*data[::2])),
            batches(TensorDataset(*data[1::2])),
        )
    scaled = TensorDataset(2 * data[:][0], data[:][1])
    society.add("scaled", nn.Identity(), val=batches(Subset(scaled, range(0, 900, 2))))
    society.add("cut", nn.Identity(), val=batches(TensorDataset(*data[::2])))
    assert list(society.members) == ["first", "scaled", "cut"]


def test_extend_tells_new_rows_from_old_ones_with_the_same_labels(society):
    build = {"net": nn.Identity()}
    society.add("net", nn.Identity(), val=batches(by_class(0)))
    society.extend([], batches(by_class(0)), build)
    with pytest.raises(LogifoldError, match="only with a new class"):
        society.extend([], batches(by_class(1)), build)
    strangers = TensorDataset(torch.randn(50, 3), torch.full((50,), 3))
    society.extend(["owl"], batches(ConcatDataset([by_class(1), strangers])), build)
    assert society.evidence().logits["net"][900:1800].equal(by_class(1)[:][0])


def evaluate(society, data, stage="test"):
    if not len(society):
        society.add("net", nn.Identity(), val=batches(by_class(0)))
    module = LogifoldModule(society, accuracy=0.95, build={"net": nn.Identity()})
    (scalars,) = getattr(trainer(), stage)(module, DataLoader(data, 64), verbose=False)
    console = Console(record=True, width=500)
    print_evaluation(module.evaluation, console)
    return scalars, console.export_text(), result_files(module.evaluation)


@pytest.mark.parametrize("shifted", [False, True])
def test_labels_that_contradict_the_promise_are_reported_everywhere(society, shifted):
    with pytest.warns(UserWarning, match="promise does not hold") if shifted else quiet():
        scalars, printed, files = evaluate(society, by_class(1, 1.0 if shifted else 3.0))
    assert json.loads(files["report.json"])["promise"]["disproved"] is shifted
    assert scalars["test/promise_disproved"] == shifted
    assert ("does not hold" in printed) == (b"does not hold" in files["report.html"]) == shifted


def test_test_rows_that_were_fitted_on_win_nothing(society):
    mixed = ConcatDataset([by_class(1), Subset(by_class(0), torch.randperm(900)[:200].tolist())])
    with pytest.warns(UserWarning, match="200 of these 1,100 rows are validation rows"):
        _, printed, files = evaluate(society, mixed)
    assert "No method is named" in printed and b"No method is named" in files["report.html"]
    with quiet():
        evaluate(society, by_class(0), "validate")
