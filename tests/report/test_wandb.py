"""Real offline W&B runs, read back, and what other loggers get."""

import csv
import json
import os
import re
import shutil
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import wandb
import yaml
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from torch.utils.data import DataLoader, TensorDataset

from logifold import LogifoldError, LogifoldModule, Society
from logifold.cli import main
from logifold.cli.commands.run import Settings
from logifold.cli.loggers import group_name, open_logger
from logifold.cli.settings import read_config, read_settings
from logifold.cli.trainers import TrainerSettings
from logifold.report.growth import GrowthEstimator
from logifold.training.wandb.artifacts import log_society, open_society
from logifold.training.wandb.dashboards import _Inputs
from logifold.training.wandb.workspace import make_workspace
from tests.helpers import CLASSES, ROOT, chart, loader, network, only_epochs, python, trainer
from tests.report import wandb_script
from tests.report.helpers import offline_runs

pytestmark = pytest.mark.filterwarnings("ignore:An accuracy of|Pydantic V1|.*than chance|.*has shuffling")


@pytest.fixture(autouse=True)
def _own_wandb(tmp_path, monkeypatch):
    """W&B keeps its files here, and finds no login."""
    wandb.teardown()
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    yield
    wandb.teardown()


def downloadable(record, folder):
    """Stands in for the server, which would hand back the files that the run staged."""

    def download():
        for entry in record.manifest.contents:
            (folder / entry.path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(entry.local_path, folder / entry.path)
        return str(folder)

    return SimpleNamespace(name=record.name, type=record.type, download=download)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_an_offline_run_holds_the_right_values(tmp_path, ranks):
    if ranks == 1:
        wandb_script.main(tmp_path, ranks)
    else:
        python("-m", "tests.report.wandb_script", tmp_path, ranks)
    (run,) = offline_runs(tmp_path).values()
    society = Society(tmp_path / "society")

    evidence = society.evidence().for_choosing()
    standings = [GrowthEstimator(121, 3).measure(evidence, society.active[:size]) for size in (1, 2, 3)]
    assert run.values("society/size") == [1, 2, 3]
    assert run.values("society/accuracy") == [standing.society for standing in standings]
    assert run.values("society/best_member_accuracy") == [standing.best_member for standing in standings]

    inputs, labels = loader(101, 2).dataset.tensors
    vote = LogifoldModule(society, accuracy=0.8, build={"general": network()})(inputs)
    accuracy = float((vote.prediction == labels).double().mean())
    assert run.values("test/accuracy") == [pytest.approx(accuracy)]
    assert {row["method"]: row["accuracy"] for row in run.table("test/tables/methods")}[
        "glued vote"
    ] == accuracy
    answers = [name if accepted else None for name, accepted in zip(vote.names, vote.accepted, strict=True)]
    pairs = Counter(zip((CLASSES[label] for label in labels), answers, strict=True))
    assert {(row["label"], row["answer"]): row["rows"] for row in run.table("test/tables/confusion")} == pairs
    assert sum(row["nPredictions"] for row in run.table("test/charts/confusion_table")) == 101
    assert {"method": "glued vote", "coverage": 1, "accuracy": pytest.approx(accuracy)} in run.table(
        "test/charts/coverage_table"
    )
    assert {row["row"]: row["answer"] for row in run.table("test/tables/map")} == dict(enumerate(vote.names))
    assert run.config["vote"] == {"rule": "glued", "accuracy": 0.8, "charts": 3}

    (record,) = (artifact for artifact in run.artifacts if artifact.type == "society")
    opened = open_society(downloadable(record, tmp_path / "downloaded"))
    assert (record.name, opened.check(), opened.members) == ("pets--1", [], society.members)


def test_a_commands_runs_share_a_group_and_use_the_documented_keys(tmp_path):
    config = tmp_path / "two.yaml"
    config.write_text(
        "{network: {name: fast, widths: [8], stride: 1}, epochs: 1, "
        "data: {max_train: 256}, charts: {a: {}, b: {}}}"
    )
    out = tmp_path / "out"
    logging = ["logger=wandb", "wandb.artifact=true", "wandb.inputs=true"]
    assert main(["run", str(config), f"out={out}", *logging, "seed=3"]) == 0
    runs = offline_runs(out)
    assert set(runs) == {"a", "b", "evaluation"}
    assert {run.run.run_group for run in runs.values()} == {group_name(TrainerSettings(out=str(out)))}
    assert runs["b"].values("society/size") == [2]

    run, resolved = runs["evaluation"], yaml.safe_load((out / "config.yaml").read_text())
    assert {key: run.config[key] for key in resolved} == resolved
    assert run.table("test/tables/levels") == json.loads((out / "report.json").read_text())["levels"]
    (page,) = run.values("test/report.path")
    assert (run.folder / "files" / page).read_text() == (out / "report.html").read_text()
    assert "data:image/png" in (out / "report.html").read_text()
    assert [artifact.type for artifact in run.artifacts].count("society") == 1

    keys = {key.split(".")[0] for each in runs.values() for row in each.history for key in row}
    manual = (ROOT / "docs" / "reports.md").read_text()
    names = {
        re.sub(r"^test/(tables/|charts/|accuracy_)|_table$", "", key)
        for key in keys
        if re.match("test/|society/", key)
    }
    assert [name for name in names if not re.search(f"[`/]{name}`", manual)] == []
    pytest.importorskip("wandb_workspaces", reason="the workspace extra is not installed")
    layout = make_workspace("someone")._to_model().spec.model_dump_json()
    wanted = set(re.findall(r'"((?:test|society|val)/[\w/]+)"', layout))
    assert len(wanted) > 12 and wanted <= keys


def scans(first):
    """Images whose brightness tells the class, but for a few wrong labels."""
    labels = torch.arange(100) % 2
    images = (torch.rand(100, 1, 8, 8) + labels.view(-1, 1, 1, 1)) / 2
    labels[:4] = 1 - labels[:4]
    rows = TensorDataset(images, labels)
    rows.sample_ids = [f"patient-{first + number}" for number in range(100)]
    return DataLoader(rows, 50)


def log_scans(folder, **request):
    """Validate, test and log a society whose rows have ids. Returns the module and the run."""
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
    net[1].weight.data = torch.tensor([[-0.1], [0.1]]).repeat(1, 64)
    net[1].bias.data = torch.tensor([3.2, -3.2])
    society = Society(folder / "society", ["well", "sick"])
    val = scans(0)
    society.add("net", net, val=val)
    logger = WandbLogger("scans", folder, mode="offline")
    module = LogifoldModule(society, build={"net": net}, **request)
    trainer(logger=logger).validate(module, val, verbose=False)
    trainer(logger=logger).test(module, scans(100), verbose=False)
    log_society(logger, society, **request)
    wandb.finish()
    return module, offline_runs(folder)["scans"]


def marks_sent(folder, marks):
    """Those that are anywhere in the offline runs under a folder, or in the files staged for upload."""
    paths = [*folder.glob("**/wandb/offline-run-*/**/*"), *folder.glob("WANDB_DATA_DIR/**/*")]
    sent = b"".join(path.read_bytes() for path in paths if path.is_file())
    return [mark for mark in marks if mark in sent]


PRIVATE = [b"patient-", b"data:image/png", b"\x89PNG", b"Who answers where", b"tables/map"]


def test_no_input_or_id_is_sent_by_default(tmp_path):
    log_scans(tmp_path)
    assert marks_sent(tmp_path, [*PRIVATE, b"tables/wrong_labels"]) == [b"tables/wrong_labels"]


def test_inputs_and_ids_are_sent_on_request(tmp_path):
    log_scans(tmp_path, log_inputs=True)
    assert marks_sent(tmp_path, PRIVATE) == PRIVATE


def test_the_local_report_keeps_what_is_not_sent(tmp_path):
    module, _ = log_scans(tmp_path)
    page = module.evaluation.html()
    kept = ["patient-0", "patient-100", "data:image/png", "Who answers where"]
    assert [mark for mark in kept if mark not in page] == []


@pytest.mark.parametrize("log_inputs", [False, True])
def test_the_artifact_opens_whole_with_or_without_ids(tmp_path, log_inputs):
    module, run = log_scans(tmp_path, log_inputs=log_inputs)
    (record,) = (artifact for artifact in run.artifacts if artifact.type == "society")
    opened = open_society(downloadable(record, tmp_path / "downloaded"))
    assert opened.check() == []
    assert opened.validation.sample_ids == (module.society.validation.sample_ids if log_inputs else None)


def test_a_command_sends_no_input_or_id_by_default(tmp_path):
    out = tmp_path / "out"
    quick = ["trainer.max_epochs=1", "data.max_train=100"]
    assert main(["run", "quickstart", f"out={out}", "logger=wandb", "wandb.artifact=true", *quick]) == 0
    wandb.teardown()
    with (out / "predictions.csv").open() as file:
        ids = [row["row"] for row in csv.DictReader(file)]
    ids += Society(out / "society").validation.sample_ids
    marks = [*PRIVATE, *map(str.encode, ids), b"tables/gallery"]
    assert marks_sent(tmp_path, marks) == [b"tables/gallery"]


def test_two_folders_of_one_name_are_two_experiments():
    assert group_name(TrainerSettings(out="a/results")) != group_name(TrainerSettings(out="b/results"))


def test_online_without_a_login_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb, "init", lambda **_: pytest.fail("a run was started"))
    settings = read_settings(TrainerSettings, [f"out={tmp_path}", "logger=wandb", "wandb.mode=online"])
    with pytest.raises(LogifoldError, match="wandb login"), open_logger(settings, "a"):
        pass
    with pytest.raises(LogifoldError, match="offline"):
        read_settings(TrainerSettings, ["wandb.mode=ofline"])


