import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn import functional
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from logifold import LogifoldError, LogifoldModule
from logifold.evolution import (
    Training,
    add_filter,
    clone,
    fine_tune,
    marry,
    migrate,
    scale,
    specialize,
    widen,
)
from logifold.evolution.engine.domains import cover
from logifold.evolution.operations.migration import bad_rows
from logifold.members.runner import Runner
from tests.evolution.helpers import QUIET, loaders, network, rerun, rows, stored, training, weights

PARENT = "base/epoch-001"
FAST = {"lr": 0.02}


def watching(seen, **options):
    """A `Training` that notes every training batch."""
    note = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: seen.append(batch))
    return training(trainer={**QUIET, "callbacks": [note]}, **options)


def test_a_frozen_specialist_shares_its_parents_body_and_computes_it_once(society):
    seen = []

    def counting():
        net = network()
        net[0].register_forward_hook(lambda layer, inputs, outputs: seen.append(len(outputs)))
        return net

    parent = society.members[PARENT]
    child = specialize(society, training(epochs=6, build={"base": counting}), ["owl", ["cat", "dog"]])
    before, after = weights(society, parent), weights(society, child)
    assert all(after[key].equal(before[key]) for key in before if not key.startswith("3."))
    assert child.weights["0.weight"] == parent.weights["0.weight"]
    # Three quarters of the training rows and the validation rows, once each, and a few for the proof.
    assert 384 + 601 <= sum(seen) <= 384 + 601 + 48
    assert society.evidence().accuracy(child.name) > 0.85
    torch.testing.assert_close(rerun(society, child), stored(society, child))
    assert (child.lineage.operation, child.lineage.parents) == ("specialize", [PARENT])
    assert child.lineage.cost["epochs"] == 6 and child.lineage.settings["rows"] == 384


def test_a_new_head_starts_from_the_parents_rows(society):
    child = specialize(society, training(epochs=0), ["owl", ["cat", "dog"]])
    logits = stored(society, society.members[PARENT])
    torch.testing.assert_close(stored(society, child), torch.stack([logits[:, 3], logits[:, :2].mean(1)], 1))


def test_a_fine_tuned_specialist_moves_its_body_on_its_own_classes_only(society):
    seen = []
    child = specialize(society, watching(seen), ["dog", "fox"], frozen=False)
    assert set(torch.cat([labels for _, labels in seen]).tolist()) == {1, 2}
    for key in ("0.weight", "1.running_mean"):
        assert not weights(society, child)[key].equal(weights(society, society.members[PARENT])[key])


@pytest.mark.filterwarnings("ignore:.*no better than chance")
def test_the_automatic_targets_are_the_classes_below_the_charts_accuracy(society):
    for name, bias in (("shy", [0, -9, -9, -9]), ("shier", [-9, 0, -9, 0])):
        net = Runner(society, {"base": network}).copy(society.members[PARENT])
        net[3].bias.data += torch.tensor(bias)
        society.add(name, net, val=loaders()[1])
    given = training(epochs=0, build={"shy": network, "shier": network})
    assert specialize(society, given, parent="shy").targets == [["dog"], ["fox"], ["owl"]]
    assert specialize(society, given, parent="shier").targets == [["cat"], ["fox"]]


@pytest.mark.parametrize(("balance", "share"), [(False, 0.25), (True, 0.5)])
def test_a_filter_sets_a_class_against_the_rest(society, balance, share):
    seen = []
    child = add_filter(society, watching(seen, epochs=4), ["owl"], balance=balance)
    assert child.targets == [["cat", "dog", "fox"], ["owl"]]
    assert (torch.cat([labels for _, labels in seen]) == 3).float().mean() == share
    assert society.evidence().accuracy(child.name) > 0.8


