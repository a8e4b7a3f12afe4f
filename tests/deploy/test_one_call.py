"""`export` with no committee named: whom it takes, what it says, and how much it stores."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import LogifoldError, LogifoldModule, Society
from logifold.deploy import export
from logifold.deploy.compression import Aim, _fewest_passes, find_cascade
from logifold.deploy.runner import Committee
from logifold.voting.cascade.stage import Stage
from logifold.voting.cascade.trials import Cost, Option
from logifold.voting.goal import Goal
from tests.deploy.helpers import CLASSES, THIN, images, pool, reader, society_of

INPUTS = images(64, 1)[0]
VAL = DataLoader(TensorDataset(*images(1200, 0)), 600)


@pytest.mark.parametrize(("strength", "is_taken"), [(0.4, False), (2.0, True)])
def test_a_further_member_is_taken_only_for_a_gain_beyond_noise(tmp_path, strength, is_taken):
    society = society_of(tmp_path, pool({"first": (THIN, 2.0), "second": (THIN, strength)}, 1000, 0))
    given = {"committee": None, "build": None, "device": "cpu", "costs": {"first": 1, "second": 1}}

    def members(is_sparing):
        return len(find_cascade(society, None, "any", Aim(), "glued", is_sparing=is_sparing, **given)[1])

    assert members(is_sparing=False) == 2
    assert members(is_sparing=True) == 1 + is_taken


def test_it_ships_the_members_of_now_and_compares_with_what_it_replaces(tmp_path, capsys):
    society = Society(tmp_path / "society", CLASSES)
    out = tmp_path / "out"
    society.add("old", reader([2], THIN), val=VAL)
    export(society, INPUTS, out)
    assert "replaces" not in capsys.readouterr().out

    society.add("new", reader([0, 1, 2, 3], THIN), val=VAL)
    answers = Committee(export(society, INPUTS, out, accuracy=0.95))(INPUTS)
    vote = LogifoldModule(society, accuracy=0.95, committee="exported")(INPUTS)
    assert society.committees == {"exported": ["new"]}
    assert answers["accepted"].tolist() == vote.accepted.tolist()
    evidence = society.evidence()
    before = evidence.rows(evidence.calibration).accuracy("old")
    assert f"replaces has accuracy {before:.2%}. The gain is beyond noise." in capsys.readouterr().out

    with pytest.warns(UserWarning, match="is worse.*loss is beyond noise"):
        export(society, INPUTS, out, ["old"])
    society.remove(["old"])
    export(society, INPUTS, out, ["new"])
    assert "cannot be compared, since the society no longer has 'old'" in capsys.readouterr().out

    society.save_committee("exported", ["new"])
    with pytest.raises(LogifoldError, match="would replace yours"):
        export(society, INPUTS, out)


def on_frozen_layer(lines):
    """Its frozen part takes 1.9 MB, and is the same for any lines. It is no body that could run once."""
    torch.manual_seed(0)
    frozen = nn.Sequential(nn.Linear(24, 10_000), nn.Tanh(), nn.Linear(10_000, 24))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = frozen
            self.own = reader(lines, THIN)

        def forward(self, pixels):
            return self.own(pixels) + self.frozen(pixels.flatten(1))[:, :6] / 10

    return Net()


@pytest.mark.parametrize("format", ["torch", pytest.param("onnx", marks=pytest.mark.long)])
def test_each_tensor_is_stored_once(tmp_path, format):
    pytest.importorskip("onnxscript" if format == "onnx" else "torch")
    society = Society(tmp_path / "society", CLASSES)
    build = {"top": on_frozen_layer([0, 1]), "bottom": on_frozen_layer([2, 3])}
    for name, network in build.items():
        society.add(name, network, val=VAL)
    folder = export(society, INPUTS, tmp_path / "out", format=format, build=build)
    assert len(list(folder.glob("network-*"))) == 2
    one = sum(weight.nbytes for weight in build["top"].parameters())
    assert one < sum(path.stat().st_size for path in folder.iterdir()) < 1.3 * one
    vote = LogifoldModule(society, committee="exported", build=build)(INPUTS)
    assert np.allclose(Committee(folder)(INPUTS)["probabilities"], vote.probabilities, atol=1e-4)


@pytest.mark.parametrize(("body", "shipped"), [("shared", ("net", "head")), (None, ("net",))])
def test_a_gain_within_noise_is_shipped_only_if_it_costs_no_pass(body, shipped):
    sample = pool({"net": (THIN, 2.0)}, 100, 0)
    stages = [Stage(name, 0.0, ()) for name in ("net", "head")]
    options = [Option(tuple(stages[:size]), (1.0,) * size, size, 0.1 / size) for size in (1, 2)]
    costs = {"net": Cost(1.0, body=body), "head": Cost(1.0, body=body)}

    def answers(option):
        return sample.labels.where(torch.arange(100) >= 3 - len(option.order), (sample.labels + 1) % 6)

    assert _fewest_passes(options, costs, answers, Goal(), sample).order == shipped
