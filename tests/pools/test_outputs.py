import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
import torch
from safetensors.torch import save_file

from logifold.errors import LogifoldError
from tests.pools.helpers import CLASSES, FRAME, IDS, LABELS, LOGITS, NAMES, PROBS, SHUFFLE, outputs, refusal

TENSOR = torch.tensor(LOGITS)
PLAIN = FRAME.to_csv(index=False)
BARE = FRAME.to_csv(index=False, header=False)
WITH_IDS = FRAME.assign(id=IDS)[["id", *CLASSES]]
NUMBERS = [str(number) for number in SHUFFLE + 100]


def text(content, encoding="utf-8"):
    return lambda path: path.write_bytes(content.encode(encoding))


def headed(*names):
    return text(FRAME.to_csv(index=False, header=list(names)))


FORMS = {
    "plain.npy": lambda path: np.save(path, LOGITS),
    "big-endian.npy": lambda path: np.save(path, LOGITS.astype(">f8")),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(LOGITS)),
    "long-double.npy": lambda path: np.save(path, LOGITS.astype(np.longdouble)),
    "plain.npz": lambda path: np.savez_compressed(path, LOGITS),
    "plain.pt": lambda path: torch.save(TENSOR, path),
    "grad.pt": lambda path: torch.save(TENSOR.clone().requires_grad_(), path),
    "dict.pth": lambda path: torch.save({"logits": TENSOR}, path),
    "lists.pt": lambda path: torch.save(LOGITS.tolist(), path),
    "plain.safetensors": lambda path: save_file({"x": TENSOR}, path),
    "plain.parquet": FRAME.to_parquet,
    "reordered.parquet": FRAME[["dog", "fox", "cat"]].to_parquet,
    "default-names.parquet": pd.DataFrame(LOGITS).to_parquet,
    "nullable.parquet": FRAME.astype("Float64").to_parquet,
    "lists.parquet": pd.DataFrame({"logits": list(LOGITS)}).to_parquet,
    "plain.CSV": text(PLAIN),
    "bare.csv": text(BARE),
    "index.csv": FRAME.to_csv,
    "bare-index.csv": text(FRAME.to_csv(header=False)),
    "default-names.csv": pd.DataFrame(LOGITS).to_csv,
    "saved-twice.csv": FRAME.reset_index(names="Unnamed: 0").to_csv,
    "batches.csv": pd.concat([FRAME[:16], FRAME[16:].reset_index(drop=True)]).to_csv,
    "reordered.csv": FRAME[["dog", "fox", "cat"]].to_csv,
    "prefixed.csv": FRAME[["dog", "fox", "cat"]].add_prefix("prob_").to_csv,
    "capitals.csv": FRAME[["dog", "fox", "cat"]].rename(columns=str.title).add_suffix(" score").to_csv,
    "remarks.csv": FRAME.assign(label=LABELS, guess=NAMES).to_csv,
    "remarks.parquet": pd.DataFrame(LOGITS, columns=["a", "b", "c"]).assign(guess=NAMES).to_parquet,
    "numbered.csv": headed("V1", "V2", "V3"),
    "other-names.csv": headed("a", "b", "c"),
    "excel.csv": text(PLAIN.replace(",", ";").replace("\n", ";;\r\n") + ";;;;\r\n", "utf-8-sig"),
    "bare-bom.csv": text(BARE, "utf-8-sig"),
    "blank-rows.csv": text("\n" + PLAIN.replace("\n", "\n\n,,\n")),
    "old-mac.csv": text(PLAIN.replace(",", ";").replace("\n", "\r")),
    "spaced.csv": text(PLAIN.replace(",", ", ").strip()),
    "tabs.tsv": text(FRAME.to_csv(sep="\t")),
    "quoted.csv": text(FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL)),
    "r-write-csv.csv": text(FRAME.rename(lambda row: str(row + 1)).to_csv(quoting=csv.QUOTE_NONNUMERIC)),
    "r-write-table.txt": text(
        FRAME.rename(lambda row: str(row + 1)).to_csv(
            sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC
        )
    ),
    "savetxt.txt": lambda path: np.savetxt(path, LOGITS),
    "savetxt-header.txt": lambda path: np.savetxt(path, LOGITS[:, ::-1], header="dog cat fox"),
    "savetxt-header.csv": lambda path: np.savetxt(path, LOGITS[:, ::-1], delimiter=",", header="dog,cat,fox"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_logits(tmp_path, name):
    FORMS[name](tmp_path / name)
    logits, ids = outputs(tmp_path / name)
    assert torch.equal(logits, TENSOR)
    assert ids is None
    assert logits.is_contiguous() and not logits.requires_grad


IDENTIFIED = {
    "first.csv": (text(WITH_IDS.to_csv(index=False)), {}, IDS),
    "last.csv": (text(FRAME.assign(ImageId=IDS).to_csv(index=False)), {}, IDS),
    "beside-index.csv": (WITH_IDS.to_csv, {}, IDS),
    "any-name.csv": (FRAME.assign(patient=IDS).to_csv, {}, IDS),
    "bare.csv": (text(WITH_IDS.to_csv(index=False, header=False)), {}, IDS),
    "default-names.csv": (pd.DataFrame(LOGITS, index=pd.Index(IDS, name="id")).to_csv, {}, IDS),
    "index.csv": (FRAME.set_axis(NUMBERS).to_csv, {}, NUMBERS),
    "numbers.csv": (FRAME.set_axis(pd.Index(NUMBERS, name="patient")).to_csv, {}, NUMBERS),
    "floats.csv": (FRAME.assign(id=SHUFFLE + 100.0).to_csv, {}, NUMBERS),
    "beside-remarks.csv": (FRAME.assign(guess=NAMES, patient=NUMBERS).to_csv, {}, NUMBERS),
    "named.csv": (WITH_IDS.assign(row=NUMBERS).to_csv, {"id": "row"}, NUMBERS),
    "position.csv": (text(FRAME.assign(x=NUMBERS).to_csv(index=False, header=False)), {"id": 3}, NUMBERS),
    "ignored.csv": (WITH_IDS.to_csv, {"id": False}, None),
    "column.parquet": (WITH_IDS.to_parquet, {}, IDS),
    "index.parquet": (FRAME.set_axis(SHUFFLE + 100).to_parquet, {}, NUMBERS),
    "named-index.parquet": (WITH_IDS.set_index("id").to_parquet, {}, IDS),
    "arrays.npz": (lambda path: np.savez(path, z=LOGITS, who=IDS), {"key": "z", "id": "who"}, IDS),
}


@pytest.mark.parametrize("name", IDENTIFIED)
def test_ids_are_found(tmp_path, name):
    save, settings, expected = IDENTIFIED[name]
    save(tmp_path / name)
    logits, ids = outputs(tmp_path / name, **settings)
    assert torch.equal(logits, TENSOR)
    assert ids == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_floats_are_read_exactly(tmp_path, dtype):
    torch.save(TENSOR.to(dtype), tmp_path / "x.pt")
    save_file({"x": TENSOR.to(dtype)}, tmp_path / "x.safetensors")
    for path in tmp_path.iterdir():
        assert torch.equal(outputs(path)[0].double(), TENSOR.to(dtype).double())


def test_rounded_probabilities(tmp_path):
    pd.DataFrame(PROBS, columns=CLASSES).to_csv(tmp_path / "x.csv", float_format="%.3f")
    logits, _ = outputs(tmp_path / "x.csv", kind="probs")
    assert np.allclose(logits.softmax(1), PROBS, atol=0.002)


def test_a_saturated_first_row_is_data(tmp_path):
    (tmp_path / "x.csv").write_text("1,0,0\n0.25,0.25,0.5\n")
    logits, _ = outputs(tmp_path / "x.csv", [0, 1, 2], "probs")
    assert logits.softmax(1).tolist() == [[1, 0, 0], [0.25, 0.25, 0.5]]


SECOND = pd.Series(PROBS[:, 0])
ONE_COLUMN = {
    "flat.npy": lambda path: np.save(path, SECOND.to_numpy()),
    "column.npy": lambda path: np.save(path, PROBS[:, :1]),
    "bare.csv": lambda path: np.savetxt(path, SECOND),
    "series.csv": SECOND.to_csv,
    "score.csv": text(SECOND.rename("model score").to_csv(index=False)),
    "second.csv": text(SECOND.rename("dog").to_csv(index=False)),
    "prefixed.csv": SECOND.rename("p_dog").to_csv,
    "first.csv": (1 - SECOND).rename("cat").to_csv,
    "first.parquet": (1 - SECOND).to_frame("cat").to_parquet,
    "ids.csv": text(SECOND.set_axis(IDS).to_csv(header=False)),
}


@pytest.mark.parametrize("name", ONE_COLUMN)
def test_one_column_for_two_targets(tmp_path, name):
    ONE_COLUMN[name](tmp_path / name)
    logits, _ = outputs(tmp_path / name, ["cat", "dog"], "probs")
    assert np.allclose(logits.softmax(1)[:, 1], SECOND)


@pytest.mark.parametrize(
    ("header", "targets", "order"),
    [
        (["no", "010", "1.10"], ["1.10", "no", "010"], [2, 0, 1]),
        (["NaN", "a,b", "${x}"], ["a,b", "${x}", "NaN"], [1, 2, 0]),
        (["靴", "sea lion", 'say "a;b"'], ['say "a;b"', "sea lion", "靴"], [2, 1, 0]),
        (["id", "image", "index"], ["index", "id", "image"], [2, 0, 1]),
        (["c0", "c1", "c2"], ["c2", "c0", "c1"], [2, 0, 1]),
        (["p_c0", "p_c1", "p_c2"], ["c2", "c0", "c1"], [2, 0, 1]),
        (["p0", "p1", "p2"], ["c2", "c0", "c1"], [0, 1, 2]),
        (["0", "1", "2"], ["c2", "c0", "c1"], [0, 1, 2]),
        (["0", "1", "2"], [2, 1, 7], [0, 1, 2]),
        (["1", "2", "3"], [3, 1, 2], [2, 0, 1]),
        (["2", "0", "1"], [0, 1, 2], [1, 2, 0]),
        (["V1", "V2", "V3"], [0, 1, 2], [0, 1, 2]),
        (["X010", "X7", "X20"], ["20", "010", "7"], [2, 0, 1]),
        (["cat", "canids", "owl"], ["cat", ["dog", "fox"], "owl"], [0, 1, 2]),
        (["dog+fox", "owl", "cat"], ["cat", ["dog", "fox"], "owl"], [2, 0, 1]),
    ],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_a_header_aligns_the_columns(tmp_path, header, targets, order, separator):
    pd.DataFrame(LOGITS, columns=header).to_csv(tmp_path / "x.csv", sep=separator)
    assert torch.equal(outputs(tmp_path / "x.csv", targets)[0], TENSOR[:, order])


AMBIGUOUS = {
    "header": (pd.DataFrame(LOGITS).to_csv(index=False), CLASSES, {"header": True}, LOGITS),
    "first row": ("0,1,2\n5,4,6\n", CLASSES, {"header": False}, [[0, 1, 2], [5, 4, 6]]),
    "names": ("1.10,010\n0.5,2\n", ["010", "1.10"], {"header": True}, [[2, 0.5]]),
    "index": ("0,.5\n1,.25\n2,.75\n", ["a", "b"], {"id": 0}, [[0, 0.5], [0, 0.25], [0, 0.75]]),
    "output": ("0,.5\n1,.25\n2,.75\n", ["a", "b"], {"id": False}, [[0, 0.5], [1, 0.25], [2, 0.75]]),
    "commas": ("-1,25\n-1,5\n", ["a", "b"], {"separator": ","}, [[-1, 25], [-1, 5]]),
    "bars": ("0.5|1.5\n2.5|1\n", ["a", "b"], {"separator": "|"}, [[0.5, 1.5], [2.5, 1]]),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_file_names_the_key_that_settles_it(tmp_path, name):
    content, targets, settings, expected = AMBIGUOUS[name]
    (tmp_path / "x.csv").write_text(content)
    assert f"`{next(iter(settings))}" in refusal(outputs, tmp_path / "x.csv", targets)
    assert np.array_equal(outputs(tmp_path / "x.csv", targets, **settings)[0], expected)


def spoiled(value, row=7):
    values = LOGITS.copy()
    values[row, 1] = value
    return values


def truncated(name):
    def save(path):
        FORMS[name](path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    return save


REFUSED = {
    "missing.npy": (lambda path: None, "no such file"),
    "folder.csv": (Path.mkdir, "no such file"),
    "book.xlsx": (text("x"), "format is unknown"),
    "nan.npy": (lambda path: np.save(path, spoiled(np.nan)), "row 7 holds NaN"),
    "infinite.npy": (lambda path: np.save(path, spoiled(np.inf)), "row 7 holds NaN or infinity"),
    "nan.parquet": (pd.DataFrame(spoiled(np.nan)).to_parquet, "row 7 holds NaN"),
    "bad-cell.parquet": (FRAME.assign(cat=["0.5"] * 39 + ["?"]).to_parquet, "row 39 of the column 'cat'"),
    "nan.csv": (pd.DataFrame(spoiled(np.nan)).to_csv, "line 9 has ''"),
    "first-nan.csv": (text(pd.DataFrame(spoiled(np.nan, 0)).to_csv(header=False, na_rep="NA")), "line 1"),
    "narrow.npy": (lambda path: np.save(path, LOGITS[:, :2]), "(rows, 3)"),
    "transposed.npy": (lambda path: np.save(path, LOGITS.T), "(rows, 3)"),
    "scalar.npy": (lambda path: np.save(path, 1.0), "no rows"),
    "no-rows.npy": (lambda path: np.save(path, LOGITS[:0]), "no rows"),
    "complex.npy": (lambda path: np.save(path, LOGITS + 1j), "complex"),
    "objects.npy": (lambda path: np.save(path, LOGITS.astype(object)), "unpickling"),
    "objects.npz": (lambda path: np.savez(path, LOGITS.astype(object)), "unpickling"),
    "objects.pt": (lambda path: torch.save(FRAME, path), "unpickling"),
    "batches.pt": (lambda path: torch.save(TENSOR.split(8), path), "torch.cat"),
    "several.npz": (lambda path: np.savez(path, a=LOGITS, b=PROBS), "Set `key` to one of: 'a', 'b'"),
    "empty.csv": (text("\n"), "empty"),
    "header-only.csv": (text("fox,cat,dog\n"), "no rows"),
    "padded-title.csv": (text("Predictions,,\n" + BARE), "title"),
    "notes.csv": (text(PLAIN + "made on Monday\n"), "line 42"),
    "two-headers.csv": (text(PLAIN + PLAIN), "line 42 has 'fox'"),
    "decimal-commas.csv": (text(FRAME.to_csv(decimal=",")), "Decimal commas"),
    "percent.csv": (text("fox,cat,dog\n10%,20%,70%\n"), "percentages"),
    "utf-16.csv": (text(PLAIN, "utf-16"), "UTF-8"),
    "open-quote.csv": (text(PLAIN + '"1,2,3\n'), "damaged"),
    "some-classes.csv": (FRAME[["dog", "cat"]].to_csv, "'dog', 'cat', as the chart's `targets`"),
    "id-for-a-class.csv": (text(WITH_IDS.drop(columns="fox").to_csv(index=False)), "2 columns"),
    "index-for-a-class.csv": (text(FRAME[["dog", "cat"]].to_csv(header=False)), "`id: 0`"),
    "extra.csv": (FRAME.assign(wolf=0.5).to_csv, "'wolf'"),
    "repeated-patient.csv": (FRAME.assign(patient=[IDS[1], *IDS[1:]]).to_csv, "several rows"),
    "unknown-class.csv": (headed("fox", "cat", "wolf"), "'wolf'"),
    "repeated-class.csv": (headed("fox", "cat", "cat"), "does not match"),
    "repeated-id.csv": (WITH_IDS.assign(id=[IDS[1], *IDS[1:]]).to_csv, "'img_001.png' is on several rows"),
    "blank-id.csv": (WITH_IDS.assign(id=[*IDS[:-1], None]).to_csv, "row 39 has no id"),
    "blank-id.parquet": (WITH_IDS.assign(id=[*IDS[:-1], None]).to_parquet, "row 39 has no id"),
    "two-ids.csv": (WITH_IDS.assign(row=NUMBERS).to_csv, "`id`"),
}
for suffix in ("npy", "npz", "pt", "safetensors", "parquet"):
    REFUSED[f"cut.{suffix}"] = (truncated(f"plain.{suffix}"), "damaged")
    REFUSED[f"empty.{suffix}"] = (text(""), "damaged")
    REFUSED[f"text.{suffix}"] = (text(PLAIN), "damaged")


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_chart_the_file_and_the_cause(tmp_path, name):
    save, cause = REFUSED[name]
    save(tmp_path / name)
    message = refusal(outputs, tmp_path / name)
    assert "'net'" in message and name in message
    assert cause in message.replace(str(tmp_path / name), "")


@pytest.mark.parametrize(
    ("header", "targets", "cause"),
    [
        ([0, 1, 2], [2, 0, 1], "classes or mere positions"),
        (["p0", "p1", "p2"], [2, 0, 1], "classes or mere positions"),
        (["c0", "c1", "c2"], ["c3", "c4", "c5"], "does not match"),
        (["canids", "cat", "owl"], ["cat", ["dog", "fox"], "owl"], "does not match"),
        (["p_cat"], ["cat", "dog"], "second target"),
        (["c0"], ["cat", "dog"], "second target"),
    ],
)
def test_a_header_at_odds_with_the_targets_is_refused(tmp_path, header, targets, cause):
    pd.DataFrame(LOGITS[:, : len(header)], columns=header).to_csv(tmp_path / "x.csv")
    assert cause in refusal(outputs, tmp_path / "x.csv", targets, classes=["c0", "c1", "c2"])


@pytest.mark.parametrize("kind", ["probs", "log-probs"])
def test_scores_are_not_probabilities(tmp_path, kind):
    np.save(tmp_path / "x.npy", LOGITS)
    assert "declare them as logits" in refusal(outputs, tmp_path / "x.npy", kind=kind)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"id": "patient"}, "no id column 'patient'"),
        ({"id": 9}, "no id column 9"),
        ({"id": 0}, "holds outputs"),
        ({"header": 0}, "true or false"),
        ({"separator": ";;"}, "one character"),
    ],
)
def test_wrong_settings(tmp_path, settings, cause):
    (tmp_path / "x.csv").write_text(PLAIN)
    assert cause in refusal(outputs, tmp_path / "x.csv", **settings)


