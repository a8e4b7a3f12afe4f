"""A rule's graphs alone, on logits, where no network has to be traced."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch

from logifold import Glued, Refined, Rule, Vote
from logifold.deploy import runner
from logifold.deploy.graphs import Graphs
from logifold.deploy.rules import trace_rule
from logifold.voting.evidence import Evidence, mark_calibration
from logifold.voting.order import Order
from logifold.voting.routing import tracing
from logifold.voting.targets import Atlas
from tests.deploy.helpers import HALVES, THIN, pool
from tests.voting.test_refined import random_pool
from tests.voting.toy_rule import Champion


def tensors_of(vote):
    return {key: value for key, value in vars(vote).items() if isinstance(value, torch.Tensor)}


def coarse():
    return Glued(per_class=True), pool({"fine": (THIN, 1.5), "halves": (HALVES, 2.5)}, 900, 0), 0.7


def scarce():
    """The stronger chart never learnt a class of which there is no row."""
    evidence = pool({"blind": (THIN, 2.5), "seeing": (THIN, 1.5)}, 900, 0)
    evidence.logits["blind"][:, 5] -= 30
    return Glued(), evidence.rows(evidence.labels != 5), 0.8


def many_classes():
    labels = torch.arange(1400) % 70
    logits = 4 * torch.eye(70)[labels] + torch.randn(1400, 70)
    atlas = Atlas(tuple(range(70)), {"reversed": tuple((69 - output,) for output in range(70))})
    return Glued(), Evidence(atlas, {"reversed": logits.flip(1)}, labels, mark_calibration(1400)), None


class Stacker(Rule):
    """Its fit lies in a layer's parameters."""

    def learn(self, evidence):
        self.layer = torch.nn.Linear(8, 6)

    def forward(self, logits):
        probabilities = self.layer(torch.cat(list(logits.values()), dim=1)).softmax(1)
        confidence, prediction = probabilities.max(1)
        return Vote(prediction, confidence, confidence > 0.5, probabilities)


def with_parameters():
    return Stacker(), coarse()[1], None


def no_voter():
    evidence = pool({"contrary": (THIN, 2.0)}, 900, 0)
    evidence.logits["contrary"].neg_()
    return Glued(metric="accuracy"), evidence, None


def refined():
    return Refined(), pool({"halves": (HALVES, 2.0), "left": (THIN[:3], 2.5)}, 900, 0), None


@pytest.mark.parametrize("format", ["torch", "onnx"])
@pytest.mark.parametrize("case", [coarse, scarce, many_classes, with_parameters, no_voter, refined])
def test_a_graph_gives_every_field_of_the_vote_on_any_number_of_rows(tmp_path, case, format):
    pytest.importorskip("onnxscript" if format == "onnx" else "torch")
    rule, evidence, accuracy = case()
    rule.fit(evidence, accuracy)
    assert case is not scarce or rule.vetoed.tolist() == [False] * 5 + [True]
    assert case is not no_voter or not rule.voters
    graphs = Graphs(format)
    plan = trace_rule(rule, graphs)
    (tmp_path / plan["vote"]).write_bytes(graphs.files[plan["vote"]])
    graph = runner._load(tmp_path, {plan["vote"]}, "cpu", {})[plan["vote"]]
    for n_rows in (1, 3, 700):
        # Noise makes every class an answer, the scarce one too.
        logits = {name: x[:n_rows] + 3 * torch.randn_like(x[:n_rows]) for name, x in evidence.logits.items()}
        answers = graph([logits[stage["member"]].numpy() for stage in plan["stages"]])
        expected = tensors_of(rule.vote(logits))
        assert list(plan["answers"]) == list(expected)
        for found, (field, wanted) in zip(answers, expected.items(), strict=True):
            assert np.allclose(found, wanted, atol=1e-5), field


def test_only_the_charts_that_a_rule_reads_are_shipped():
    rule = Champion().fit(pool({"weak": (THIN, 1.0), "strong": (THIN, 3.0)}, 300, 0))
    assert trace_rule(rule, Graphs("torch"))["stages"] == [{"member": "strong"}]


@pytest.mark.parametrize("accuracy", [None, 0.8])
@pytest.mark.parametrize("kind", [Refined, Order])
def test_taking_every_row_through_every_step_changes_no_answer(kind, accuracy):
    for seed in range(20):
        evidence = random_pool(seed)
        rule = kind().fit(evidence, accuracy)
        routed = rule.vote(evidence.logits)
        with tracing():
            whole = rule.vote(evidence.logits)
        torch.testing.assert_close(tensors_of(whole), tensors_of(routed))


def test_the_runner_does_no_arithmetic_on_arrays():
    nodes = list(ast.walk(ast.parse(Path(runner.__file__).read_text("utf-8"))))
    used = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "np"
    }
    moving = {"arange", "array", "asarray", "flatnonzero", "repeat", "stack", "zeros"}
    assert used - moving == {"array_equal", "dtype", "float32", "isfinite", "ndarray"}
    assert not [node for node in nodes if isinstance(node, ast.Mult | ast.MatMult | ast.Pow | ast.Sub)]
