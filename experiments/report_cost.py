"""The CPU seconds of the page and of growth logging: python -m experiments.report_cost [POOL.yaml ...]

With no pool it measures two made-up ones, of 500 charts and of 1,000 classes.
"""

import sys
import tempfile
import time
from collections.abc import Callable

import torch

from logifold import Evidence, Society
from logifold.pools import Pool, read_pool
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods
from logifold.training.growth import Growth
from logifold.voting.evidence import mark_calibration
from logifold.voting.rules import make_rule
from logifold.voting.targets import Atlas, name_targets, resolve_targets


def seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def made_up(n_charts: int, n_classes: int, n_rows: int) -> Pool:
    """Complete charts that see the label through noise."""
    classes = tuple(range(n_classes))
    atlas = Atlas(classes, {f"chart {i}": resolve_targets(classes, None, "") for i in range(n_charts)})
    labels = torch.randint(n_classes, (2, n_rows))
    signals = 4 * torch.rand(2, n_rows, 1) * torch.eye(n_classes)[labels]
    val, test = ({name: signal + torch.randn_like(signal) for name in atlas.charts} for signal in signals)
    return Pool(Evidence(atlas, val, labels[0], mark_calibration(n_rows)), test, labels[1], None)


def measure(title: str, pool: Pool) -> None:
    evidence, rule = pool.evidence, make_rule("glued").fit(pool.evidence)
    methods = Methods.with_rivals(evidence, rule)
    evaluation = Evaluation.of(methods, pool.test, pool.test_labels)
    page = seconds(lambda: rule.reasons(pool.test)) + seconds(evaluation.html)
    with tempfile.TemporaryDirectory() as folder:
        society, growth = Society(folder, evidence.atlas.classes), Growth()
        names = list(evidence.atlas.charts)
        for name in names:
            if name == names[-1]:
                growth._accuracies(society)
            targets = name_targets(evidence.atlas.classes, evidence.atlas.charts[name])
            society.add(name, evidence.logits[name], targets, "logits", evidence.labels)
        last = seconds(lambda: growth._accuracies(society))
    size = len(evaluation.html().encode()) / 1000
    print(f"{title}: page {page:.1f} s and {size:.0f} kB; growth when the last member joins {last:.2f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for manifest in sys.argv[1:]:
        measure(manifest, read_pool(manifest))
    for shape in () if sys.argv[1:] else ((500, 10, 2000), (8, 1000, 2000)):
        measure("{} charts, {} classes, {} rows".format(*shape), made_up(*shape))
