from importlib.resources import files
from pathlib import Path

import pytest

from experiments.paper.figures import PAPER
from logifold.cli import main, profiles
from logifold.cli.building import Run
from logifold.cli.commands.run import Settings
from logifold.cli.profiles import read_run
from logifold.cli.settings import read_config, shipped_configs


def test_every_shipped_file_is_checked_under_every_profile(workplace, monkeypatch):
    read = set()
    monkeypatch.setattr(profiles, "read_config", lambda name: read.add(name) or read_config(name))
    for name in shipped_configs():
        for profile in ("paper", "long", "cpu", "smoke") if name in PAPER else [None]:
            overrides = ["data.val=0.2", *([f"profile={profile}"] if profile else [])]
            run = Run.checked(name, read_run(Settings, name, overrides))
            assert any(each.plans for each in (run, *run.included.values()))
    root = Path(str(files("logifold.conf")))
    found = {path for path in root.rglob("*.y*ml") if path.parent.name != "wandb"}
    assert found == {shipped_configs().get(name, Path(name)) for name in read}
    assert not (workplace / "runs").exists()


def test_only_run_configs_are_listed():
    assert {*PAPER, "quickstart"} <= set(shipped_configs())
    assert not [name for name in shipped_configs() if "sweep" in name or name in ("union", "experiment")]


@pytest.mark.parametrize("name", PAPER)
def test_the_paper_profile_has_the_papers_recipe(name):
    settings = read_run(Settings, name, ["profile=paper"])
    assert (settings.epochs, settings.data.batch_size, settings.data.val) == (200, 32, 10_000)
    assert (settings.recipe.optimizer, settings.recipe.lr, settings.recipe.schedule) == (
        "adam",
        1e-3,
        "steps",
    )
    assert settings.out == f"runs/paper/{name}"


def test_a_config_wins_over_its_bases_and_a_profile_over_its_config(tmp_path):
    (tmp_path / "first.yaml").write_text(
        "{base: quickstart, profile: short, seed: 1,"
        " profiles: {short: {epochs: 2, seed: 2}, long: {epochs: 9}}}"
    )
    (tmp_path / "mine.yaml").write_text(
        "{base: [first.yaml], seed: 3, charts: {more: {}}, profiles: {long: {seed: 4}}}"
    )

    def read(*overrides):
        return read_run(Settings, str(tmp_path / "mine.yaml"), overrides)

    assert (read().epochs, read().seed, read().out) == (2, 3, "runs/mine")
    assert list(read().charts) == ["general", "filter", "round", "straight", "more"]
    assert (read("profile=long").epochs, read("profile=long").seed) == (9, 4)
    assert read("profile=long", "seed=5").seed == 5


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        ("base: evolved", "profile=gpu", "Choose one of 'paper', 'cpu'"),
        ("base: quickstart", "profile=cpu", "Leave `profile` out"),
        ("base: mine.yaml", "seed=0", "its own `base`"),
        ("base: nothing", "seed=0", "no config 'nothing'"),
        ("base: {a: b}", "seed=0", "list of configs"),
        ("profiles: [cpu]", "seed=0", "settings by key"),
        ("profiles: {cpu: {epoch: 1}}", "profile=cpu", "epoch"),
        ("include: [mine.yaml]", "seed=0", "Take it out of `include`"),
        ("include: [quickstart, quickstart]", "seed=0", "used twice"),
        ("include: [quickstart]", "data.size=12", "shaped [1, 8, 8]"),
    ],
)
def test_a_mistake_gets_one_line(config, override, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(config)
    assert main(["run", "mine.yaml", override]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()
