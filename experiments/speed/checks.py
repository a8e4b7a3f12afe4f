"""What Harvest's checks of the member and of the rows add to a whole `logifold run`."""

import json
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from experiments.speed.timing import Record
from logifold.cli import main
from logifold.society.run import Run


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", default="cifar10")
    parser.add_argument("overrides", nargs="*", help="settings of the run, such as data.root=FOLDER")


def measure(settings: Namespace) -> Record:
    seconds: Any = Counter()

    def timed(holder: Any, name: str) -> Any:
        function = getattr(holder, name)

        def call(*arguments: Any, **keywords: Any) -> Any:
            start = time.process_time()
            result = function(*arguments, **keywords)
            seconds[name] += time.process_time() - start
            return result

        return patch.object(holder, name, call)

    checks = {Run: ("__init__", "_validate")}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for holder, names in checks.items():
            for name in names:
                stack.enter_context(timed(holder, name))
        start = time.process_time()
        if main(["run", settings.config, *settings.overrides, f"out={folder}"]):
            raise SystemExit(2)
        whole, report = time.process_time() - start, json.loads(Path(folder, "report.json").read_text())
    return {
        "config": settings.config,
        "run_cpu_seconds": round(whole, 1),
        "check_cpu_seconds": round(seconds.total(), 2),
        "check_percent": round(100 * seconds.total() / (whole - seconds.total()), 2),
        "accuracy": report["accuracy"],
    }
