import json
from pathlib import Path

import pytest

from experiments.paper.__main__ import main as collect
from experiments.paper.figures import PAPER, RESULTS
from experiments.paper.table import tables
from experiments.speed.__main__ import main as benchmark
from logifold import Society
from logifold.cli import main
from logifold.cli.building import Run
from logifold.cli.commands.run import Settings
from logifold.cli.profiles import read_run
from logifold.cli.settings import read_settings

TRAINING = ("charts", "network", "epochs", "recipe", "grow", "include", "seed")
QUIET = "trainer.enable_progress_bar=false"
SMOKE = ["profile=smoke", "epochs=6", QUIET]
FEW_STEPS = ["trainer.max_epochs=1", "trainer.limit_train_batches=2", "data.val=0.2"]


@pytest.mark.parametrize("name", PAPER)
def test_smoke_runs(workplace, name):
    assert main(["run", name, *SMOKE]) == 0
    folder = workplace / "runs" / "smoke" / name
    report = json.loads((folder / "report.json").read_text())
    assert len(report["classes"]) == (30 if "union" in name else 11 if name == "unclassified" else 10)
    assert report["n_charts"] == len(Society(folder / "society").active)
    assert ("majority" in report["accuracy"]) == (name not in ("union_mature", "unclassified"))
    accuracy = report["accuracy"]
    assert accuracy["glued"] > 3 / len(report["classes"])
    if "union" in name:
        assert accuracy["glued"] > max(0.7, accuracy["best_chart"] + 0.2)


@pytest.mark.parametrize("name", PAPER)
@pytest.mark.long
def test_the_paper_profile_takes_a_few_steps(workplace, name):
    settings = read_run(Settings, name, ["profile=paper", QUIET, *FEW_STEPS])
    run = Run.checked(name, settings)
    for each in (run, *run.included.values()):
        for step in each.settings.grow:
            step.epochs = step.epochs and 1
    members = run.build().members
    for plan in run.plans:
        member = members[f"{plan.name}/epoch-000"]
        assert (member.step, member.recipe["optimizer"]) == (2, "adam")
        assert member.body.network["name"] in ("simple_cnn", "resnet_v1", "resnet_v2")


def test_the_collected_report_extends_that_of_the_command(workplace):
    assert main(["run", "unclassified", *SMOKE]) == 0
    plain = json.loads(Path("runs/smoke/unclassified/report.json").read_text())
    collect(["unclassified", *SMOKE, "--results", "results", "--hardware", "an abacus"])
    report = json.loads(Path("results/unclassified/report.json").read_text())
    stacking = report["accuracy"].pop("stacking")
    assert report["accuracy"] == plain["accuracy"]
    assert report["interval"]["stacking"][0] <= stacking <= report["interval"]["stacking"][1]
    assert (report["hardware"], report["seed"], report["config"]["profile"]) == ("an abacus", 0, "smoke")
    assert report["committees"]["classic"]["glued_by_part"]["cifar100"] == 0
    assert f"| {100 * plain['accuracy']['glued']:.2f} ± " in tables(Path("results"))[0]


@pytest.mark.parametrize("name", PAPER)
def test_a_committed_report_is_that_of_the_shipped_config(name):
    recorded = json.loads((RESULTS / name / "report.json").read_text("utf-8"))["config"]
    shipped = read_run(Settings, name, [f"profile={recorded['profile']}"])
    again = read_settings(Settings, [], {key: recorded[key] for key in TRAINING})
    for key in TRAINING:
        assert getattr(again, key) == getattr(shipped, key)


@pytest.mark.parametrize("name", sorted(set(PAPER) - {"evolved", "migration"}))
def test_the_long_profile_changes_only_the_strong_chart(name):
    long, cpu = (read_run(Settings, name, [f"profile={profile}"]) for profile in ("long", "cpu"))
    assert all(getattr(long, key) == getattr(cpu, key) for key in (*TRAINING, "data"))


@pytest.mark.long
def test_the_demo_unites_its_sites(tmp_path):
    assert main(["run", "demo", f"out={tmp_path}", QUIET]) == 0
    accuracy = json.loads((tmp_path / "report.json").read_text())["accuracy"]
    assert accuracy["glued"] > max(0.93, accuracy["average"] + 0.05, 2 * accuracy["best_chart"])


@pytest.mark.long
def test_the_gpu_benchmark_runs_compiled_on_any_device(workplace):
    small = ["data.name=digits", "data.val=0.2", "data.batch_size=64", "data.shift=1", "data.flip=false"]
    small += ["data.cutout=0", "network.widths=[16]", "network.depths=[2]", "network.pools=[2]", "epochs=8"]
    benchmark(["gpu", *small, "compile=true", "--out", "gpu.json"])
    figures = json.loads(Path("gpu.json").read_text())
    assert figures["society"]["glued"] > 0.8 and figures["epoch_over_plain_loop"]["median"] > 0
