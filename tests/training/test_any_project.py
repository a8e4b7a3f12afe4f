"""The three lines, as printed, on modules of many shapes and under both of Lightning's import names."""

import json
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from logifold import Harvest, LogifoldError, LogifoldModule, Society
from logifold.deploy import compress, export
from logifold.deploy.costs import measure_costs
from logifold.deploy.runner import Committee
from logifold.evolution import Training, marry, specialize
from tests.helpers import CLASSES, blobs, python
from tests.training import shapes
from tests.training.shapes import SHAPES, Base

pytestmark = pytest.mark.filterwarnings("error:Harvest", "error:Some members", "error:You have overridden")

PACKAGES = [lightning, pytorch_lightning]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def of(package, shape):
    return type(shape.__name__, (shape, package.LightningModule), {})


def batches(shape, rows, seed):
    items = [shape.item(*row) for row in blobs(rows, seed, shape.n_classes)]
    return DataLoader(items, batch_size=32, collate_fn=shape.collate)


def fit(folder, shape, package=lightning, callbacks=(), **options):
    module = of(package, shape)()
    harvest = Harvest(folder, "run", classes=CLASSES[: shape.n_classes], **options)
    trainer = package.Trainer(
        max_epochs=3, callbacks=[harvest, *callbacks], enable_checkpointing=False, **QUIET
    )
    trainer.fit(module, batches(shape, 256, 0), batches(shape, 90, 1))
    return harvest.society, module


def name_of(value):
    return value.__name__


@pytest.mark.parametrize("package", PACKAGES, ids=name_of)
@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_the_three_lines_work(tmp_path, shape, package):
    society, module = fit(tmp_path, shape, package)
    stored = society.evidence().logits["run/epoch-002"]
    torch.testing.assert_close(stored.softmax(1).float(), torch.cat(module.seen).softmax(1))
    assert society.labels.equal(blobs(90, 1, shape.n_classes).tensors[1])

    voter = LogifoldModule(society, build={"run": of(package, shape)})
    trainer = package.Trainer(**QUIET)
    test = batches(shape, 70, 2)
    assert trainer.test(voter, test, verbose=False)[0]["test/accuracy"] > 0.65
    vote = voter.gather(trainer.predict(voter, test))
    assert vote.names == voter.evaluation.vote.names
    batch = next(iter(test))
    for given in (batch, shape.inputs(batch)):
        torch.testing.assert_close(voter(given).probabilities, vote.probabilities[:32])
    assert society.check(batches(shape, 90, 1), {"run": module}) == []


SOME = [shapes.DictWithSpareKeys, shapes.TemperatureAndLossModule, shapes.NestedLabels, shapes.PopsItsLabels]


