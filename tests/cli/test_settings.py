"""Settings mean the same, and mistakes name their key, under every OmegaConf. `make test-lowest` has 2.3."""

import os
import subprocess
import sys
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logifold import LogifoldError
from logifold.cli.commands.run import Settings
from logifold.cli.data_record import names_data
from logifold.cli.profiles import read_run
from logifold.cli.settings import literal, read_settings
from logifold.data.settings import DataSettings
from tests.helpers import ROOT, python
from tests.lowest import requirements

MULTIPLYING = "[&a0 [1, 1], " + ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(9)) + "]"


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "mine.yaml").write_text(f"base: quickstart\n{text}")
        return str(tmp_path / "mine.yaml")

    return write


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.nam", "x", "There is no setting 'data.nam'. Did you mean 'name'?"),
        (
            "data.parts",
            "[{}, {nam: x}]",
            "There is no setting 'nam' under 'data.parts'. Did you mean 'name'?",
        ),
        ("charts.round.epoch", "1", "There is no setting 'charts.round.epoch'. Did you mean 'epochs'?"),
        ("data.parts", "{name: x}", "'data.parts"),
        ("charts.general.targets", "cat", "'charts.general.targets': Invalid value"),
        ("charts", "[a]", "A list is written [a, b], and settings by key {key: value}."),
        ("network", "mlp", "'network': Cannot assign str to Dict"),
        ("seed", "[1]", "'seed': Value '[1]'"),
        ("data.seed", "one", "'data.seed': Value 'one'"),
        ("network.x", "&a [*a]", "uses *a before it is defined"),
        ("network.x", MULTIPLYING, "aliases expand past the limit of 10,000"),
    ],
)
def test_a_mistake_is_named_alike_in_a_file_and_on_the_command_line(config, key, value, message):
    nested = value
    for part in reversed(key.split(".")[1:]):
        nested = f"{{{part}: {nested}}}"
    for arguments in (("quickstart", [f"{key}={value}"]), (config(f"{key.split('.')[0]}: {nested}"), [])):
        with pytest.raises(LogifoldError) as caught:
            read_run(Settings, *arguments)
        assert message in str(caught.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("charts.general.network.name=mlp", "'charts.general.network' is not set"),
        ("charts.general.targets.0=a", "'charts.general.targets' is not set"),
        ("recipe.milestones.x=1", "'recipe.milestones.x'"),
        ("recipe.milestones.9=1", "out of range"),
    ],
)
def test_a_key_that_leads_nowhere_is_refused(override, message):
    with pytest.raises(LogifoldError, match=message):
        read_run(Settings, "quickstart", [override])


def test_an_override_fills_a_null_merges_into_a_mapping_and_indexes_a_list():
    overrides = ["charts.general.network={name: mlp}", "network={stride: 2}", "recipe.milestones.0=0.3"]
    found = read_run(Settings, "quickstart", overrides)
    assert found.charts["general"].network == {"name": "mlp"}
    assert found.network == {"name": "fast", "widths": [16, 32], "stride": 2}
    assert found.recipe.milestones == [0.3, 0.6, 0.8, 0.9]


def test_a_dotted_key_fills_a_setting_of_any_type():
    found = read_run(Settings, "quickstart", ["charts.general.keep.best=2"])
    assert found.charts["general"].keep == {"best": 2}


@pytest.mark.parametrize(
    ("override", "named"),
    [("data=mnist", True), ("data={name: mnist}", True), ("data={batch_size: 8}", False), ("out={", False)],
)
def test_only_a_name_or_parts_say_which_data_to_load(override, named):
    assert names_data([override]) == named


def test_a_reference_finds_its_key_in_any_layer_and_follows_overrides(config):
    file = config("charts: {twin: {network: '${network}', targets: '${charts.round.targets}'}}")
    found = read_run(Settings, file, ["charts.general={network: '${network}'}", "network.stride=2"])
    assert found.network["stride"] == 2
    assert found.charts["twin"].network == found.charts["general"].network == found.network
    assert found.charts["twin"].targets == ["0", "3", "6", "8", "9"]


@settings(derandomize=True, max_examples=40)
@given(st.lists(st.sampled_from(["${", "}", "\\", "$", "seed", "oc.env:HOME", " "])).map("".join))
def test_recorded_text_is_read_back_as_it_was(text):
    found = read_settings(DataSettings, [], literal({"root": text, "parts": [{"prefix": text}]}))
    assert found.root == found.parts[0].prefix == text


def test_no_key_is_asked_for_at_a_terminal(tmp_path):
    pytest.importorskip("termios")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("WANDB_")}
    environment |= {"PYTHONPATH": str(ROOT), "WANDB_ERROR_REPORTING": "false"}
    environment |= {name: str(tmp_path / name) for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR")}
    script = "from logifold.cli.loggers import _logged_in; assert not _logged_in()"
    keyboard, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    try:
        # Nobody types, so a prompt would wait until the timeout.
        subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=environment, timeout=120, check=True, **streams
        )
    finally:
        os.close(keyboard)
        os.close(terminal)


HYDRA_PROGRAM = """
import hydra
from logifold import Harvest, LogifoldModule, Society
from logifold.cli.commands.run import Settings
from logifold.cli.profiles import read_run
from tests.helpers import chart, loader, trainer

@hydra.main(config_path=".", config_name="project", version_base="1.3")
def main(cfg):
    society, module = Society(cfg.society, cfg.classes), chart()
    harvest = Harvest(society, "a", keep=cfg.keep)
    trainer(harvest, **cfg.trainer).fit(module, loader(96, 0), loader(60, 1))
    roles = [member.role for member in society.members.values()]
    assert (list(society.classes), roles.count("epoch")) == (["cat", "dog", "fox"], 2)
    trainer().test(LogifoldModule(society, build={"a": module.net}), loader(30, 2))

    found = read_run(Settings, cfg.run, ["wandb.group=${now:%Y}"])
    assert (found.out, found.wandb.group) == ("runs/program", "${now:%Y}")

main()
"""


def test_a_hydra_program_harvests_and_reads_settings(config, tmp_path):
    pytest.importorskip("hydra", reason="Hydra is installed by `make test-lowest`")
    run = config("out: runs/${hydra:job.name}")
    (tmp_path / "program.py").write_text(HYDRA_PROGRAM)
    (tmp_path / "project.yaml").write_text(
        "society: ${hydra:runtime.output_dir}/society\nclasses: [cat, dog, fox]\nkeep: {best: 2}\n"
        f"trainer: {{max_epochs: 1}}\nrun: {run}"
    )
    python("program.py", "trainer.max_epochs=3", cwd=tmp_path)
    assert len(list(tmp_path.glob("outputs/*/*/society/society.json"))) == 1


def test_every_dependency_has_a_lower_bound_to_test():
    text = (ROOT / "pyproject.toml").read_text()
    declared = tomllib.loads(text)["project"]["dependencies"]
    assert {bound.split(",")[0].replace(">=", "==") for bound in declared} < set(requirements(text))
    with pytest.raises(ValueError, match="no lower bound"):
        requirements('project.dependencies = ["torch"]')
