import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from logifold.pools import output_cache, read_pool
from logifold.voting.evidence import mark_calibration
from logifold.voting.outputs import chunks
from logifold.voting.row_checks import warn_if_chance
from tests.pools.helpers import FRAME, IDS, LABELS, LOGITS, NAMES, SHUFFLE, chart, pool, refusal, write_pool

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TENSOR = torch.tensor(LOGITS)
BOTH = {"val": "y.csv", "test": "y.csv"}


@pytest.fixture(params=[output_cache.MEMORY_BUDGET, 0], ids=["held", "on-disk"])
def budget(request, monkeypatch):
    monkeypatch.setattr(output_cache, "MEMORY_BUDGET", request.param)


@pytest.fixture
def tables(tmp_path):
    """Labels and outputs with ids, in order and shuffled."""
    pd.DataFrame({"id": IDS, "label": NAMES}).to_csv(tmp_path / "y.csv", index=False)
    FRAME.assign(id=IDS).to_csv(tmp_path / "ordered.csv", index=False)
    FRAME.assign(id=IDS).iloc[SHUFFLE].to_csv(tmp_path / "shuffled.csv")
    FRAME.set_axis(IDS)[::-1].to_parquet(tmp_path / "reversed.parquet")
    return tmp_path


def test_the_clean_pool(tmp_path):
    clean = read_pool(write_pool(tmp_path), seed=3)
    assert clean.evidence.labels.tolist() == LABELS.tolist()
    assert torch.equal(clean.evidence.calibration, mark_calibration(len(LABELS), seed=3))
    assert torch.equal(clean.evidence.logits["net"], TENSOR) and torch.equal(clean.test["net"], TENSOR)
    assert clean.test_labels is None and clean.test_ids is None


def test_ids_align_the_rows_in_every_chunk(tables, budget):
    files = ["shuffled.csv", "reversed.parquet", "ordered.csv"]
    aligned = pool(tables, labels=BOTH, charts=[chart(file, file) for file in files])
    assert aligned.test_ids == IDS
    assert aligned.test_labels.tolist() == LABELS.tolist()
    for file in files:
        assert torch.equal(aligned.evidence.logits[file], TENSOR)
        for rows, chunk in chunks(aligned.test, 2**20):
            assert torch.equal(chunk[file], TENSOR[rows])


def test_without_test_labels_the_first_chart_sets_the_order(tables):
    aligned = pool(
        tables, labels={"val": "y.csv"}, charts=[chart("a", "shuffled.csv"), chart("b", "ordered.csv")]
    )
    assert aligned.test_ids == [IDS[row] for row in SHUFFLE]
    assert torch.equal(aligned.test["b"], TENSOR[SHUFFLE])


def test_a_file_without_ids_among_files_in_several_orders(tables):
    assert pool(tables, charts=[chart("a", "ordered.csv"), chart()]).test_ids == IDS
    with pytest.warns(UserWarning, match="net.npy.*order of the labels"):
        mixed = pool(tables, labels=BOTH, charts=[chart("a", "shuffled.csv"), chart()])
    assert torch.equal(mixed.test["a"], mixed.test["net"])
    charts = [chart("a", "shuffled.csv"), chart("b", "ordered.csv")]
    assert "labels.npy) has no ids" in refusal(pool, tables, charts=charts)


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_file_without_ids_in_another_charts_order_is_refused(tables, split):
    np.save(tables / "x.npy", LOGITS[SHUFFLE])
    charts = [chart("a", "ordered.csv", **{split: "shuffled.csv"}), chart("b", **{split: "x.npy"})]
    assert "seem to be in the order of Chart 'a'" in refusal(pool, tables, labels=BOTH, charts=charts)


def test_other_ids_are_refused_unless_ignored(tables):
    FRAME.assign(id=[*IDS[:-1], "other.png"]).to_csv(tables / "x.csv")
    message = refusal(pool, tables, labels=BOTH, charts=[chart(file="x.csv")])
    assert "x.csv) lacks the id 'img_039.png' and has the extra id 'other.png'" in message
    assert torch.equal(pool(tables, labels=BOTH, charts=[chart(file="x.csv", id=False)]).test["net"], TENSOR)


def test_a_fresh_index_beside_the_index_of_a_split_is_no_id(tmp_path):
    pd.Series(NAMES, 3 * SHUFFLE).to_csv(tmp_path / "y.csv")
    FRAME.to_csv(tmp_path / "x.csv")
    assert torch.equal(pool(tmp_path, labels=BOTH, charts=[chart(file="x.csv")]).test["net"], TENSOR)