@pytest.mark.parametrize(
    "shape",
    [each if each in SOME else pytest.param(each, marks=pytest.mark.long) for each in SHAPES if each.exports],
    ids=name_of,
)
def test_what_torch_can_trace_is_exported_from_a_whole_batch(tmp_path, shape):
    society, module = fit(tmp_path / "society", shape, keep=2)
    batch, build = next(iter(batches(shape, 70, 2))), {"run": module}
    compress(society, batch, build=build)
    committee = Committee(export(society, batch, tmp_path / "out", build=build))
    expected = LogifoldModule(society, committee="fast", build=build)(batch).probabilities
    for given in (batch, shape.inputs(batch)):
        torch.testing.assert_close(
            torch.tensor(committee(given)["probabilities"]), expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_means_and_fresh_rows_need_no_unpack(tmp_path, shape):
    society, module = fit(tmp_path, shape, average=True)
    assert "run/mean-1" in society.members
    society.revalidate(batches(shape, 60, 3), {"run": module})
    assert society.labels.equal(blobs(60, 3, shape.n_classes).tensors[1])


@pytest.mark.parametrize(
    "shape", [*SOME, shapes.StandardisesInPlace, shapes.ForwardGivesTheLoss], ids=name_of
)
def test_children_and_added_modules_are_called_as_the_step_is(tmp_path, shape):
    society, module = fit(tmp_path, shape, pytorch_lightning)
    val, build = batches(shape, 90, 1), {"run": module, "added": module}
    society.add("added", module, val=val)
    logits = society.evidence().logits
    torch.testing.assert_close(logits["added"], logits["run/epoch-002"])
    training = Training(batches(shape, 96, 0), val, epochs=1, build=build, trainer=QUIET)
    specialize(society, training, ["cat", "dog"], "added")
    marry(society, training, ["added", "run/epoch-000"])
    assert society.evidence().accuracy("specialize-1") > 0.7
    assert society.check(val, build) == []


def test_a_vote_takes_keywords_and_a_batch_without_its_labels(tmp_path):
    for shape in (shapes.LikeATransformer, shapes.LabelsFirstOfThree, shapes.TwoInputsAndAnIndex):
        society, module = fit(tmp_path / shape.__name__, shape)
        voter, batch = LogifoldModule(society, build={"run": module}), next(iter(batches(shape, 70, 2)))
        expected = voter(batch).probabilities
        if shape is shapes.LikeATransformer:
            assert voter(**shape.inputs(batch)).probabilities.equal(expected)
        elif shape is shapes.LabelsFirstOfThree:
            assert voter(batch[1:]).probabilities.equal(expected)
        else:
            assert voter(batch[0], batch[1]).probabilities.equal(expected)
            assert voter(right=batch[1], left=batch[0]).probabilities.equal(expected)


def test_watching_leaves_no_trace(tmp_path):
    class Noisy(shapes.OnlyAMetric):
        calls = 0

        def validation_step(self, batch, batch_idx):
            self.calls += 1
            self.log("draw", torch.rand(()))
            self.seen.append(self(batch[0]) * 2)
            self.accuracy.update(self.seen[-1], batch[1])

    outcomes = []
    for callbacks in ([], [Harvest(tmp_path, "run", classes=CLASSES, average=True)]):
        torch.manual_seed(0)
        module = of(lightning, Noisy)()
        trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=False, **QUIET)
        trainer.fit(module, DataLoader(blobs(64, 0), 16, shuffle=True), batches(Noisy, 90, 1))
        draws = float(trainer.callback_metrics["draw"]), float(torch.rand(()))
        outcomes.append(
            (module.calls, module.counted, len(module.seen), draws, module.net[0].weight.tolist())
        )
    assert outcomes[0] == outcomes[1]


class Margin(Base):
    def judge(self, batch):
        return shapes.with_loss(self(batch[0]) - 0.5 * functional.one_hot(batch[1], 3), batch[1])


class MarginThroughAList(Base):
    def judge(self, batch):
        return shapes.with_loss(self(batch[0] + torch.tensor(batch[1].tolist())[:, None]), batch[1])


class MultiLabel(Base):
    @staticmethod
    def item(inputs, label):
        return inputs, (inputs[:3] > 0).float()

    def judge(self, batch):
        logits = self(batch[0])
        return logits, functional.binary_cross_entropy_with_logits(logits, batch[1])


class Regression(MultiLabel):
    n_classes = 2

    def width(self):
        return 1

    @staticmethod
    def item(inputs, label):
        return inputs, inputs[:1]

    def judge(self, batch):
        return self(batch[0]), functional.mse_loss(self(batch[0]), batch[1])


class Nodes(Base):
    """Each item is a whole graph, whose nodes have the labels."""

    @staticmethod
    def collate(rows):
        inputs, labels = torch.utils.data.default_collate(rows)
        return inputs.repeat(2, 1), labels.repeat(2)


class ShowsNothing(shapes.NoForward):
    def validation_step(self, batch, batch_idx):
        pass


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (Margin, {}, "depend on the labels.*`outputs`"),
        (MarginThroughAList, {}, "depend on the labels"),
        (MultiLabel, {}, "Multi-label data and regression"),
        (Regression, {}, "Multi-label data and regression"),
        (Nodes, {}, "90 items with 180 labels"),
        (ShowsNothing, {}, "shows no scores.*`outputs`"),
        (shapes.Pair, {"outputs": "nett"}, "'nett', which is no submodule"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, shape, options, message):
    steps = []
    counting = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *_: steps.append(1))
    with pytest.raises(LogifoldError, match=message):
        fit(tmp_path, shape, callbacks=[counting], **options)
    assert not steps


