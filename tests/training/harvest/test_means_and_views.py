import logging

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from logifold import Glued, Harvest, LogifoldError, LogifoldModule, Society
from logifold.cli import main
from logifold.deploy import export
from logifold.deploy.runner import Committee
from logifold.evolution import Training, add_views, average, story
from tests.helpers import loader, only_epochs, trainer
from tests.training.plain_project import Small, loaders, pictures

BUILD, (INPUTS, LABELS) = {"run": Small}, pictures(200, 2).tensors
VIEWS = ["mirror", "shift-se", "mirror-shift-se", "shift-nw", "mirror-shift-nw"]


def harvested(path, *others, epochs=5, model=Small, resume=None, **options):
    L.seed_everything(0, verbose=False)
    society, module = Society(path, range(3)), model()
    trainer(only_epochs(society, "run", **options), *others, max_epochs=epochs).fit(
        module, *loaders(), ckpt_path=resume
    )
    return society, module


@pytest.fixture(scope="module")
def society(tmp_path_factory):
    return harvested(tmp_path_factory.mktemp("society"), average=True, views=["mirror", "shift"])[0]


def test_the_options_add_members_and_change_no_epoch(society, tmp_path):
    plain = harvested(tmp_path)[0]
    added = ["run/mean-1", "run/mean-2", *(f"run/view-{name}" for name in VIEWS)]
    assert list(plain.members) == [f"run/epoch-00{n}" for n in range(5)]
    assert list(society.members) == [*plain.members, *added]
    assert all(
        society.evidence().logits[name].equal(logits) for name, logits in plain.evidence().logits.items()
    )
    assert society.check(loaders()[1], BUILD) == []
    assert any("is a view of" in line for line in story(society))


def test_a_view_shares_its_weights_and_one_that_harms_gets_no_say(society):
    view, best = society.members["run/view-mirror"], society.best_network()
    assert all(x.equal(society.weights(best)[key]) for key, x in society.weights(view).items())
    (module := Small().eval()).load_state_dict(society.state_dict())
    torch.testing.assert_close(
        society.evidence().logits[view.name], module(loaders()[1].dataset.tensors[0].flip(-1))
    )
    reasons = LogifoldModule(society, build=BUILD).reasons(INPUTS)
    assert reasons.weight[:, list(reasons.atlas.charts).index(view.name)].mean() < 0.02


def test_afterwards_on_checkpoints_a_mean_has_the_mean_weights_and_fresh_statistics(tmp_path):
    trainer(ModelCheckpoint(tmp_path / "old", save_top_k=-1), max_epochs=3).fit(Small(), *loaders())
    society, (train, val) = Society(tmp_path / "society", range(3)), loaders()
    society.add("run", tmp_path / "old", network=Small, val=val)
    epochs, training = (
        [society.state_dict(name) for name in society.members],
        Training(train, val, build=BUILD),
    )
    (mean,) = average(society, training)
    (module := Small()).load_state_dict(society.state_dict(mean.name))
    torch.testing.assert_close(module.net[5].weight, sum(own["net.5.weight"] for own in epochs) / 3)
    features = module.net[0](train.dataset.tensors[0])
    torch.testing.assert_close(module.net[1].running_var, features.var((0, 2, 3), correction=0))
    assert average(society, training) == [mean]
    assert [view.name for view in add_views(society, training, ["mirror"])] == ["run/view-mirror"]
    society.add("wide", Small(8), val=val)
    with pytest.raises(LogifoldError, match="different names or shapes"):
        average(society, training, ["run", "wide"])


def test_a_frozen_norm_keeps_its_statistics(tmp_path):
    class Frozen(Small):
        def on_train_epoch_start(self):
            self.net[1].eval()

    society = harvested(tmp_path, model=Frozen, average=True)[0]
    assert society.state_dict("run/mean-1")["net.1.running_var"].equal(torch.ones(4))


def test_with_keep_the_running_mean_survives_resuming(tmp_path):
    saver, options = ModelCheckpoint(tmp_path, save_top_k=-1), {"average": True, "keep": 1}
    society = harvested(tmp_path / "society", saver, **options)[0]
    first = society.state_dict("run/mean-1")
    assert society.members["run/mean-1"].lineage.settings["of"] == "the last steps" and len(society) == 2
    # As if the fit had been killed after its last checkpoint.
    society.remove(["run/mean-1"])
    harvested(society.path, ModelCheckpoint(tmp_path), resume=saver.best_model_path, **options)
    torch.testing.assert_close(society.state_dict("run/mean-1")["net.5.weight"], first["net.5.weight"])


def test_the_users_views_come_through_build_and_are_exported(tmp_path):
    views = {"flipped": lambda images: images.flip(-2)}
    society = Society(harvested(tmp_path / "society", epochs=1, views=views)[0].path)
    with pytest.raises(LogifoldError, match="'flipped': function"):
        LogifoldModule(society, build=BUILD)(INPUTS)
    vote = LogifoldModule(society, build=BUILD | views)(INPUTS)
    assert "run/view-flipped" in society.fit().voters
    assert (
        Committee(export(society, INPUTS, tmp_path / "out", None, build=BUILD | views))(INPUTS)["names"]
        == vote.names
    )