def test_a_migrant_trains_on_every_bad_input_and_is_better_on_the_bad_ones(society):
    evidence, seen = society.evidence().for_choosing(), []
    bad = bad_rows(evidence, 0.7)
    child = migrate(society, watching(seen, epochs=4, recipe=FAST), accuracy=0.7)
    logits = society.evidence().for_choosing().logits
    parents, childs = (
        (logits[name].argmax(1) == evidence.labels)[bad].float().mean() for name in (PARENT, child.name)
    )
    assert childs > parents + 0.03

    inputs, labels = rows(512, 0).tensors
    wrong = rerun(society, society.members[PARENT], inputs=inputs).argmax(1) != labels
    assert torch.isin(inputs[wrong, 0], torch.cat([batch[0][:, 0] for batch in seen])).all()
    assert (
        child.lineage.settings["rows"] == int(0.8 * 512) > child.lineage.settings["bad_rows"] >= wrong.sum()
    )


def test_repeated_migration_makes_a_line(society):
    last = migrate(society, training(epochs=1), times=2, name="far")
    assert (last.name, last.lineage.parents) == ("far", ["far-1"])
    assert society.members["far-1"].lineage.parents == [PARENT]


def test_a_marriage_trains_both_parents_copies_under_a_layer_without_bias(society):
    pair = specialize(society, training(), ["dog", "fox"], name="pair")
    child = marry(society, training(recipe=FAST), ["base", "pair"])
    own = weights(society, child)
    assert own["head.weight"].shape == (4, 6) and "head.bias" not in own
    assert not any(own[f"parents.{i}.0.weight"].equal(weights(society, pair)["0.weight"]) for i in (0, 1))
    assert society.evidence().accuracy(child.name) > society.evidence().accuracy(PARENT)
    assert child.lineage.parents == [PARENT, "pair"]
    torch.testing.assert_close(rerun(society, child), stored(society, child))

    grandchild = specialize(society, training(epochs=1), ["cat", "owl"], child.name)
    torch.testing.assert_close(rerun(society, grandchild), stored(society, grandchild))


def test_a_clone_starts_afresh_even_if_build_holds_the_trained_network(society):
    trained = Runner(society, {"base": network}).copy(society.members[PARENT])
    first, second = (
        weights(society, clone(society, training(epochs=0, seed=seed, build={"base": trained}), PARENT))
        for seed in (0, 1)
    )
    assert not first["1.running_mean"].any()
    assert not first["0.weight"].equal(second["0.weight"])
    child = clone(society, training(recipe=FAST))
    assert society.evidence().accuracy(child.name) > 0.7


def test_widening_keeps_the_function_and_the_new_units_learn(society):
    parent = society.members[PARENT]
    child = widen(society, training(epochs=None), factor=1.5)
    assert weights(society, child)["3.1.weight"].shape == (4, 72)
    torch.testing.assert_close(rerun(society, child), stored(society, parent))
    assert weights(society, fine_tune(society, training(), child.name))["3.1.weight"][:, 48:].any()


def test_scaling_multiplies_the_logits(society):
    child = scale(society, training(), factor=3)
    torch.testing.assert_close(rerun(society, child), 3 * stored(society, society.members[PARENT]))


def test_adversarial_training_resists_the_attack_better(society):
    inputs, labels = rows(2000, 7).tensors

    def attacked_loss(adversarial):
        child = fine_tune(
            society, training(epochs=5, recipe=FAST, keep="last"), PARENT, adversarial=adversarial
        )
        net, moved = Runner(society, {"base": network}).copy(child), inputs.clone().requires_grad_()
        functional.cross_entropy(net(moved), labels).backward()
        return functional.cross_entropy(net(inputs + 0.5 * moved.grad.sign()), labels)

    assert attacked_loss(0.5) < 0.8 * attacked_loss(0.0)


def test_emphasis_makes_a_class_be_named_more(society):
    plain, keen = (
        fine_tune(society, training(recipe=FAST, keep="last", emphasis=emphasis), PARENT)
        for emphasis in (None, {"fox": 10})
    )
    assert (stored(society, keen).argmax(1) == 2).sum() > 1.2 * (stored(society, plain).argmax(1) == 2).sum()


