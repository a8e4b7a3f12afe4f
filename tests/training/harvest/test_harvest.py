import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

from logifold import Chart, LogifoldError, Society
from logifold.members.runner import Runner
from tests.helpers import CLASSES, blobs, chart, loader, network, only_epochs, trainer

INPUTS, LABELS = blobs(121, 1).tensors


class Own(L.LightningModule):
    """A user's module, which knows nothing of logifold."""

    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, inputs):
        return self.body(inputs)

    def training_step(self, batch, _):
        return functional.cross_entropy(self.body(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("val/loss", functional.cross_entropy(self.body(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


@pytest.fixture
def society(tmp_path):
    return Society(tmp_path / "society", CLASSES)


def fit(module, *callbacks, val=None, ckpt_path=None, **options):
    fitting = trainer(*callbacks, **options)
    fitting.fit(module, loader(64, 0), loader(121, 1) if val is None else val, ckpt_path=ckpt_path)
    return fitting


def assert_weights_give_the_logits(society, build, tolerance=1e-5):
    networks, evidence = Runner(society, build), society.evidence()
    for name, member in society.members.items():
        again = networks.logits(member, [INPUTS])
        assert torch.allclose(again.float(), evidence.logits[name].float(), atol=tolerance), name
    assert torch.equal(evidence.labels, LABELS)


def epochs(count, run="run"):
    return [f"{run}/epoch-{epoch:03d}" for epoch in range(count)]


def test_every_epoch_of_a_chart_joins(society):
    module = chart(["cat", ["dog", "fox"]])
    fit(module, only_epochs(society, "run")).validate(module, loader(121, 1), verbose=False)
    assert list(society.members) == epochs(3)
    last = society.members["run/epoch-002"]
    assert (last.targets, last.step, last.lineage.cost["epochs"]) == ([["cat"], ["dog", "fox"]], 12, 3)
    assert_weights_give_the_logits(society, {"run": module.net})
    assert_weights_give_the_logits(society, {"run": module})


def test_a_users_module_trains_exactly_as_without_it(society):
    states = []
    for callbacks in ([], [only_epochs(society, "run")]):
        module = Own()
        trainer(*callbacks).fit(module, loader(64, 0, shuffle=True), loader(121, 1))
        states.append(module.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert_weights_give_the_logits(society, {"run": Own})


def test_a_folder_is_enough_and_outputs_follow_the_data_sets_classes(tmp_path, society):
    val = loader(121, 1)
    val.dataset.classes = ["fox", "cat", "dog"]
    fit(Own(), only_epochs(tmp_path / "new"), only_epochs(society, "run"), val=val, max_epochs=1)
    assert Society(tmp_path / "new").classes == ["fox", "cat", "dog"]
    assert society.members["run/epoch-000"].targets == [["fox"], ["cat"], ["dog"]]
    assert torch.equal(society.evidence().labels, torch.tensor([2, 0, 1])[LABELS])


@pytest.mark.parametrize("outputs", ["scores", "body", lambda returned: returned["scores"]])
def test_outputs_says_where_the_logits_are(society, outputs):
    class Scoring(Own):
        def validation_step(self, batch, _):
            return {"scores": self(batch[0])}

    fit(Scoring(), only_epochs(society, "run", outputs=outputs), max_epochs=1)
    assert_weights_give_the_logits(society, {"run": Own})


def test_mixed_precision(society):
    fit(Own(), only_epochs(society, "run"), precision="bf16-mixed", max_epochs=1)
    assert society.evidence().logits["run/epoch-000"].dtype == torch.bfloat16
    assert_weights_give_the_logits(society, {"run": Own})


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_compiled_modules_store_plain_keys(society, backend):
    own = Own()
    own.body = torch.compile(own.body, backend=backend)
    fit(own, only_epochs(society, "inner"), max_epochs=1)
    fit(torch.compile(Own(), backend=backend), only_epochs(society, "whole"), max_epochs=1)
    fit(
        Chart(torch.compile(network(), backend=backend), CLASSES), only_epochs(society, "chart"), max_epochs=1
    )
    assert len(society) == 3
    assert_weights_give_the_logits(society, {"inner": Own, "whole": own, "chart": network}, 1e-4)


def test_averaged_weights_are_the_ones_stored(society):
    fit(Own(), WeightAveraging(), only_epochs(society, "run"))
    assert_weights_give_the_logits(society, {"run": Own})


def test_validation_within_and_between_epochs(society):
    fit(Own(), only_epochs(society, "often"), val_check_interval=0.5, max_epochs=1)
    fit(
        Own(), only_epochs(society, "seldom"), check_val_every_n_epoch=2, max_epochs=4, num_sanity_val_steps=0
    )
    assert list(society.members) == [
        "often/epoch-000-step-2", "often/epoch-000", "seldom/epoch-001", "seldom/epoch-003",
    ]  # fmt: skip


def test_early_stopping_keeps_the_last_epoch(society):
    stopped = fit(
        Own(), EarlyStopping("val/loss", min_delta=9, patience=1), only_epochs(society, "run"), max_epochs=9
    )
    assert stopped.current_epoch == 2
    assert list(society.members) == epochs(2)


def test_keep_and_outputs_only(society):
    fit(Own(), only_epochs(society, "all"), max_epochs=6)
    choosing = society.evidence().for_choosing()
    accuracy = [choosing.accuracy(name) for name in epochs(6, "all")]
    bar = (min(accuracy) + max(accuracy)) / 2
    keeps = {"best": 2, "even": {"every": 2}, "good": bar}
    callbacks = [
        only_epochs(society, name, keep=keep, weights=name != "even") for name, keep in keeps.items()
    ]
    fit(Own(), *callbacks, max_epochs=6)
    kept = {run: [member.epoch for member in society.members.values() if member.run == run] for run in keeps}
    assert kept["best"] == sorted(sorted(range(6), key=lambda epoch: -accuracy[epoch])[:2])
    assert kept["even"] == [1, 3, 5]
    assert kept["good"] == [epoch for epoch in range(6) if accuracy[epoch] >= bar]
    assert 0 < len(kept["good"]) < 6
    assert society.members["even/epoch-001"].weights is None
    assert society.check() == []


@pytest.mark.parametrize("keep", [0, True, 95.0, "best", {"worst": 1}, {"every": 0.5}])
def test_a_wrong_keep_is_refused(society, keep):
    with pytest.raises(LogifoldError, match="`keep`"):
        only_epochs(society, keep=keep)


def test_a_fresh_run_joins_beside_the_old_one(society):
    callback = only_epochs(society, "run")
    for _ in range(2):
        fit(Own(), callback, max_epochs=2)
    assert list(society.members) == epochs(2) + epochs(2, "run.2")
    assert len({member.run_id for member in society.members.values()}) == 2


@pytest.mark.parametrize("when", [{"every_n_epochs": 1}, {"every_n_train_steps": 2}])
@pytest.mark.parametrize("stop_at", [5, 7, 9])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_batch_start"])
def test_an_interrupted_run_has_each_epoch_once(society, tmp_path, when, stop_at, hook):
    def interrupt(self, trainer, *_):
        if trainer.global_step >= stop_at:
            raise InterruptedError

    def callbacks():
        return only_epochs(society, "run"), ModelCheckpoint(
            tmp_path, "at", enable_version_counter=False, **when
        )

    with pytest.raises(InterruptedError):
        fit(Own(), *callbacks(), type("Stop", (L.Callback,), {hook: interrupt})())
    fit(Own(), *callbacks(), ckpt_path=tmp_path / "at.ckpt")
    assert list(society.members) == epochs(3)
    assert [member.step for member in society.members.values()] == [4, 8, 12]
    assert_weights_give_the_logits(society, {"run": Own})


def test_resuming_from_an_older_checkpoint_overwrites_nothing(society, tmp_path):
    fit(Own(), only_epochs(society, "run"), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    before = society.members
    fit(Own(), only_epochs(society, "run"), ckpt_path=tmp_path / "epoch=0.ckpt", max_epochs=4)
    assert list(society.members) == epochs(4)
    assert {name: society.members[name] for name in before} == before


class Stream(IterableDataset):
    def __iter__(self):
        return iter(blobs(121, 1))


@pytest.mark.parametrize("sanity", [0, 2])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit_val_batches": 0}, "needs a validation loop"),
        ({"limit_val_batches": 3}, "partial"),
        ({"val": loader(121, 1, drop_last=True)}, "partial"),
        ({"val": loader(121, 1, shuffle=True)}, "reshuffles"),
        ({"val": loader(121, 1, sampler=SubsetRandomSampler(range(121)))}, "reshuffles"),
        ({"val": DataLoader(Stream(), 16)}, "map-style"),
        ({"val": loader(121, 2)}, "does not line up"),
    ],
)
def test_what_cannot_be_harvested_is_said_before_the_first_step(society, options, message, sanity):
    society.add("first", INPUTS[:, :3], kind="logits", val=LABELS)
    module = Own()
    with pytest.raises(LogifoldError, match=message):
        fit(module, only_epochs(society, "run"), num_sanity_val_steps=sanity, **options)
    assert module.trainer.global_step == 0


def test_a_missing_loader_and_a_wrong_width_are_said_at_once(society):
    with pytest.raises(LogifoldError, match="needs a validation loop"):
        trainer(only_epochs(society)).fit(chart(), loader(64, 0))
    module = Own()
    with pytest.raises(LogifoldError, match="2 targets"):
        fit(module, only_epochs(society, targets=["cat", "dog"]))
    assert module.trainer.global_step == 0


def test_a_diverged_epoch_is_skipped_and_training_goes_on(society):
    class Diverging(Own):
        def validation_step(self, batch, _):
            return {"logits": self.body(batch[0]) * (torch.nan if self.current_epoch == 1 else 1)}

    with pytest.warns(UserWarning, match="skips 'run/epoch-001'"):
        fit(Diverging(), only_epochs(society, "run"))
    assert list(society.members) == ["run/epoch-000", "run/epoch-002"]
