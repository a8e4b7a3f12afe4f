"""An operation that is registered works in configs, in commands and in the story."""

import pytest

from logifold import LogifoldError, Society
from logifold.cli.building import run_config
from logifold.evolution.registry import all_operations, register
from tests.cli.helpers import CONFIG
from tests.helpers import python

TOY = """
from logifold.evolution import engine
from logifold.evolution.registry import Setting, register

NOISE = Setting(float, "How hard to shake the weights.", lambda x: x > 0, "positive")


@register("shake", sentence="was shaken out of", settings={"noise": NOISE})
def shake(society, training, parent=None, *, noise=0.01, name=None):
    def change(child):
        for weight in child.net.parameters():
            weight += weight.clone().normal_(std=noise)
        return child

    return engine.train_copy(society, training, "shake", parent, change, name=name, epochs=0, noise=noise)
"""
PROGRAM = """
import sys
import toys.shake
from logifold.cli import main
assert main(["grow", "--help"]) == 0 and "torch" not in sys.modules
assert main(["battle", "run/society", "accuracy=2"]) == 2 and main(["battle", "run/society"]) == 0
assert main(["show", "run/society"]) == 0 and "lightning" not in sys.modules
assert main(["run", "longer.yaml", "out=run"]) == 0
assert main(["grow", "run/society", "shake", "noise=0.03", "name=typed", "trainer.accelerator=cpu"]) == 0
assert main(["grow", "run/society", "shake", "noise=-1"]) == 2
assert main(["grow", "run/society", "clone", "noise=1"]) == 2
assert main(["show", "run/society"]) == 0
"""
REMOVAL = "grow:\n  - {operation: remove, members: [first/epoch-000]}\n"


def test_a_toy_operation_from_one_file_works_everywhere_and_repeats_no_finished_step(tmp_path):
    (tmp_path / "toys").mkdir()
    (tmp_path / "toys/shake.py").write_text(TOY)
    (tmp_path / "short.yaml").write_text(CONFIG + REMOVAL)
    (tmp_path / "longer.yaml").write_text(CONFIG + REMOVAL + "  - {operation: shake, noise: 0.02}")
    society = run_config(str(tmp_path / "short.yaml"), f"out={tmp_path / 'run'}")
    done = python("-c", PROGRAM, cwd=tmp_path)
    members = Society(society.path).members
    assert [members[name].lineage.settings["noise"] for name in ("shake-2", "typed")] == [0.02, 0.03]
    assert len({str(member.weights) for member in members.values()}) == 3
    assert "How hard to shake the weights." in done.stdout
    assert "'shake-2' was shaken out of 'first/epoch-001'" in done.stdout
    assert "shake: `noise` must be positive" in done.stderr and "clone takes no 'noise'" in done.stderr


def test_a_name_is_registered_once():
    assert all_operations()["clone"].trains
    with pytest.raises(LogifoldError, match="Two operations are named 'clone'"):
        register("clone")(print)


@pytest.mark.parametrize("key", ["seed", "head"])
def test_a_setting_cannot_take_a_name_that_means_something_else(key):
    script = f"""
import pytest
from logifold.evolution.registry import Setting, register
register("toy", settings={{{key!r}: Setting(float, "")}})(print)
with pytest.raises(Exception, match="`{key}` of .* has another meaning"):
    import logifold.cli.config
"""
    python("-c", script)