def test_a_counting_index_beside_the_same_numbers_shuffled(tmp_path):
    pd.Series(NAMES).to_csv(tmp_path / "y.csv")
    FRAME.iloc[SHUFFLE].to_csv(tmp_path / "x.csv")
    changes = {"labels": BOTH, "charts": [chart(file="x.csv")]}
    assert "`id: 0`" in refusal(pool, tmp_path, **changes)
    assert torch.equal(pool(tmp_path, id=0, **changes).test["net"], TENSOR)


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_wrong_number_of_rows(tmp_path, split):
    np.save(tmp_path / "short.npy", LOGITS[:30])
    message = refusal(pool, tmp_path, charts=[chart(), chart("b", **{split: "short.npy"})])
    assert "'b'" in message and "short.npy) has 30 rows" in message and "has 40" in message


def test_a_header_that_looks_like_a_label(tmp_path):
    pd.Series(LABELS).to_csv(tmp_path / "y.csv", index=False)
    assert "`header: true`" in refusal(pool, tmp_path, labels=BOTH)
    assert pool(tmp_path, labels=BOTH | {"header": True}).test_labels.tolist() == LABELS.tolist()


def test_one_archive_for_both_splits(tmp_path):
    np.savez(tmp_path / "x.npz", a=LOGITS, b=LOGITS[:5])
    both = pool(tmp_path, charts=[chart(file="x.npz", key={"val": "a", "test": "b"})])
    assert torch.equal(both.test["net"], TENSOR[:5])


@pytest.mark.parametrize("form", [LOGITS, np.asfortranarray(LOGITS), LOGITS.astype(">f8")])
def test_slices_of_an_array(tmp_path, budget, form):
    np.save(tmp_path / "x.npy", form)
    test = pool(tmp_path, charts=[chart(file="x.npy")]).test
    assert torch.equal(test.read("net", slice(7, 19)), TENSOR[7:19])


def test_a_large_array_is_checked_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(output_cache, "MEMORY_BUDGET", 0)
    np.save(tmp_path / "x.npy", LOGITS)
    test = pool(tmp_path, charts=[chart(test="x.npy")]).test
    np.save(tmp_path / "x.npy", np.where(np.arange(40)[:, None] == 33, np.nan, LOGITS))
    assert "x.npy): row 33 holds NaN" in refusal(test.read, "net", slice(30, 40))
    np.save(tmp_path / "x.npy", LOGITS[:9])
    assert "changed" in refusal(test.read, "net", slice(0, 5))


def test_the_wrong_width_is_refused_at_once(tmp_path, budget):
    np.save(tmp_path / "x.npy", LOGITS[:, :2])
    assert "not (40, 2)" in refusal(pool, tmp_path, charts=[chart(test="x.npy")])


def test_a_chart_with_no_row_of_its_own(tmp_path):
    np.save(tmp_path / "x.npy", LOGITS[:, :2])
    charts = [chart(targets=["fox", "cat", "dog"]), chart("birds", "x.npy", targets=["owl", "hen"])]
    classes = ["fox", "cat", "dog", "owl", "hen"]
    assert "'birds' has no validation row" in refusal(pool, tmp_path, classes=classes, charts=charts)
    assert "No chart knows the class 'owl'" in refusal(pool, tmp_path, classes=classes, charts=charts[:1])


@pytest.mark.parametrize("misordered", [LOGITS[SHUFFLE], LOGITS[:, [1, 2, 0]]])
def test_a_misordered_chart_is_warned_of(tmp_path, misordered):
    np.save(tmp_path / "x.npy", misordered)
    with pytest.warns(UserWarning, match="'b' is no better than chance"):
        pool(tmp_path, charts=[chart(), chart("b", "x.npy")])


def test_chance_allows_for_unbalanced_classes_and_few_rows():
    labels = (torch.arange(1000) < 50).long()
    logits, targets = torch.eye(2)[labels], ((0,), (1,))
    warn_if_chance("few", logits[[45, 46, 47, 60, 61, 62]], targets, torch.tensor([1, 1, 1, 0, 0, 1]), 2)
    warn_if_chance("one class", logits[:9], targets, labels[:9], 2)
    with pytest.warns(UserWarning, match="right on 90.0%"):
        warn_if_chance("reversed", logits.flip(0), targets, labels, 2)


def test_the_real_pools(shared):
    for path in (shared / "pools").glob("*.yaml"):
        real = read_pool(path)
        assert {len(real.test[name]) for name in real.evidence.atlas.charts} == {len(real.test_labels)}


@pytest.mark.long
def test_arrays_need_no_pandas(tmp_path):
    code = "import sys; from logifold.pools import read_pool; read_pool(sys.argv[1]); "
    code += "assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, write_pool(tmp_path)], check=True)
