"""The docs' whole job, on real text."""

import ast
import csv
import json

import pytest

from logifold import Society
from tests.helpers import ROOT, python

JOB = ROOT / "docs" / "examples" / "weekly_job.py"
SERVE = """
import json, sys
sys.modules.update(dict.fromkeys(["logifold", "lightning", "transformers"]))
from runner import Committee
answers = Committee()(json.loads(sys.argv[1]))
print(json.dumps([answers["names"], answers["accepted"].tolist()]))
"""


@pytest.mark.long
def test_the_job_takes_under_25_lines_and_answers_strings(tmp_path, shared):
    pytest.importorskip("transformers", reason="needs logifold[huggingface]")
    source = JOB.read_text()
    code = source.splitlines()[ast.parse(source).body[0].end_lineno :]
    assert sum(bool(line) and not line.startswith("#") for line in code) < 25

    data = shared / "data" / "text" / "banking77"
    printed = python(JOB, data / "train.csv", cwd=tmp_path, timeout=1500).stdout
    assert "['activate_my_card']" in printed
    assert "The export that it replaces has accuracy" in printed
    assert "Pruning freed" in printed
    assert Society(tmp_path / "society").check() == []

    with (data / "test.csv").open(newline="", encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))[::5]
    texts = json.dumps([row["text"] for row in rows])
    names, accepted = json.loads(python("-c", SERVE, texts, cwd=tmp_path / "exported").stdout)
    right = [name == row["category"] for name, row, is_in in zip(names, rows, accepted, strict=True) if is_in]
    print(printed[-2000:], f"{len(right)} of {len(rows)} test rows are accepted, and {sum(right)} are right.")
    assert len(right) > len(rows) / 5
    assert sum(right) > 0.94 * len(right)