def test_a_name_that_wandb_refuses_is_one_plain_error(tmp_path):
    settings = read_settings(TrainerSettings, [f"out={tmp_path}", "logger=wandb", "wandb.project=a/b"])
    with pytest.raises(LogifoldError, match="project"), open_logger(settings, "a"):
        pass


def test_only_a_societys_artifact_opens():
    with pytest.raises(LogifoldError, match="use_artifact"):
        open_society("society:latest")


def test_a_sweeps_trial_is_a_valid_command_and_one_run(tmp_path, monkeypatch):
    sweep = yaml.safe_load((ROOT / "conf" / "wandb" / "sweep.yml").read_text())
    drawn = [f"{key}={space.get('min') or space['values'][0]}" for key, space in sweep["parameters"].items()]
    (tmp_path / "logifold").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "logifold").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "WANDB_RUN_ID": "trial"}
    _, config, *overrides = subprocess.check_output(
        [*sweep["command"][:-1], *drawn], env=environment, text=True
    ).split()
    settings = read_settings(Settings, overrides, read_config(config))
    assert (settings.out, settings.epochs, settings.recipe.lr) == ("runs/sweep/trial", 3, 0.001)

    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    for size in (1, 2):
        with open_logger(TrainerSettings(out=str(tmp_path), logger="wandb"), f"chart {size}") as logger:
            logger.log_metrics({sweep["metric"]["name"]: size})
    wandb.finish()
    (run,) = offline_runs(tmp_path).values()
    assert run.values("society/accuracy") == [1, 2]