@pytest.mark.parametrize(
    ("row", "misread", "cause"),
    [("0.5,2.5", [0.5, 2.5, np.nan], "line 42 has 2"), ('0.5,"1"5,2', [0.5, 15, 2], "damaged")],
)
def test_rows_that_pandas_would_misread(tmp_path, row, misread, cause):
    (tmp_path / "x.csv").write_text(f"{PLAIN}{row}\n")
    assert np.array_equal(pd.read_csv(tmp_path / "x.csv").iloc[-1], misread, equal_nan=True)
    assert cause in refusal(outputs, tmp_path / "x.csv")


def test_a_stray_quote_that_pyarrow_would_misread(tmp_path):
    (tmp_path / "x.csv").write_text(f'{PLAIN}0.5,"1"5,2\n')
    assert pyarrow.csv.read_csv(tmp_path / "x.csv")["cat"][-1].as_py() == 15
    assert "damaged" in refusal(outputs, tmp_path / "x.csv")


@pytest.mark.parametrize(
    ("content", "separator"), [("-0.5   1.5\n 2.5 -1.0\n", " "), ("-0.5;1.5;;\n2.5;-1.0\n", ";")]
)
def test_files_that_pyarrow_would_refuse(tmp_path, content, separator):
    (tmp_path / "x.txt").write_text(content)
    options = pyarrow.csv.ParseOptions(delimiter=separator)
    with pytest.raises(pyarrow.ArrowInvalid):
        pyarrow.csv.read_csv(tmp_path / "x.txt", parse_options=options)
    assert outputs(tmp_path / "x.txt", ["a", "b"], separator=separator)[0].tolist() == [
        [-0.5, 1.5],
        [2.5, -1],
    ]


