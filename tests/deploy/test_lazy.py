"""Lazy voting gives the eager answers, and runs less."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import LogifoldError, LogifoldModule, Refined, Society
from logifold.deploy import compress
from logifold.members.chunk import Chunk, Voters
from logifold.members.runner import Runner
from tests.deploy.helpers import (
    CLASSES,
    HALVES,
    THIN,
    all_outputs,
    count_rows_run,
    counting_ask,
    images,
    pool,
    reader,
    society_with_networks,
)
from tests.helpers import trainer
from tests.voting.refined_helpers import random_pool

INPUTS, LABELS = images(500, 1)
VAL = DataLoader(TensorDataset(*images(100, 0)), 100)
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def society(tmp_path_factory):
    society = society_with_networks(tmp_path_factory.mktemp("society"))
    compress(society, costs={"filter": 1, "general": 1, "left": 3, "right": 3}, loss=0.02)
    return society


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("accuracy", [None, 0.8])
def test_the_lazy_refined_vote_is_the_eager_one_exactly(seed, accuracy):
    evidence = random_pool(seed)
    rule = Refined().fit(evidence, accuracy)
    eager, lazy = rule.vote(evidence.logits), rule.vote_lazily(counting_ask(evidence.logits)[0], 120)
    for field in ("prediction", "confidence", "accepted", "probabilities"):
        assert torch.equal(getattr(lazy, field), getattr(eager, field))


def test_the_lazy_refined_vote_asks_a_specialist_only_about_its_node():
    charts = {"filter": (HALVES, 4.0), "left": (THIN[:3], 2.0), "right": (THIN[3:], 2.0)}
    evidence = pool(charts, 400, 0)
    ask, asked = counting_ask(evidence.logits)
    Refined().fit(evidence).vote_lazily(ask, 400)
    left = int((evidence.logits["filter"].argmax(1) == 0).sum())
    assert asked == {"filter": 400, "left": left, "right": 400 - left}


@pytest.mark.parametrize(("rule", "committee"), [("glued", "fast"), ("refined", None)])
def test_every_way_of_running_gives_the_same_answers(society, rule, committee):
    expected = society.vote(all_outputs(society, INPUTS), rule, 0.9, committee)
    module = LogifoldModule(society, rule, 0.9, committee)
    trainer().test(module, DataLoader(TensorDataset(INPUTS, LABELS), 64), verbose=False)
    predicted = module.gather(trainer().predict(module, DataLoader(INPUTS, 64)))
    for vote in (module(INPUTS), module.evaluation.vote, predicted):
        assert vote.names == expected.names
        assert torch.equal(vote.accepted, expected.accepted)
        assert torch.allclose(vote.probabilities, expected.probabilities, atol=1e-4)
    assert module(INPUTS[:1]).names == expected.names[:1]


def test_a_cascade_runs_each_body_only_where_some_stage_needs_it(society, monkeypatch):
    module = LogifoldModule(society, committee="fast")
    spoke = module.reasons(INPUTS)
    asked = dict(zip(spoke.atlas.charts, (spoke.weight > 0).T, strict=True))
    sizes = count_rows_run(monkeypatch)
    module(INPUTS)
    needed = int((asked["left"] | asked["right"]).sum())
    assert sum(sizes.pop("left") + sizes.pop("right")) == needed < 450
    assert sum(map(sum, sizes.values())) == 500


@pytest.mark.parametrize(("room", "runs"), [(2**28, 2), (0, 4)])
def test_features_are_kept_only_within_a_bound(society, monkeypatch, room, runs):
    networks, expected = Runner(society), all_outputs(society, INPUTS)
    members = {name: society.members[name] for name in ("filter", "left", "general", "right")}
    chunk = Chunk(Voters(networks, members), [INPUTS])
    monkeypatch.setattr("logifold.members.chunk.FEATURE_BYTES", room)
    sizes = count_rows_run(monkeypatch)
    torch.testing.assert_close(chunk.logits(CPU), expected)
    assert len(sizes) == runs


def test_routed_rows_are_gathered_into_full_batches(society, monkeypatch):
    networks, rows = Runner(society), torch.arange(0, 500, 3)
    expected = networks.logits(society.members["left"], [INPUTS[rows]])
    sizes = count_rows_run(monkeypatch)
    chunk = Chunk(Voters(networks, {"left": society.members["left"]}), INPUTS.split(64))
    assert torch.allclose(chunk.answer(lambda ask: ask("left", rows), CPU), expected, atol=1e-5)
    assert sizes == {"left": [64, 64, 39]}


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 6, _weight=3 * torch.eye(6))

    def forward(self, tokens):
        return self.table(tokens).sum(1)


@pytest.mark.parametrize(("lengths", "expected"), [((3, 3), [4]), ((3, 5), [2, 2])])
def test_dict_batches_are_joined_only_if_padded_alike(tmp_path, monkeypatch, lengths, expected):
    society, labels = Society(tmp_path, CLASSES), torch.arange(6)
    society.add("words", Words(), val=[{"tokens": labels[:, None], "labels": labels}])
    batches = [{"tokens": labels[n : n + 4, None].repeat(1, length)} for n, length in enumerate(lengths)]
    sizes = count_rows_run(monkeypatch)
    chunk = Chunk(Voters(Runner(society, {"words": Words}), society.members), batches)
    assert chunk.answer(lambda ask: ask("words", torch.tensor([0, 2, 5, 7])), CPU).argmax(1).tolist() == [
        0,
        2,
        2,
        4,
    ]
    assert sizes == {"words": expected}


class Epoch(nn.Module):
    """A user's network, whose outputs may go through more after its last linear layer."""

    def __init__(self, after, scale=1.0):
        super().__init__()
        self.net, self.after = reader([2, 3], THIN), after
        self.net.head.weight.data *= scale

    def forward(self, inputs):
        return self.after(self.net(inputs))