def test_another_logger_gets_the_scalars_and_changes_no_weight(tmp_path, monkeypatch):
    logger, modules = CSVLogger(tmp_path), {}
    for name, own in (("logged", logger), ("quiet", False)):
        society, modules[name] = Society(tmp_path / name, CLASSES), chart()
        trainer(only_epochs(society, "a"), logger=own).fit(
            modules[name], loader(64, 0, shuffle=True), loader(60, 1)
        )
        trainer(logger=own).test(
            LogifoldModule(society, build={"a": network()}), loader(30, 2), verbose=False
        )
        monkeypatch.setattr(GrowthEstimator, "measure", lambda *_: pytest.fail("measured without a logger"))
    torch.testing.assert_close(modules["logged"].state_dict(), modules["quiet"].state_dict(), rtol=0, atol=0)
    (path,) = tmp_path.rglob("metrics.csv")
    counts = Counter(key for row in csv.DictReader(path.read_text().splitlines()) for key in row if row[key])
    assert [counts[key] for key in ("society/size", "society/accuracy", "test/accuracy")] == [3, 3, 1]


def test_inputs_are_shown_only_when_their_order_is_known(tmp_path):
    society = Society(tmp_path, CLASSES)
    society.add("a", network(), val=loader(60, 1))
    module, ordered = LogifoldModule(society, build={"a": network()}), loader(30, 2)
    trainer().test(module, ordered, verbose=False)
    assert module.evaluation.read_inputs(torch.tensor([7, 2])).equal(ordered.dataset.tensors[0][[7, 2]])
    ragged = DataLoader([(torch.ones(6 + row % 2), row % 3) for row in range(9)])
    assert _Inputs(ragged, None)(torch.arange(2)) is None
    for own, options in ((loader(30, 2, shuffle=True), {}), (ordered, {"limit_test_batches": 1})):
        trainer(**options).test(module, own, verbose=False)
        assert "map" not in module.evaluation.views()