def test_a_long_table_keeps_its_ids_as_text_and_its_line_numbers(tmp_path):
    ids = [f"{row}.10" for row in range(400)]
    content = pd.concat([FRAME] * 10).assign(version=ids).to_csv(index=False)
    (tmp_path / "x.csv").write_text(content)
    logits, found = outputs(tmp_path / "x.csv", id="version")
    assert torch.equal(logits, TENSOR.repeat(10, 1)) and found == ids
    (tmp_path / "x.csv").write_text(content + "\n0.5,NA,0.5,last\n")
    assert "line 403 has 'NA'" in refusal(outputs, tmp_path / "x.csv", id="version")


def test_numbers_in_brackets_are_not_taken_for_ids(tmp_path):
    (tmp_path / "x.csv").write_text("(0.5),0.5\n(1.5),1.5\n(2.5),2.5\n")
    assert "(0.5)" in refusal(outputs, tmp_path / "x.csv", ["cat", "dog"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["npy", "npz", "pt", "safetensors", "parquet", "CSV"])
def test_damaged_bytes_are_read_or_refused(tmp_path, suffix):
    path = tmp_path / f"plain.{suffix}"
    FORMS[path.name](path)
    clean, draw, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = bytearray(clean)
        for place in draw.integers(-200, 200, size=2):
            damaged[place] = draw.integers(256)
        path.write_bytes(damaged)
        try:
            assert outputs(path)[0].isfinite().all()
        except LogifoldError as error:
            assert path.name in str(error)
            refused += 1
    assert refused


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(Trap(), tmp_path / "x.pt")
    np.save(tmp_path / "x.npy", np.array([Trap()]))
    for name in ("x.pt", "x.npy"):
        assert "unpickling" in refusal(outputs, tmp_path / name)
    assert not (tmp_path / "ran").exists()
