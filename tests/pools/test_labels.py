import csv

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from logifold.pools import read_labels
from tests.pools.helpers import CLASSES, IDS, LABELS, NAMES, ONE_HOT, PROBS, refusal

DUMMIES = pd.get_dummies(pd.Series(NAMES))


def array(values):
    return lambda path: np.save(path, values)


def table(columns, **options):
    return lambda path: pd.DataFrame(columns).to_csv(path, **{"index": False} | options)


FORMS = {
    "positions.npy": array(LABELS),
    "bytes-wide.npy": array(LABELS.astype(np.uint8)),
    "big-endian.npy": array(LABELS.astype(">i4")),
    "floats.npy": array(LABELS.astype(np.float16)),
    "column.npy": array(LABELS[:, None]),
    "names.npy": array(NAMES),
    "bytes.npy": array(NAMES.astype("S")),
    "one-hot.npy": array(ONE_HOT.astype(np.float32)),
    "one-hot-truth.npy": array(ONE_HOT.astype(bool)),
    "names.npz": lambda path: np.savez(path, y=NAMES),
    "positions.pt": lambda path: torch.save(torch.tensor(LABELS), path),
    "names.pt": lambda path: torch.save(NAMES.tolist(), path),
    "floats.safetensors": lambda path: save_file({"y": torch.tensor(LABELS).bfloat16()}, path),
    "savetxt.txt": lambda path: np.savetxt(path, LABELS),
    "savetxt-header.txt": lambda path: np.savetxt(path, LABELS, fmt="%d", header="label"),
    "savetxt-one-hot.txt": lambda path: np.savetxt(path, ONE_HOT),
    "names.txt": table(NAMES, header=False),
    "names.csv": table({"true label": NAMES}),
    "names-default.csv": table(NAMES),
    "positions.csv": table({"class_id": LABELS}),
    "floats.csv": table({"y": LABELS * 1.0}),
    "exponents.csv": table({"y": LABELS * 1.0}, float_format="%.0E"),
    "remarks.csv": table({"label": NAMES, "remark": "seen"}),
    "index.csv": table(LABELS, index=True),
    "bare-index.csv": table(LABELS, index=True, header=False),
    "excel.csv": table({"label": NAMES}, encoding="utf-8-sig", lineterminator="\r\n\r\n"),
    "r.csv": table(pd.DataFrame({"x": NAMES}, range(1, 41)), index=True, quoting=csv.QUOTE_ALL),
    "one-hot.csv": table(ONE_HOT, header=False),
    "one-hot-default.csv": table(ONE_HOT),
    "one-hot-index.csv": table(ONE_HOT, index=True, header=False),
    "dummies.csv": table(DUMMIES),
    "dummies-prefixed.csv": table(DUMMIES.add_prefix("label_").astype(int), index=True, sep=";"),
    "dummies.parquet": DUMMIES.to_parquet,
    "positions.parquet": pd.DataFrame({"y": LABELS}).to_parquet,
    "categories.parquet": pd.DataFrame({"y": pd.Categorical(NAMES)}).to_parquet,
}
IDENTIFIED = {
    "id.csv": table({"id": IDS, "label": NAMES}),
    "id-last.csv": table({"label": LABELS, "patient": IDS}),
    "id-beside-index.csv": table({"image_id": IDS, "class_id": LABELS}, index=True),
    "id-bare.csv": table({"id": IDS, "label": NAMES}, header=False),
    "id-one-hot.csv": table(DUMMIES.assign(id=IDS)),
    "id.parquet": pd.DataFrame({"y": NAMES}, IDS).to_parquet,
}


@pytest.mark.parametrize("name", FORMS | IDENTIFIED)
def test_every_form_gives_the_clean_labels(tmp_path, name):
    (FORMS | IDENTIFIED)[name](tmp_path / name)
    labels, ids = read_labels(tmp_path / name, CLASSES)
    assert labels.dtype == torch.int64
    assert labels.tolist() == LABELS.tolist()
    assert ids == (IDS if name in IDENTIFIED else None)