@pytest.mark.parametrize(
    ("after", "shared"), [(lambda x: x, True), (lambda x: 2 * x, False), (lambda x: x.mul_(2), False)]
)
def test_epochs_of_a_frozen_body_share_it_unless_more_follows_the_head(tmp_path, after, shared):
    society = Society(tmp_path, CLASSES)
    for n in (1, 2):
        society.add(f"epoch{n}", Epoch(after, n), val=VAL)
    voters = Voters(Runner(society, dict.fromkeys(society.members, Epoch(after))), society.members)
    assert len(voters.shares(INPUTS)) == 2 * shared
    logits = Chunk(voters, INPUTS.split(200)).logits(CPU)
    assert torch.allclose(logits["epoch2"], Epoch(after, 2)(INPUTS), atol=1e-5)


def test_equal_weights_that_compute_something_else_are_not_shared(tmp_path):
    society, mirrored = Society(tmp_path, CLASSES), reader([2, 3], THIN)
    mirrored.mirror = True
    society.add("plain", reader([2, 3], THIN), val=VAL)
    society.add("mirrored", mirrored, val=VAL)
    society.add("scaled", reader([2, 3], THIN), val=VAL, transform=lambda inputs: 2 * inputs)
    assert not Runner(society).shares(society.members, INPUTS)


def test_a_cascade_refuses_nan(society):
    with pytest.raises(LogifoldError, match="NaN"):
        LogifoldModule(society, committee="fast")(INPUTS * torch.nan)


@pytest.mark.parametrize("seed", range(16))
def test_walking_only_the_promising_levels_changes_no_answer(monkeypatch, seed):
    evidence = random_pool(seed, rows=300)
    rule = Refined().fit(evidence)
    every_level = rule.vote_lazily(counting_ask(evidence.logits)[0], 300)
    monkeypatch.setattr("logifold.voting.refined.rule.SHORTCUT_FROM", 0)
    # The rows that fall short of their best cell are then walked again in several parts.
    monkeypatch.setattr("logifold.voting.refined.rule.CHUNK_VALUES", 20 * rule.values_per_row())
    vote = rule.vote(evidence.logits)
    for field in ("prediction", "confidence", "accepted", "probabilities"):
        assert torch.equal(getattr(vote, field), getattr(every_level, field))
