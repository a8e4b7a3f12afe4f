"""The result files of a command, written together or not at all."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from logifold.files import transaction
from logifold.report.evaluation import Evaluation
from logifold.voting.vote import Vote


def cell(text: object) -> str:
    """Text that a spreadsheet will not run as a formula. Plain numbers and lone signs stay as they are.

    >>> cell("=1+1"), cell("-1"), cell("cat")
    ("'=1+1", '-1', 'cat')
    """
    text = str(text)
    formula = re.match(r"\s*[=+\-@].|[\t\r]", text, re.DOTALL) and not re.fullmatch(r"[+-]\d+(\.\d+)?", text)
    return f"'{text}" if formula else text


def predictions_csv(vote: Vote, rows: Sequence[object] | None = None) -> bytes:
    """``row,prediction,confidence,accepted`` in input order. Rows are numbered from 0 unless named."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["row", "prediction", "confidence", "accepted"])
    names = [cell(name) for name in vote.classes]
    columns = (vote.prediction.tolist(), vote.confidence.tolist(), vote.accepted.tolist())
    for row, prediction, confidence, accepted in zip(rows or range(len(vote)), *columns, strict=True):
        writer.writerow([cell(row), names[prediction], f"{confidence:.6f}", str(accepted).lower()])
    return text.getvalue().encode()


def write_files(out: Path, files: Mapping[str, bytes]) -> None:
    """Put the files in the folder, replacing earlier ones only once all are written."""
    with transaction(out) as staged:
        for name, data in files.items():
            staged.write(out / name, data)


def result_files(evaluation: Evaluation, rows: Sequence[object] | None = None) -> dict[str, bytes]:
    """The contents of the results, by file name."""
    return {
        "predictions.csv": predictions_csv(evaluation.vote, rows),
        "report.json": json.dumps(evaluation.report(), indent=1, ensure_ascii=False).encode(),
        # An id may be a file's name that is not valid UTF-8.
        "report.html": evaluation.html().encode(errors="replace"),
    }
