import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from logifold import Society
from logifold.cli import main
from logifold.members import networks
from tests.cli.helpers import CONFIG
from tests.helpers import ROOT

STEPS = """
grow:
  - {operation: specialize, name: pair, targets: ["3", "8"], epochs: 1}
  - {operation: filter, targets: ["0"], epochs: 1, balance: true, training: {rows: 200}}
  - {operation: marry, name: couple, members: [first, pair], epochs: 1}
  - {operation: committee, name: fine, fine: true}
  - {operation: remove, members: [first/epoch-000]}
"""


def run(folder, text, *settings):
    (folder / "config.yaml").write_text(text)
    return main(["run", str(folder / "config.yaml"), f"out={folder / 'run'}", *settings])


@pytest.fixture(scope="module")
def _grown(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grown")
    assert run(folder, CONFIG + STEPS) == 0
    return folder / "run"


@pytest.fixture
def path(_grown, tmp_path):
    return str(shutil.copytree(_grown, tmp_path / "run") / "society")


def test_a_configs_steps_are_taken_in_order_and_once(path, tmp_path):
    society = Society(path)
    members = society.members
    assert list(members) == ["first/epoch-001", "pair", "filter-2", "couple"]
    assert society.committees == {"fine": ["first/epoch-001", "pair", "couple"]}
    assert members["filter-2"].lineage.settings["rows"] == 200
    # The resolved config repeats nothing: the removal would fail a second time.
    resolved = (tmp_path / "run/config.yaml").read_text()
    assert run(tmp_path, resolved) == 0 and society.members == members
    assert run(tmp_path, CONFIG + STEPS + "  - {operation: scale, parent: pair}") == 0
    assert list(society.members) == [*members, "scale-6"]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("{operation: specialise}", "Did you mean 'specialize'"),
        ("{name: x}", "operation"),
        ("{operation: migrate, frozen: false}", "migrate takes no 'frozen'"),
        ("{operation: migrate, parent: frist}", "Did you mean 'first'"),
        ("{operation: specialize, targets: [3, 8]}", "in quotes"),
        ("{operation: specialize, targets: ['3', '11']}", "unknown class '11'"),
        ("{operation: filter}", "needs the setting `targets`"),
        ("{operation: widen, factor: 0.5}", "above 1"),
        ("{operation: clone, recipe: {rate: 1}}", "rate"),
        ("{operation: clone, keep: all}", "`keep`"),
        ("{operation: clone, name: first}", "used twice"),
        ("{operation: evolve}", "one budget"),
    ],
)
def test_a_mistake_in_a_step_is_found_before_any_training(tmp_path, capsys, step, message):
    assert run(tmp_path, f"{CONFIG}grow: [{step}]") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_each_operation_is_a_command(path, capsys):
    quiet, society = ["trainer.enable_progress_bar=false", "trainer.accelerator=cpu"], Society(path)
    for operation, *settings in (
        ["migrate", "epochs=1", "accuracy=0.9"],
        ["clone", "epochs=1"],
        ["fine_tune", "epochs=1", "adversarial=0.01", "emphasis={'3': 2}"],
        ["widen", "factor=1.5", "parent=first"],
    ):
        assert main(["grow", path, operation, *settings, *quiet]) == 0
        assert society.members[f"{operation}-1"].lineage.operation == operation
    assert society.members["clone-1"].lineage.settings["recipe"]["lr"] == 0.02
    assert main(["grow", path, "deactivate", "members=[pair]"]) == 0 and "pair" not in society.active
    assert main(["grow", path, "activate", "members=[pair]"]) == 0 and len(society.active) == 8
    assert main(["battle", path]) == 0 and len(society.active) < 8
    assert main(["battle", path, "undo=true"]) == 0 and len(society.active) == 8
    assert main(["evolve", path, "epochs=3", *quiet]) == 0
    assert "Generation 1: fine_tune" in capsys.readouterr().out


def test_extend_takes_the_classes_that_the_data_has_more(path, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (100, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "noise.npz", x_train=noise, y_train=np.arange(100) % 2)
    parts = f"data.parts=[{{name: digits}}, {{name: '{tmp_path / 'noise.npz'}', collapse: unclassified}}]"
    assert main(["grow", path, "extend", parts]) == 0
    assert main(["grow", path, "filter", "targets=[unclassified]", "trainer.enable_progress_bar=false"]) == 0
    assert Society(path).members["filter-1"].targets == [list("0123456789"), ["unclassified"]]


def test_show_prints_every_part_without_a_network(path, capsys, monkeypatch):
    monkeypatch.setattr(networks, "build_network", None)
    assert main(["show", path]) == 0
    members, tree, lineage, story = (
        capsys.readouterr()
        .out.replace("\nTarget tree", "|")
        .replace("\nLineage", "|")
        .replace("\nStory", "|")
    ).split("|")
    assert "2, partial" in members and "fine: 'first/epoch-001'" in members
    assert "\n    '3', '8': 'pair'" in tree
    assert "\n    couple: marry with 'pair' (" in lineage
    assert story.index("'pair' was specialized") < story.index("'first/epoch-000' left the society")


@pytest.mark.long
def test_the_evolve_config_ends_with_a_vote_as_good_as_its_best_chart(tmp_path):
    assert main(["run", "evolve", f"out={tmp_path}"]) == 0
    accuracy = json.loads((tmp_path / "report.json").read_text())["accuracy"]
    assert len(Society(tmp_path / "society").active) >= 3
    assert accuracy["glued"] >= max(accuracy["best_chart"] - 0.01, 0.96)


@pytest.mark.long
def test_killed_in_mid_generation_evolve_resumes(path):
    arguments = ["evolve", path, "epochs=60", "trainer.enable_progress_bar=false"]
    society, environment = Society(path), {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-m", "logifold", *arguments], env=environment) as process:
        # The second generation's checkpoint.
        while "evolve/generation-001" not in society.active or not list(
            society.path.glob(".unfinished/*/*.ckpt")
        ):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    first = society.members["evolve/generation-001"]
    assert main(arguments) == 0 and not society.check()
    records = society._store.read_note("evolution")["evolve"]["generations"]
    trained = [name for name, member in society.members.items() if not member.is_derived][4:]
    assert [record["child"] for record in records if record["move"]["epochs"]] == trained and len(trained) > 1
    assert society.members[first.name] == first and sum(record["epochs"] for record in records) <= 60
