"""The config `demo` on five seeds, with stacking beside it."""

import argparse
import io
import json
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import mean

from experiments.recording import print_table, record
from experiments.rules.peers import PEERS
from logifold.cli.building import run_config
from logifold.cli.config import RunSettings
from logifold.cli.data_record import settings_with_data
from logifold.data.load import load_data
from logifold.members.runner import Runner


def measure(seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
        society = run_config("demo", f"out={out}", f"seed={seed}", f"data.seed={seed}")
        accuracy = json.loads(Path(out, "report.json").read_bytes())["accuracy"]
        test, networks = load_data(settings_with_data(RunSettings, society, []).data).test, Runner(society)
        logits = {
            name: networks.logits(member, [test.images / 255]) for name, member in society.members.items()
        }
        for peer in ("stack_probs", "stack_logs"):
            answers = PEERS[peer](society.evidence(), logits)[0].argmax(1)
            accuracy[peer] = float((answers == test.labels).double().mean())
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.demo", description=__doc__)
    parser.add_argument("--out", type=Path, default="results/demo.json")
    done = record(parser.parse_args().out, {str(seed): partial(measure, seed) for seed in range(5)})
    columns = {way: [100 * own[way] for own in done.values()] for way in done["0"]}
    print_table(["method", *done, "mean"], ([way, *column, mean(column)] for way, column in columns.items()))


if __name__ == "__main__":
    main()
