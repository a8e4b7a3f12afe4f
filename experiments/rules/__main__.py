"""Score both rules beside their peers on every pool in a folder: python -m experiments.rules FOLDER."""

import argparse
import sys
from pathlib import Path

import pandas as pd
import torch

from experiments.rules.deslib_peers import deslib_peers
from experiments.rules.measure import compare, draw_rows, keep_promise
from experiments.rules.peers import PEERS
from experiments.rules.tables import report
from logifold import LogifoldError
from logifold.pools import read_pool

PROMISES = (0.95, 0.99)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    """The command's settings."""
    parser = argparse.ArgumentParser(
        "python -m experiments.rules",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("folder", type=Path, help="holds the pools' *.yaml manifests")
    parser.add_argument("--out", type=Path, default="results/rules", help="where the tables are written")
    parser.add_argument("--cache", type=Path, default="results/rules-cache", help="keeps the peers' outputs")
    parser.add_argument("--rows", type=int, default=500, help="validation rows in a small draw")
    parser.add_argument("--draws", type=int, default=3, help="how many small draws are fitted")
    parser.add_argument("--deslib", type=Path, default=".venv-deslib", help="DESlib's environment")
    parser.add_argument("--no-deslib", action="store_true", help="leave DESlib out, and install nothing")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    """Write ``scores.csv``, ``promises.csv`` and ``tables.md``, and print the last."""
    settings = parse(arguments)
    manifests = sorted(settings.folder.glob("*.yaml"))
    if not manifests:
        raise LogifoldError(f"{settings.folder} holds no *.yaml manifest. Name a folder of pools.")
    dynamic = {} if settings.no_deslib else deslib_peers(settings.deslib)
    records, promises = [], []
    for manifest in manifests:
        print(manifest.stem, file=sys.stderr)
        pool = read_pool(manifest)
        if pool.test_labels is None:
            raise LogifoldError(f"{manifest} has no test labels to score. Add them under `labels`.")
        atlas = pool.evidence.atlas
        selectable = len(atlas.charts) > 1 and all(map(atlas.is_complete, atlas.charts))
        peers = PEERS | dynamic if selectable else PEERS
        for draw in range(settings.draws + 1):
            evidence = draw_rows(pool.evidence, settings.rows, seed=draw) if draw else pool.evidence
            key = {"pool": manifest.stem, "draw": draw, "rows": len(evidence.labels)}
            records += [
                key | row for row in compare(evidence, pool.test, pool.test_labels, peers, settings.cache)
            ]
        promises += [
            {"pool": manifest.stem} | keep_promise(pool, pool.test_labels, level) for level in PROMISES
        ]
    settings.out.mkdir(parents=True, exist_ok=True)
    tables = {"scores": pd.DataFrame(records), "promises": pd.DataFrame(promises)}
    for name, table in tables.items():
        table.round(5).to_csv(settings.out / f"{name}.csv", index=False)
    text = report(tables["scores"], tables["promises"])
    (settings.out / "tables.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    torch.set_num_threads(1)
    try:
        main()
    except LogifoldError as error:
        sys.exit(str(error))
