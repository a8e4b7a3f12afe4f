"""Real DDP processes, on validation and test sets that neither 2 nor 3 divides."""

from pathlib import Path

import pytest
import torch

from logifold import LogifoldModule, Society
from logifold.members.runner import Runner
from tests.helpers import blobs, loader, network, python, trainer

SCRIPT = Path(__file__).with_name("ddp_script.py")
BUILD = dict.fromkeys(["coarse", "pair", "legacy"], lambda: network(2))
FIRST_RUN = ["coarse/epoch-000", "coarse/epoch-001", "pair/epoch-000", "legacy"]


def check_against_one_process(folder, ranks):
    society, (inputs, labels) = Society(folder / "society"), blobs(121, 1).tensors
    evidence, networks = society.evidence(), Runner(society, BUILD)
    assert torch.equal(evidence.labels, labels)
    for name, member in society.members.items():
        assert torch.allclose(evidence.logits[name], networks.logits(member, [inputs]), atol=1e-5), name
    shares = [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(ranks)]
    for rule in ("glued", "refined"):
        module = LogifoldModule(society, rule, build=BUILD)
        (alone,) = trainer().test(module, loader(101, 2), verbose=False)
        for metrics, tested, predicted in (share[rule] for share in shares):
            # Ranks batch the rows differently, which moves the last bit of a probability.
            assert metrics == pytest.approx(alone, rel=1e-6, abs=0)
            for vote in (tested, predicted):
                assert torch.equal(vote.prediction, module.evaluation.vote.prediction)
                assert torch.allclose(vote.probabilities, module.evaluation.vote.probabilities, atol=1e-5)
    last = [name for name in society.members if name.startswith("coarse")][-1]
    for share in shares:
        assert share["val/accuracy"] == pytest.approx(evidence.accuracy(last))
        assert "partial" in share["refusal"]
    return society


@pytest.mark.long
def test_two_ranks_twice_in_a_row(tmp_path):
    python(SCRIPT, tmp_path, 2, cwd=tmp_path)
    first = check_against_one_process(tmp_path, 2).members
    assert list(first) == FIRST_RUN
    python(SCRIPT, tmp_path, 2, cwd=tmp_path)
    society = check_against_one_process(tmp_path, 2)
    assert list(society.members)[4:] == ["coarse.2/epoch-000", "coarse.2/epoch-001", "pair.2/epoch-000"]
    assert {name: society.members[name] for name in first} == first
    assert society.check() == []


def test_three_ranks(tmp_path):
    python(SCRIPT, tmp_path, 3, cwd=tmp_path)
    assert list(check_against_one_process(tmp_path, 3).members) == FIRST_RUN