def test_built_in_views_are_exported(society, tmp_path):
    committee = ["run/view-mirror-shift-se", "run/view-shift-nw"]
    answers = Committee(export(society, INPUTS, tmp_path, committee, build=BUILD))(INPUTS)
    assert answers["names"] == LogifoldModule(society, committee=committee, build=BUILD)(INPUTS).names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": ["miror"]}, "Did you mean 'mirror'"),
        ({"views": [abs]}, "must be a list such as"),
        ({"views": {"x": 3}}, "a name with a function"),
        ({"views": {"x": lambda images: None}}, "must return the changed inputs"),
        ({"views": {"x": lambda images: images[:1]}}, "with the same rows"),
        ({"views": {"x": lambda images: images[..., 1:]}}, "The view 'x' fails"),
        ({"views": {"x": lambda images: images + torch.randn_like(images)}}, "is random"),
        ({"views": {"run": abs}}, "has the name of a run"),
        ({"views": ["mirror"], "weights": False}, "need the weights"),
        ({"average": 3}, "True or False"),
    ],
)
def test_a_bad_option_is_refused_before_training(tmp_path, options, message):
    class Untrainable(Small):
        def training_step(self, batch, batch_idx):
            pytest.fail("It trained.")

    with pytest.raises(LogifoldError, match=message):
        harvested(tmp_path, model=Untrainable, **options)


def test_a_table_cannot_be_mirrored(tmp_path):
    (module := Small()).net = torch.nn.Linear(6, 3)
    with pytest.raises(LogifoldError, match="takes images"):
        trainer(Harvest(tmp_path, classes=range(3), views=["mirror"])).fit(
            module, loader(32, 0), loader(32, 1)
        )


@pytest.mark.parametrize(("file", "load"), [("best.safetensors", load_file), ("best.pt", torch.load)])
def test_the_command_writes_weights_that_the_users_class_loads(society, tmp_path, file, load):
    assert main(["weights", str(society.path), str(tmp_path / file)]) == 0
    (module := Small().eval()).load_state_dict(load(tmp_path / file))
    stored = society.evidence().logits[society.best_network().name]
    torch.testing.assert_close(module(loaders()[1].dataset.tensors[0]), stored)
    assert main(["weights", str(society.path), str(tmp_path / "best.txt")]) == 2


def test_a_fit_ends_by_saying_what_it_bought(tmp_path, caplog):
    logger = logging.getLogger("lightning.pytorch.logifold")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        society = harvested(tmp_path, epochs=1)[0]
    logger.removeHandler(caplog.handler)
    evidence = society.evidence()
    accuracy = evidence.rows(evidence.calibration).accuracy("run/epoch-000")
    assert f"150 calibration rows: best checkpoint {accuracy:.2%} (run/epoch-000), one-pass" in caplog.text


def test_keep_goes_by_the_metric(tmp_path):
    def worst(labels, answers):
        return -(labels == answers).mean()

    every, kept = harvested(tmp_path / "every")[0], harvested(tmp_path / "kept", keep=1, metric=worst)[0]
    assert list(kept.members) == [min(every.members, key=every.evidence().for_choosing().accuracy)]


def test_adapting_is_the_same_for_any_batch_size_and_refuses_a_lone_batch(society):
    module, rows = LogifoldModule(society, Glued(prior="adapt"), build=BUILD), pictures(200, 2)
    small, large = (module.gather(trainer().predict(module, DataLoader(rows, size))) for size in (7, 200))
    trainer().test(module, DataLoader(rows, 33), verbose=False)
    assert small.names == large.names == module.evaluation.vote.names
    assert small.prior == pytest.approx(large.prior, abs=1e-5) and not module.shift.alarm
    with pytest.raises(LogifoldError, match="whole pass"):
        module(INPUTS)


def test_by_default_means_and_heads_join_and_their_copies_are_let_go(tmp_path, recwarn):
    harvest = Harvest(tmp_path, "run", classes=range(3))
    trainer(harvest).fit(Small(), *loaders())
    assert {member.role for member in harvest.society.members.values()} == {"epoch", "mean", "head"}
    assert not {"mean", "start"} & harvest.state_dict().keys()
    assert [str(each.message) for each in recwarn if "Harvest" in str(each.message)] == []


@pytest.mark.parametrize("change", ["two crops", "mixed labels", "no weights"])
def test_the_defaults_ask_nothing_of_a_run_that_cannot_have_heads(tmp_path, recwarn, change):
    class Other(Small):
        def training_step(self, batch, batch_idx):
            inputs = batch[0].mean(1) if change == "two crops" else batch[0]
            return torch.nn.functional.cross_entropy(self(inputs), batch[1])

    inputs, labels = pictures(64, 0).tensors
    inputs = torch.stack([inputs, inputs], 1) if change == "two crops" else inputs
    labels = (torch.eye(3)[labels] + torch.eye(3)[labels.roll(1)]) / 2 if change == "mixed labels" else labels
    harvest = Harvest(tmp_path, "run", classes=range(3), weights=change != "no weights")
    trainer(harvest).fit(
        Other(), DataLoader(torch.utils.data.TensorDataset(inputs, labels), 16), loaders()[1]
    )
    roles = {member.role for member in harvest.society.members.values()}
    assert roles == ({"epoch"} if change == "no weights" else {"epoch", "mean"})
    assert [str(each.message) for each in recwarn if "Harvest" in str(each.message)] == []


def test_a_fit_that_resumes_from_after_its_end_adds_nothing(tmp_path):
    def fitter():
        return trainer(Harvest(tmp_path / "society", "run", classes=range(3)))

    (first := fitter()).fit(Small(), *loaders())
    first.save_checkpoint(tmp_path / "end.ckpt")
    before = Society(tmp_path / "society").members
    fitter().fit(Small(), *loaders(), ckpt_path=tmp_path / "end.ckpt")
    assert Society(tmp_path / "society").members == before