@pytest.mark.parametrize("shape", [Margin, ShowsNothing])
def test_naming_the_submodule_is_the_way_out(tmp_path, shape):
    society, module = fit(tmp_path, shape, outputs="net")
    torch.testing.assert_close(
        society.evidence().logits["run/epoch-002"], module.net(blobs(90, 1).tensors[0])
    )
    assert society.check(batches(shape, 90, 1), {"run": module}) == []


def test_an_unpack_that_computes_is_asked_for_again(tmp_path):
    def unpack(batch):
        return (batch[0] - 100) / 10, batch[1]

    shape = shapes.StandardisesInPlace
    society, module = fit(tmp_path, shape, unpack=unpack)
    trainer, test = lightning.Trainer(**QUIET), batches(shape, 70, 2)
    with pytest.raises(LogifoldError, match="same `unpack`"):
        trainer.test(LogifoldModule(society, build={"run": module}), test)
    scores = trainer.test(LogifoldModule(society, build={"run": module}, unpack=unpack), test, verbose=False)
    assert scores[0]["test/accuracy"] > 0.7


@pytest.mark.parametrize("package", PACKAGES, ids=name_of)
def test_pruned_epochs_and_their_means_run_in_a_plain_module(tmp_path, package):
    callbacks = getattr(package, "pytorch", package).callbacks
    society, _ = fit(
        tmp_path, shapes.Pair, package, [callbacks.ModelPruning("l1_unstructured", amount=0.2)], average=True
    )
    assert len(society) == 6
    assert society.check(batches(shapes.Pair, 90, 1), {"run": of(package, shapes.Pair)}) == []
    assert (society.state_dict("run/epoch-002")["net.0.weight"] == 0).float().mean() > 0.25


@pytest.mark.filterwarnings("default:Harvest")
def test_an_extra_that_fails_at_the_end_is_skipped_and_named(tmp_path):
    calls = []

    def tiring(inputs):
        if calls:
            raise RuntimeError("worn out")
        return inputs / 2

    tire = lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match="skips the views.*worn out"):
        society, _ = fit(tmp_path, shapes.Pair, callbacks=[tire], average=True, views={"tiring": tiring})
    assert [member.role for member in society.members.values()] == ["epoch"] * 3 + ["mean"] * 2 + ["head"]


def test_heads_on_one_body_cost_one_pass_of_it(tmp_path):
    class Body(nn.Linear):
        rows = 0

        def forward(self, inputs):
            Body.rows += inputs.shape[0] if type(inputs) is torch.Tensor else 0
            return super().forward(inputs)

    body = Body(6, 6)
    nn.init.eye_(body.weight)
    heads = [
        nn.Linear(6, 3),
        nn.Linear(6, 3),
        nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)),
    ]
    build = {f"head-{number}": nn.Sequential(body, head) for number, head in enumerate(heads)}
    society, (inputs, labels) = Society(tmp_path / "society", CLASSES), blobs(300, 0).tensors
    for name, network in build.items():
        optimizer = torch.optim.Adam(network[1].parameters(), 0.05)
        for _ in range(20):
            optimizer.zero_grad()
            functional.cross_entropy(network(inputs), labels).backward()
            optimizer.step()
        society.add(name, network, val=batches(shapes.Pair, 300, 1))
    voter = LogifoldModule(society, build=build)
    voter(inputs)
    Body.rows = 0
    certainty = voter.reasons(inputs).certainty
    assert Body.rows == 300
    torch.testing.assert_close(
        certainty, torch.stack([net(inputs).softmax(1).amax(1) for net in build.values()], 1)
    )
    plan = json.loads(
        (
            export(society, inputs, tmp_path / "out", None, build=build, rule="refined") / "committee.json"
        ).read_text()
    )
    assert len(plan["stages"]) == 3 and len({tuple(stage["networks"]) for stage in plan["stages"]}) == 1
    assert len({cost.body for cost in measure_costs(voter._voters, inputs).values()} - {None}) == 1


@pytest.mark.integration
@pytest.mark.long
def test_the_old_import_name_works_on_two_ranks(tmp_path):
    python(Path(__file__).with_name("old_name_script.py"), tmp_path, cwd=tmp_path)
    assert len(list(tmp_path.glob("passed-*"))) == 2
