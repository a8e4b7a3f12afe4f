import csv
import json
import shutil

import pytest

from logifold import Harvest, Society, __version__
from logifold.cli import main
from logifold.cli.commands.run import Settings
from logifold.cli.settings import read_config, read_settings
from logifold.cli.vote_settings import VoteSettings
from logifold.data.load import load_data
from logifold.data.settings import DataSettings
from tests.helpers import python

QUICK = ["trainer.max_epochs=2", "data.max_train=300", "trainer.enable_progress_bar=false"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert main(["run", "quickstart", f"out={out}", *QUICK]) == 0
    return out


def predictions(out):
    with (out / "predictions.csv").open() as file:
        return list(csv.DictReader(file))


def test_run_writes_the_results(run):
    report, rows = json.loads((run / "report.json").read_text()), predictions(run)
    assert (report["n_test"], report["n_charts"]) == (359, 8)
    assert set(report["accuracy"]) == {"glued", "refined", "best_chart", "average", "majority"}
    assert list(rows[0]) == ["row", "prediction", "confidence", "accepted"]
    assert [row["row"] for row in rows] == load_data(DataSettings(name="digits", val=0.25)).test.sample_ids
    assert {row["accepted"] for row in rows} == {"true"}
    assert report["accuracy"]["glued"] > 0.8


def test_the_resolved_config_runs_again_and_trains_nothing_twice(run):
    before = Society(run / "society").members
    assert main(["run", str(run / "config.yaml")]) == 0
    assert Society(run / "society").members == before


def test_evaluate_finds_the_runs_data_after_a_move(run, tmp_path):
    moved = shutil.copytree(run / "society", tmp_path / "moved")
    assert main(["evaluate", str(moved), f"out={tmp_path}"]) == 0
    assert [row["prediction"] for row in predictions(tmp_path)] == [
        row["prediction"] for row in predictions(run)
    ]
    assert (
        main(["evaluate", str(moved), f"out={tmp_path}", "data=digits", "data.max_test=50", "rule=refined"])
        == 0
    )
    assert len(predictions(tmp_path)) == 50


@pytest.mark.parametrize("stop_after", ["general/epoch-000", "filter/epoch-001"])
def test_an_interrupted_run_resumes_with_each_epoch_once(run, tmp_path, monkeypatch, stop_after):
    def interrupt(self, trainer, module):
        if stop_after in self.society.members:
            raise InterruptedError

    with monkeypatch.context() as patch:
        patch.setattr(Harvest, "on_validation_end", interrupt)
        assert main(["run", "quickstart", f"out={tmp_path}", *QUICK]) == 2
    assert list(Society(tmp_path / "society").members)[-1] == stop_after
    assert main(["run", "quickstart", f"out={tmp_path}", *QUICK]) == 0
    assert list(Society(tmp_path / "society").members) == list(Society(run / "society").members)


@pytest.mark.long
def test_devices_is_all_that_ddp_takes(tmp_path):
    cpu = ["trainer.accelerator=cpu"]
    python("-m", "logifold", "run", "quickstart", "out=two", "trainer.devices=2", *cpu, *QUICK, cwd=tmp_path)
    assert len(Society(tmp_path / "two" / "society")) == 8
    assert main(["evaluate", str(tmp_path / "two" / "society"), f"out={tmp_path}", *cpu]) == 0
    alone, two = predictions(tmp_path), predictions(tmp_path / "two")
    assert [row["prediction"] for row in alone] == [row["prediction"] for row in two]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rum"], "Did you mean 'run'"),
        (["run"], "CONFIG is missing"),
        (["run", "nothing"], "no config 'nothing'"),
        (["run", "quickstart", "rul=refined"], "Did you mean 'rule'"),
        (["run", "quickstart", "rule=best"], "no rule 'best'"),
        (["run", "quickstart", "refined"], "key=value"),
        (["run", "quickstart", "--out=x"], "key=value"),
        (["run", "quickstart", "seed=one"], "'seed'"),
        (["run", "quickstart", "accuracy=99"], "fraction"),
        (["run", "quickstart", "logger=wand"], "Did you mean 'wandb'"),
        (["run", "quickstart", "data.nam=x"], "data.nam"),
        (["run", "quickstart", "data.name=nowhere.npz"], "nowhere.npz"),
        (["run", "quickstart", "trainer.device=2"], "Did you mean 'devices'"),
        (["run", "quickstart", "trainer.precision=12"], "recision"),
        (["run", "quickstart", "trainer.max_epochs=0"], "one epoch"),
        (["run", "quickstart", "network.name=huge"], "no network 'huge'"),
        (["run", "quickstart", "charts.round.targets=[010,3]"], "in quotes"),
        (["run", "quickstart", "charts.round.targets=[cat,dog]"], "unknown class"),
        (["run", "quickstart", "charts.round.recipe.rate=1"], "rate"),
        (["run", "quickstart", "data.parts=[{"], "Wrong setting"),
        (["evaluate", "nowhere"], "no society at nowhere"),
        (["vote", "nothing.yaml"], "nothing.yaml"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["010", "run #1", "${seed}", "a\\${b}", "no", "[x", "a=b"])
def test_text_settings_stay_as_typed(text):
    assert read_settings(VoteSettings, [f"out={text}"]).out == text


@pytest.mark.parametrize("name", ["quickstart", "fashion_mnist", "cifar10"])
def test_shipped_configs_are_valid(name):
    assert read_settings(Settings, [], read_config(name)).charts


def test_help_needs_no_torch():
    script = """
import sys
from logifold.cli import COMMANDS, main
assert main(["--help"]) == 0
for command in COMMANDS:
    assert main([command, "--help"]) == 0
assert "torch" not in sys.modules
"""
    assert "data.batch_size=128" in python("-c", script).stdout


def test_vote_keeps_names_as_text_and_needs_no_lightning(tmp_path):
    names = ["=1+1", "a,b", "靴"]
    (tmp_path / "labels.csv").write_text("0\n1\n2\n" * 9)
    (tmp_path / "outputs.csv").write_text("5.5,0,0\n0,5.5,0\n0,0,5.5\n" * 9)
    chart = {"name": "[bold]", "kind": "logits", "val": "outputs.csv", "test": "outputs.csv"}
    manifest = {"classes": names, "header": False, "labels": {"val": "labels.csv"}, "charts": [chart]}
    (tmp_path / "pool.yaml").write_text(json.dumps(manifest))
    script = "import sys; from logifold.cli import main; assert not main(['vote', 'pool.yaml', 'out=.'])"
    python("-c", f"{script}; assert 'lightning' not in sys.modules", cwd=tmp_path)
    assert [row["prediction"] for row in predictions(tmp_path)[:3]] == ["'=1+1", "a,b", "靴"]
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["classes"] == names
    assert "accuracy" not in report


def test_the_version_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from logifold.cli import main; main(['--version'])"
    assert python("-c", script).stdout == f"{__version__}\n"


@pytest.mark.long
def test_finetune_ends_with_the_closing_line(tmp_path, capsys):
    pytest.importorskip("timm", reason="needs logifold[timm]")
    assert main(["finetune", "digits", "rows=320", "epochs=2", "size=32", f"out={tmp_path}"]) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert all(words in last for words in ("best checkpoint", "one-pass vote", "and its heads", "whole vote"))
    assert "finetune/start-means" in Society(tmp_path).members
