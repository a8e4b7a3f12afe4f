"""The result files of a command, written together or not at all."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from logifold.files import transaction
from logifold.report.evaluation import Evaluation
from logifold.voting.vote import Vote

#: The files of `result_files` beyond those of `vote_files`.
REPORT_FILES = ("wrong_labels.csv", "report.json", "report.html")


def cell(text: object) -> str:
    """Text that a spreadsheet will not run as a formula. Plain numbers and lone signs stay as they are.

    >>> cell("=1+1"), cell("-1"), cell("cat")
    ("'=1+1", '-1', 'cat')
    """
    text = str(text)
    formula = re.match(r"\s*[=+\-@].|[\t\r]", text, re.DOTALL) and not re.fullmatch(r"[+-]\d+(\.\d+)?", text)
    return f"'{text}" if formula else text


def _csv(header: Iterable[object], lines: Iterable[Iterable[object]]) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(cell, header))
    writer.writerows(lines)
    # An id may be a file's name that is not valid UTF-8.
    return text.getvalue().encode(errors="replace")


def json_file(content: object) -> bytes:
    """Plain data as a result file holds it."""
    return json.dumps(content, indent=1, ensure_ascii=False).encode()


def predictions_csv(vote: Vote, rows: Sequence[object] | None = None) -> bytes:
    """``row,prediction,confidence,accepted`` in input order. Rows are numbered from 0 unless named."""
    names = [cell(name) for name in vote.classes]
    columns = (vote.prediction.tolist(), vote.confidence.tolist(), vote.accepted.tolist())
    lines = (
        (cell(row), names[prediction], f"{confidence:.6f}", str(accepted).lower())
        for row, prediction, confidence, accepted in zip(rows or range(len(vote)), *columns, strict=True)
    )
    return _csv(["row", "prediction", "confidence", "accepted"], lines)


def vote_files(vote: Vote, rows: Sequence[object] | None, probabilities: bool) -> dict[str, bytes]:
    """``predictions.csv``, ``probabilities.csv`` if asked for, and ``prior.json`` if there is one."""
    files = {"predictions.csv": predictions_csv(vote, rows)}
    if probabilities:
        pairs = zip(rows or range(len(vote)), vote.probabilities.numpy(), strict=True)
        lines = ([cell(row), *(f"{share:.7g}" for share in shares.tolist())] for row, shares in pairs)
        files["probabilities.csv"] = _csv(["row", *vote.classes], lines)
    return files | ({"prior.json": json_file(vote.prior)} if vote.prior else {})


def write_files(out: Path, files: Mapping[str, bytes]) -> None:
    """Replace files, once all are written, in a folder that is not the user's. Theirs takes `fill_folder`."""
    with transaction(out) as staged:
        for name, data in files.items():
            staged.write(out / name, data)


def result_files(evaluation: Evaluation, probabilities: bool = False) -> dict[str, bytes]:
    """The contents of the results, by file name."""
    keys = ["id", "label", "likelier", "label_probability", "likelier_probability"]
    suspects = (
        [cell(row[key]) for key in keys[:3]] + [f"{row[key]:.6f}" for key in keys[3:]]
        for row in evaluation.wrong_labels
    )
    return vote_files(evaluation.vote, evaluation.ids, probabilities) | {
        "wrong_labels.csv": _csv(keys, suspects),
        "report.json": json_file(evaluation.report()),
        "report.html": evaluation.html().encode(errors="replace"),
    }
