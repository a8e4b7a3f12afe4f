from collections import Counter

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from logifold import LogifoldError, LogifoldModule, Society
from logifold.members.runner import Runner
from logifold.society.storage.tensors import TensorStore
from tests.helpers import CLASSES, blobs, chart, loader, network, only_epochs, trained_society, trainer

INPUTS, LABELS = blobs(101, 2).tensors


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return trained_society(tmp_path_factory.mktemp("society"))


@pytest.mark.parametrize("rule", ["glued", "refined"])
@pytest.mark.parametrize("accuracy", [None, 0.8])
def test_every_way_of_voting_agrees(trained, rule, accuracy):
    society, build = trained
    networks = Runner(society, build)
    outputs = {name: networks.copy(member)(INPUTS) for name, member in society.members.items()}
    expected = society.vote(outputs, rule, accuracy)
    module = LogifoldModule(society, rule, accuracy, build=build)
    (metrics,) = trainer().test(module, loader(101, 2), verbose=False)
    predicted = module.gather(trainer().predict(module, DataLoader(INPUTS, 16)))
    for vote in (module(INPUTS), module.evaluation.vote, predicted):
        assert vote.names == expected.names
        assert torch.equal(vote.accepted, expected.accepted)
        assert torch.allclose(vote.probabilities, expected.probabilities, atol=1e-4)
    assert metrics["test/accuracy"] == pytest.approx((expected.prediction == LABELS).float().mean())
    assert metrics["test/accuracy"] > 0.75
    assert {"test/accuracy_average", "test/accuracy_best_chart", "test/coverage"} < set(metrics)


def test_a_batchs_vote_can_be_read_at_once(trained):
    module = LogifoldModule(trained[0], "refined", build=trained[1])
    batches = trainer().predict(module, loader(101, 2))
    assert torch.equal(batches[1].prediction, module(INPUTS[16:32]).prediction)


def test_weights_are_not_read_again_for_each_batch(trained, monkeypatch):
    society, build = trained
    reads, get = Counter(), TensorStore.get
    module = LogifoldModule(society, build=build)
    module(INPUTS)
    monkeypatch.setattr(
        TensorStore, "get", lambda self, wanted: reads.update(wanted.values()) or get(self, wanted)
    )
    weights = [member.weights["0.weight"] for member in society.members.values()]
    module(INPUTS)
    assert not any(reads[reference] for reference in weights)
    trainer().test(
        LogifoldModule(society, build=build, memory=0), loader(101, 2, batch_size=4), verbose=False
    )
    # Once for the proof, and once for all the batches.
    assert {reads[reference] for reference in weights} == {2}


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_the_trainers_precision_does_not_reach_the_rule(trained, precision):
    module = LogifoldModule(trained[0], "refined", build=trained[1])
    exact = module(INPUTS)
    trainer(precision=precision).validate(module, loader(101, 2), verbose=False)
    assert (module.evaluation.vote.prediction == exact.prediction).float().mean() > 0.95
    assert module.evaluation.methods.rule.history.dtype == torch.float64


def test_a_missing_or_wrong_build_is_named(trained):
    society, build = trained
    with pytest.raises(LogifoldError, match=r"build=\{'general'"):
        LogifoldModule(society)(INPUTS)
    for wrong in (network(5), torch.nn.Linear(6, 3)):
        with pytest.warns(UserWarning, match="general/epoch-002': it does not fit"):
            LogifoldModule(society, build=build | {"general": wrong})(INPUTS)


def test_the_callers_network_is_left_alone(trained):
    society, build = trained
    own = network(seed=9)
    before = {key: value.clone() for key, value in own.state_dict().items()}
    LogifoldModule(society, build=build | {"general": own})(INPUTS)
    torch.testing.assert_close(own.state_dict(), before, rtol=0, atol=0)
    assert own.training


def test_shuffled_predictions_are_refused(trained):
    with pytest.raises(LogifoldError, match="shuffle=False"):
        trainer().predict(LogifoldModule(trained[0], build=trained[1]), loader(101, 2, shuffle=True))


def test_it_follows_the_society_and_leaves_out_members_without_weights(tmp_path):
    society, first = Society(tmp_path, CLASSES), chart()
    trainer(only_epochs(society, "run"), max_epochs=1).fit(first, loader(192, 0), loader(121, 1))
    module = LogifoldModule(society, "refined", build={"run": network, "later": network})
    assert len(module.reasons(INPUTS).atlas.charts) == 1
    society.add("later", first, val=loader(121, 1))
    inputs, labels = blobs(121, 1).tensors
    society.add("saved", inputs[:, :3], kind="logits", val=labels)
    with pytest.warns(UserWarning, match="'saved': it has outputs but no weights"):
        assert list(module.reasons(INPUTS).atlas.charts) == ["run/epoch-000", "later"]


def test_a_member_that_is_pruned_during_a_pass_still_answers(tmp_path):
    society, build = trained_society(tmp_path)
    module = LogifoldModule(society, "refined", build=build, memory=0)
    expected = LogifoldModule(society, "refined", build=build)(INPUTS)
    prune = LambdaCallback(on_test_epoch_start=lambda *_: Society(tmp_path).remove(["general", "pair"]))
    trainer(prune).test(module, loader(101, 2), verbose=False)
    assert len(society) == 3
    assert module.evaluation.vote.names == expected.names


def test_a_members_own_preprocessing_is_never_skipped(tmp_path):
    def turn(inputs):
        return inputs[:, [2, 1, 0]]

    society = Society(tmp_path, CLASSES)
    society.add("turned", torch.nn.Identity(), CLASSES[::-1], val=loader(121, 1), transform=turn)
    expected = INPUTS[:, :3].argmax(1)
    for opened, made in ((society, torch.nn.Identity), (Society(tmp_path), (torch.nn.Identity, turn))):
        assert torch.equal(
            LogifoldModule(opened, "refined", build={"turned": made})(INPUTS).prediction, expected
        )
    with pytest.raises(LogifoldError, match=r"\(module, transform\)"):
        LogifoldModule(Society(tmp_path), build={"turned": torch.nn.Identity})(INPUTS)


def test_a_request_reads_no_file_and_loads_no_weights(tmp_path, monkeypatch):
    society, build = trained_society(tmp_path)
    module, inputs = LogifoldModule(society, "refined", build=build), blobs(50, 2).tensors[0]
    expected = LogifoldModule(society, "refined", build=build, memory=0)(inputs)
    monkeypatch.setattr("time.monotonic", lambda: 7.0)
    module(inputs)
    with monkeypatch.context() as patch:
        for name in ("os.stat", "os.scandir", "logifold.models.state.Shell.load"):
            patch.setattr(name, None)
        vote = module(inputs)
    assert torch.equal(vote.probabilities, expected.probabilities)
    # A change that this process makes shows at once, however little time has passed.
    Society(tmp_path).set_active(["pair"], False)
    assert not any(name.startswith("pair") for name in module.reasons(inputs).atlas.charts)


def test_resident_voters_share_their_frozen_layers(tmp_path):
    module = chart()
    module.net[0].requires_grad_(False)
    trainer(only_epochs(tmp_path, "run")).fit(module, loader(64, 0), loader(121, 1))
    society = Society(tmp_path)
    networks = Runner(society, {"run": network}).networks
    with torch.inference_mode():
        first, second, third = (networks.load(member.body, keep=True) for member in society.members.values())
    assert first[0].weight.data_ptr() == second[0].weight.data_ptr() == third[0].weight.data_ptr()
    assert first[3].weight.equal(society.state_dict("run/epoch-000")["3.weight"])
    assert not first[3].weight.equal(second[3].weight)
