"""Run the paper's experiments, or go on with them, and write each one's report.json.

What `logifold run NAME` has finished with the same settings is only collected."""

import argparse
import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from omegaconf import OmegaConf

from experiments.paper.figures import PAPER, RESULTS
from experiments.paper.measure import evaluate, full_report, member_logits
from logifold import LogifoldError
from logifold.cli.building import Run
from logifold.cli.config import RunSettings
from logifold.cli.finishing import deliver
from logifold.cli.profiles import read_run
from logifold.report.results import write_files


def collect(name: str, overrides: Sequence[str], results: Path, hardware: str) -> None:
    """Finish one experiment, and write its results beside its society and its report under ``results``."""
    run = Run.checked(name, read_run(RunSettings, name, overrides))
    society = run.build()
    # Under DDP every rank runs this script, and the first one measures.
    if int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))):
        return
    logits = member_logits(run, society, run.settings.folder.parent / "test-logits")
    evaluation = evaluate(run, society, logits)
    deliver(evaluation, run.settings, extra={"config.yaml": OmegaConf.to_yaml(asdict(run.settings)).encode()})
    report = full_report(run, society, evaluation, logits, hardware)
    write_files(results / Path(name).stem, {"report.json": json.dumps(report, indent=1).encode() + b"\n"})


def main(arguments: Sequence[str] | None = None) -> None:
    """Read the command line."""
    parser = argparse.ArgumentParser("python -m experiments.paper", description=__doc__)
    parser.add_argument(
        "words", nargs="*", metavar="NAME | key=value", help="by default all eight, under cpu"
    )
    parser.add_argument("--results", type=Path, default=RESULTS, help="gets a folder for each experiment")
    found = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
    parser.add_argument("--hardware", default=f"{found}, {torch.get_num_threads()} threads")
    given = parser.parse_intermixed_args(arguments)
    overrides = [word for word in given.words if "=" in word]
    names = [word for word in given.words if "=" not in word] or list(PAPER)
    if len(names) > 1 and any(word.startswith("out=") for word in overrides):
        parser.error("`out` is one experiment's folder. Name that experiment, or leave `out` out.")
    try:
        for name in names:
            collect(name, overrides, given.results, given.hardware)
    except LogifoldError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