@pytest.mark.parametrize("keep", ["best", "coverage"])
def test_the_epoch_that_joins_is_the_best_by_what_is_asked(society, keep):
    epochs = []
    note = LambdaCallback(on_validation_end=lambda trainer, module: epochs.append(module.answers))
    noisy = {"lr": 0.3, "schedule": "constant"}
    child = fine_tune(
        society, training(epochs=5, recipe=noisy, keep=keep, trainer={**QUIET, "callbacks": [note]})
    )
    evidence = society.evidence()
    kept, targets = ~evidence.calibration, evidence.atlas.charts[PARENT]
    labels = evidence.labels[kept]
    good = [
        e[kept].argmax(1) == labels if keep == "best" else cover(e[kept], targets, labels, 4, 0.95)
        for e in epochs
    ]
    scores = [int(mask.sum()) for mask in good]
    assert scores[child.epoch] == max(scores) > min(scores)
    torch.testing.assert_close(rerun(society, child), epochs[child.epoch])


def test_the_same_call_again_does_nothing_and_a_used_name_is_refused(society):
    first = specialize(society, training(), ["cat", "dog"], name="pair")
    unnamed = fine_tune(society, training(recipe=FAST))
    assert specialize(society, training(), ["cat", "dog"], name="pair") == first
    assert fine_tune(society, training(recipe=FAST)) == unnamed and len(society) == 4
    with pytest.raises(LogifoldError, match="different member named 'pair'"):
        specialize(society, training(), ["cat", "fox"], name="pair")
    assert len(LogifoldModule(society, build={"base": network})(torch.zeros(3, 6))) == 3


def test_a_data_modules_hooks_apply_and_only_training_is_augmented(society):
    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.train, self.val = (
                TensorDataset(x / 8, y) for x, y in (part.dataset.tensors for part in loaders())
            )
            self.augmented = 0

        def train_dataloader(self):
            return DataLoader(self.train, 64, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.val, 256)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.augmented += len(batch[1]) * self.trainer.training
            return 8 * batch[0], batch[1]

    data = Data()
    child = specialize(
        society,
        Training(data, epochs=1, trainer=QUIET, build={"base": network}),
        ["cat", "dog"],
        frozen=False,
    )
    assert data.augmented == 256
    torch.testing.assert_close(rerun(society, child), stored(society, child))


def test_rows_that_the_loaders_sampler_holds_out_are_never_trained_on(society):
    seen, data = [], rows(512, 0)
    given = watching(seen)
    train = DataLoader(data, 64, sampler=SubsetRandomSampler(range(100, 300)))
    migrate(society, Training(train, given.val, trainer=given.trainer, build=given.build, epochs=1))
    assert torch.isin(torch.cat([inputs[:, 0] for inputs, _ in seen]), data.tensors[0][100:300, 0]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: specialize(s, training(), ["cat", "emu"]), "unknown class 'emu'"),
        (lambda s: specialize(s, training(), head="2"), "no linear or convolutional layer named '2'"),
        (lambda s: specialize(s, training(), head="0"), "has 4 outputs"),
        (lambda s: specialize(s, training(build=None)), "Pass build="),
        (lambda s: specialize(s, training(val=rows(601, 2))), "does not line up"),
        (lambda s: migrate(s, training(), "nobody"), "no committee, member or run named 'nobody'"),
        (lambda s: migrate(s, training(), accuracy=95), "a fraction"),
        (lambda s: marry(s, training(), ["base"]), "2 to 64 parents"),
        (lambda s: widen(s, training(), factor=1), "above 1"),
        (lambda s: clone(s, training(recipe={"rate": 1})), "no 'rate'"),
        (lambda s: clone(s, training(recipe={"lr": 1e30, "optimizer": "sgd"})), "diverged"),
        (lambda s: Training(loaders()[0], loaders()[0]), "reshuffles"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(society, call, message):
    with pytest.raises(LogifoldError, match=message):
        call(society)
    assert len(society) == 2
