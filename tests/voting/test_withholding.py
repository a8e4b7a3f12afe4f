"""A pass whose shift endangers the promise accepts nothing."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader, TensorDataset

from logifold import Glued, LogifoldClassifier, LogifoldError, LogifoldModule, Refined, Society
from logifold.deploy import compress
from tests.helpers import CLASSES, python, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(no row is accepted|no longer applies|does not hold)")
BUILD = {"net": torch.nn.Identity()}


def rows(noise=1.0, seed=1, mix=(1, 1, 1), count=2000):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.tensor(mix).float().multinomial(count, True, generator=generator)
    return 3 * torch.eye(3)[labels] + noise * torch.randn(count, 3, generator=generator), labels


def batches(inputs, labels):
    return DataLoader(TensorDataset(inputs, labels), 250)


def make_society(path, inputs, labels):
    society = Society(path, CLASSES)
    society.add("net", BUILD["net"], val=batches(inputs, labels))
    return society


@pytest.fixture(scope="module")
def society(tmp_path_factory):
    society = make_society(tmp_path_factory.mktemp("society"), *rows(seed=0, count=4000))
    compress(society, costs={"net": 1}, loss=0.05)
    return society


def module(society, rule="glued", **options):
    return LogifoldModule(society, rule, 0.98, build=BUILD, **options)


def by_predict(society, rule, data, **options):
    votes = trainer().predict(module(society, rule, **options), batches(*data))
    return torch.cat([vote.accepted for vote in votes])


def by_cascade(society, rule, data):
    return by_predict(society, rule, data, committee="fast")


def by_test(society, rule, data):
    voter = module(society, rule)
    trainer().test(voter, batches(*data), verbose=False)
    return voter.evaluation.vote.accepted


def by_vote(society, rule, data):
    return society.vote({"net": data[0]}, rule, 0.98).accepted


def by_classifier(society, rule, data):
    train, val = ([tensor.numpy() for tensor in rows(seed=seed, count=4000)] for seed in (7, 0))
    classifier = LogifoldClassifier({"linear": LogisticRegression().fit(*train)}, rule, 0.98).fit(*val)
    return classifier.vote(data[0].numpy()).accepted


every_pass = pytest.mark.parametrize("accepted", [by_predict, by_cascade, by_test, by_vote, by_classifier])
both_rules = pytest.mark.parametrize("kind", [Glued, Refined])


@every_pass
@both_rules
def test_a_harmful_shift_accepts_nothing(society, accepted, kind):
    with pytest.warns(UserWarning, match="no row is accepted.*revalidate"):
        assert not accepted(society, kind(), rows(2.5)).any()


@every_pass
@both_rules
def test_it_can_be_turned_off(society, accepted, kind):
    assert accepted(society, kind(on_shift="accept"), rows(2.5)).float().mean() > 0.5


@every_pass
@pytest.mark.parametrize("change", [{}, {"noise": 0.6}, {"mix": (8, 1, 1)}], ids=["none", "clearer", "mix"])
def test_a_harmless_change_withholds_nothing(society, accepted, change):
    assert accepted(society, Glued(), rows(**change)).float().mean() > 0.8


def test_a_mix_that_favours_the_hard_classes_accepts_nothing(tmp_path):
    def confusable(mix, seed):
        labels = rows(seed=seed, mix=mix, count=4000)[1]
        centres = torch.tensor([[6.0, 0, 0], [0, 4, 3], [0, 3, 4]])
        return centres[labels] + torch.randn(
            4000, 3, generator=torch.Generator().manual_seed(9 + seed)
        ), labels

    society = make_society(tmp_path, *confusable((8, 1, 1), 0))
    assert society.vote({"net": confusable((8, 1, 1), 1)[0]}, accuracy=0.93).accepted.all()
    assert not society.vote({"net": confusable((1, 4, 4), 1)[0]}, accuracy=0.93).accepted.any()


def test_a_direct_call_judges_each_row_alone(society):
    assert module(society)(rows(2.5)[0]).accepted.float().mean() > 0.5


def test_the_labels_still_disprove_a_withheld_promise(society):
    (logged,) = trainer().test(module(society), batches(*rows(2.5)), verbose=False)
    assert (logged["test/coverage"], logged["test/promise_disproved"]) == (0, 1)


def test_the_labels_change_no_acceptance(society):
    inputs, labels = rows()
    assert by_test(society, "glued", (inputs, labels.roll(1))).equal(by_vote(society, "glued", (inputs,)))


def test_a_batch_that_is_written_early_goes_by_the_rows_so_far(society):
    written = []

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *rest):
            written.append(bool(prediction.accepted.any()))

    clean, changed = rows(count=500), rows(2.5)
    data = (torch.cat(pair) for pair in zip(clean, changed, strict=True))
    trainer(Writer("batch")).predict(module(society), batches(*data))
    assert written[:2] == [True, True]
    assert not any(written[4:])


@pytest.mark.integration
@pytest.mark.long
def test_every_rank_withholds_by_the_whole_pass(tmp_path):
    make_society(tmp_path / "society", *rows(seed=0, count=4000))
    torch.save(torch.stack([rows(2.5)[0], rows()[0]], 1).flatten(0, 1), tmp_path / "inputs.pt")
    python(Path(__file__).with_name("ranks_script.py"), tmp_path, cwd=tmp_path)
    assert [(tmp_path / f"rank{rank}.txt").read_text() for rank in (0, 1)] == ["0", "0"]


def test_a_monitor_clears_the_votes_after_a_harmful_shift_that_follows_a_harmless_one(society):
    voter = module(society)
    monitor = society.monitor(accuracy=0.98)
    found = []
    for change in ({"mix": (8, 1, 1)}, {"noise": 2.5}, {}):
        vote = voter(rows(count=500, **change)[0])
        found.append((monitor.update(vote).alarm, bool(vote.accepted.any())))
    assert found == [(True, True), (True, False), (True, False)]


def test_threads_that_share_a_monitor_fill_one_window(society):
    vote = module(society)(rows()[0])
    monitor = society.monitor(accuracy=0.98, window=2000)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(monitor.update, (vote[start : start + 4] for start in range(0, 2000, 4))))
    assert monitor.shift.rows == 2000


def test_an_unknown_setting_is_refused():
    with pytest.raises(LogifoldError, match="'withhold' or 'accept'"):
        Glued(on_shift="ignore")
