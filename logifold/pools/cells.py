"""What the text of a cell looks like."""

import re
import unicodedata
from collections.abc import Collection, Sequence

# Decimal commas and percentages count, so that they are refused as numbers rather than taken for ids.
_NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?%?|nan|inf|infinity)", re.IGNORECASE)
TRUTH_VALUES = {"true": 1, "false": 0}
_WHOLE = re.compile(r"[-+]?\d+")
_WORD = re.compile(r"\d+|[^\W\d_]+")
_ID_WORDS = {"id", "ids", "uid", "uuid", "index", "idx", "row", "file", "filename", "path", "image", "sample"}


#: By their `words` joined, the names of the columns that tables of predictions hold beside the outputs.
LABEL_NAMES = {
    "label",
    "labels",
    "target",
    "y",
    "ytrue",
    "truth",
    "groundtruth",
    "actual",
    "truelabel",
    "trueclass",
    "class",
}
FOLD_NAMES = {"fold", "kfold", "foldid", "cvfold", "foldindex", "foldnumber"}
PREDICTION_NAMES = {
    "pred",
    "preds",
    "prediction",
    "predicted",
    "ypred",
    "predclass",
    "predlabel",
    "predictedclass",
    "predictedlabel",
    "correct",
}
SCORE_NAMES = {"confidence", "conf", "maxprob", "entropy", "loss", "weight", "sampleweight", "margin"}


def is_named(name: str | None, names: Collection[str]) -> bool:
    """Whether a column's name is one of some, apart from its case and punctuation.

    >>> is_named("y_true", LABEL_NAMES), is_named("Fold ID", FOLD_NAMES)
    (True, True)
    """
    return "".join(words(name or "")) in names


def is_number(cell: str) -> bool:
    """Whether the cell is a number."""
    return bool(_NUMBER.fullmatch(cell))


def is_whole(cell: str) -> bool:
    """Whether the cell is a number written with no point."""
    return bool(_WHOLE.fullmatch(cell))


def is_fraction(cell: str) -> bool:
    """Whether the cell is a number written as a float."""
    return is_number(cell) and not is_whole(cell)


def is_between_integers(cell: str) -> bool:
    """Whether the cell is a number such as 0.25, unlike 3 and 3.0."""
    return is_number(cell) and not float(cell.replace(",", ".").removesuffix("%")).is_integer()


def is_missing(cell: str) -> bool:
    """Whether the cell is how pandas, R or a spreadsheet writes a missing number."""
    return cell.upper() in ("", "NA", "N/A", "#N/A", "NULL", "NONE")


def is_text(cell: str) -> bool:
    """Whether the cell is no attempt at a number, as ``(0.25)`` is."""
    return not (is_number(cell) or is_missing(cell) or re.fullmatch(r"\W*\d+\.\d+\W*", cell))


def mostly(truths: Sequence[bool]) -> bool:
    """Whether more than half hold, so that one bad cell does not change what its column is."""
    return 2 * sum(truths) > len(truths)


def counts_from(cells: Sequence[str]) -> int | None:
    """The start of cells that count 0, 1, 2, as pandas does, or 1, 2, 3, as R does."""
    return next((start for start in (0, 1) if all(c == str(n) for n, c in enumerate(cells, start))), None)


def words(name: str) -> tuple[str, ...]:
    """A name without its case and punctuation.

    >>> words("P(Sea.lion2)")
    ('p', 'sea', 'lion', '2')
    """
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", name).casefold()))


def is_id_name(name: str) -> bool:
    """Whether a column's name says that it identifies the rows.

    >>> [is_id_name(name) for name in ("ID", "ImageId", "file_name", "squid")]
    [True, True, True, False]
    """
    parts = words(re.sub(r"(?<=[a-z])(?=I[dD]$)", " ", name))
    return not _ID_WORDS.isdisjoint([*parts[-1:], "".join(parts)])