@pytest.mark.parametrize(
    "classes",
    [
        ["no", "010", "1.10"],
        ["NaN", "a,b", "${x}"],
        ["靴", "NA", "None"],
        ["sea lion", "red fox", "polar bear"],
        ["2", "0", "1"],
        [7, -1, 0],
    ],
)
@pytest.mark.parametrize("header", [False, True])
def test_names_survive(tmp_path, classes, header):
    names = np.array(classes)[LABELS]
    table({"label": names}, header=header)(tmp_path / "y.csv")
    table({"id": range(40), "label": names}, header=header)(tmp_path / "ids.csv")
    pd.DataFrame({"label": names}).to_parquet(tmp_path / "y.parquet")
    np.save(tmp_path / "y.npy", names)
    for path in tmp_path.iterdir():
        assert read_labels(path, classes)[0].tolist() == LABELS.tolist(), path.name


def test_integers_are_positions_unless_the_classes_are_integers(tmp_path):
    np.save(tmp_path / "y.npy", [0, 1, 2])
    assert read_labels(tmp_path / "y.npy", ["2", "0", "1"])[0].tolist() == [0, 1, 2]
    assert read_labels(tmp_path / "y.npy", [2, 0, 1])[0].tolist() == [1, 2, 0]
    assert "classes themselves" in refusal(read_labels, tmp_path / "y.npy", [1, 2, 3])


def test_names_match_apart_from_what_cannot_be_seen(tmp_path):
    np.save(tmp_path / "y.npy", ["cafe\u0301", "sea\xa0lion "])
    assert read_labels(tmp_path / "y.npy", ["sea lion", "caf\xe9"])[0].tolist() == [1, 0]


def test_truth_values(tmp_path):
    np.save(tmp_path / "y.npy", [True, False])
    assert read_labels(tmp_path / "y.npy", ["healthy", "ill"])[0].tolist() == [1, 0]
    assert read_labels(tmp_path / "y.npy", ["true", "false"])[0].tolist() == [0, 1]


def test_dummies_may_lack_a_class(tmp_path):
    DUMMIES.to_csv(tmp_path / "y.csv")
    assert read_labels(tmp_path / "y.csv", ["owl", *CLASSES])[0].tolist() == (LABELS + 1).tolist()


def test_key_picks_the_column(tmp_path):
    table({"id": IDS, "guess": NAMES[::-1], "kind": NAMES})(tmp_path / "y.csv")
    assert "`key`" in refusal(read_labels, tmp_path / "y.csv", CLASSES)
    labels, ids = read_labels(tmp_path / "y.csv", CLASSES, key="kind")
    assert (labels.tolist(), ids) == (LABELS.tolist(), IDS)


REFUSED = {
    "unknown.npy": (array(["cat", "wolf"]), "row 1 has an unknown class: 'wolf'"),
    "from-one.npy": (array(LABELS + 1), "positions from 0 to 2"),
    "negative.npy": (array([0, -1]), "'-1'"),
    "fraction.npy": (array([0, 1.5]), "'1.5'"),
    "nan.npy": (array([0, np.nan]), "'nan'"),
    "mixed.npy": (array(["cat", "dog", "1"]), "names throughout"),
    "objects.npy": (array(NAMES.astype(object)), "astype(str)"),
    "soft.npy": (array(PROBS), "not one-hot"),
    "two-hot.npy": (array([[0, 1, 0], [1, 1, 0]]), "row 1 is not one-hot"),
    "narrow.npy": (array(ONE_HOT[:, :2]), "(rows, 3)"),
    "narrow.csv": (table(ONE_HOT[:, :2], header=False), "3 classes"),
    "soft.csv": (table(PROBS, header=False), "one-hot"),
    "one-dummy.csv": (table(DUMMIES[["cat"]], index=True), "named after the class 'cat'"),
    "blank.csv": (table({"id": IDS, "y": [*NAMES[:-1], None]}), "line 41"),
    "blank.parquet": (pd.DataFrame({"y": ["cat", None]}).to_parquet, "row 1"),
    "repeated-id.csv": (table({"id": [IDS[1], *IDS[1:]], "y": NAMES}), "several rows"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(tmp_path, name):
    save, cause = REFUSED[name]
    save(tmp_path / name)
    message = refusal(read_labels, tmp_path / name, CLASSES)
    assert name in message and cause in message
