import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from logifold import LogifoldError, Society
from logifold.cli import main
from logifold.pools import read_pool
from tests.pools.helpers import outputs

PETS = ["cat", "dog", "fox"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(rows=120, seed=0, classes=PETS, prefix="logit_", start=0):
    """The labels depend only on the row, so every model's table has the same ones."""
    labels = np.arange(start, start + rows) % len(classes)
    values = (
        np.random.default_rng(seed).normal(size=(rows, len(classes))) + 2.5 * np.eye(len(classes))[labels]
    ).round(4)
    frame = pd.DataFrame(values, columns=[f"{prefix}{name}" for name in classes])
    frame.insert(0, "id", [f"{n:04d}" for n in range(start, start + rows)])
    frame.insert(1, "fold", np.arange(rows) % 4)
    frame.insert(2, "target", [classes[label] for label in labels])
    frame.insert(3, "pred", [classes[said] for said in values.argmax(1)])
    return frame, values


def read(text, classes=PETS, **settings):
    Path("t.csv").write_text(text)
    return outputs("t.csv", classes, name="t", classes=classes, **settings)


def with_totals(frame, name, total):
    row = {key: total(column) for key, column in frame.items() if column.dtype == float}
    return pd.concat([frame.astype({"fold": str}), pd.DataFrame([{"id": name, **row}])])


SAVED = {
    "plain": lambda frame: frame.to_csv(index=False),
    "shuffled columns": lambda frame: frame.iloc[:, ::-1].to_csv(index=False),
    "notes, mostly empty": lambda frame: frame.assign(notes=["blurry, dark"] + [""] * 119).to_csv(
        index=False
    ),
    "an empty last column": lambda frame: frame.assign(notes="").to_csv(index=False),
    "a patient and a confidence": lambda frame: frame.assign(
        patient_id=np.arange(120) // 3, confidence=0.75
    ).to_csv(index=False),
    "a title": lambda frame: "Predictions, run 3\n\n" + frame.to_csv(index=False),
    "a padded title": lambda frame: "Predictions;;;;;;\n" + frame.to_csv(index=False, sep=";", decimal=","),
    "sep=": lambda frame: "sep=;\n" + frame.to_csv(index=False, sep=";"),
    "decimal commas": lambda frame: frame.to_csv(index=False, sep=";", decimal=","),
    "totals": lambda frame: with_totals(frame, "Total", np.sum).to_csv(index=False),
    "means": lambda frame: (
        with_totals(frame, "Average", np.mean)
        .round(2)
        .tail(1)
        .to_csv(index=False, header=False)
        .join([frame.to_csv(index=False), ""])
    ),
    "unnamed totals": lambda frame: with_totals(frame, "", np.sum).to_csv(index=False),
}


@pytest.mark.parametrize("prefix", ["logit_", ""])
@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_keep_it(way, prefix):
    frame, values = table(prefix=prefix)
    logits, ids = read(SAVED[way](frame))
    assert np.array_equal(logits, values) and ids == frame["id"].tolist()


@pytest.mark.parametrize(
    "classes",
    [["<=50K", ">50K"], ["-1", "0", "1"], ["C", "C++", "C#"], ["a", "A", "b"], ["label", "id2", "fold"]],
)
def test_class_names_are_matched_exactly(classes):
    frame, values = table(classes=classes, prefix="p_")
    assert np.array_equal(read(frame.iloc[:, ::-1].to_csv(index=False), classes)[0], values)


def test_what_is_ambiguous_names_the_columns_and_the_setting():
    frame, values = table()
    both = frame.join(table(seed=1, prefix="prob_")[0].iloc[:, 4:]).to_csv(index=False)
    with pytest.raises(LogifoldError, match=r"'logit_\*', 'prob_\*'.*`key`"):
        read(both)
    assert np.array_equal(read(both, key="logit_*")[0], values)
    with pytest.raises(LogifoldError, match=r"no column 'logits'\. Its columns are 'id'"):
        read(both, key="logits")
    with pytest.raises(LogifoldError, match="3 columns of outputs but 2 targets"):
        read(frame.to_csv(index=False), PETS[:2])
    with pytest.raises(LogifoldError, match="totals or a sample"):
        read(with_totals(frame, "Total", np.max).to_csv(index=False))


@pytest.mark.parametrize("name", ["label", "survived"])
def test_a_label_is_never_read_as_a_logit(name):
    frame = pd.DataFrame({name: np.arange(40) % 2 * 1.0, "score": np.linspace(-2, 2, 40)})
    if name == "survived":
        with pytest.raises(LogifoldError, match=r"like labels.*'score'.*`key`"):
            read(frame.to_csv(index=False), [0, 1])
    logits, _ = read(frame.to_csv(index=False), [0, 1], key="score" if name == "survived" else None)
    assert np.allclose(logits[:, 1] - logits[:, 0], frame["score"])


def test_a_frame_is_read_as_its_file():
    society, (frame, values), (new, new_values) = Society("s", PETS), table(), table(50, 1)
    society.add("a", frame.iloc[:, ::-1], kind="logits", val=frame["target"])
    frame.sample(frac=1, random_state=0).to_csv("b.csv", index=False)
    frame[["id", "target"]].to_csv("labels.csv", index=False)
    society.add("b", "b.csv", kind="logits", val="labels.csv")
    assert all(np.allclose(logits, values) for logits in society.evidence().logits.values())
    expected = society.vote({"a": new_values, "b": new_values}).probabilities
    for given in (new, new.drop(columns="id").set_axis(np.arange(50) + 7)):
        vote = society.vote({"a": given.sort_index(axis=1), "b": given.sample(frac=1, random_state=0)})
        torch.testing.assert_close(vote.probabilities, expected)
    with pytest.raises(LogifoldError, match="look like probabilities"):
        society.vote({"a": new_values, "b": torch.tensor(new_values).softmax(1)})


def write_models():
    for seed, name in enumerate("ab"):
        table(seed=seed)[0].sample(frac=1, random_state=seed).to_csv(f"{name}-oof.csv", index=False)
        test = (
            table(40, seed + 5, start=500)[0]
            .drop(columns=["target", "fold"])
            .sample(frac=1, random_state=seed)
        )
        test.to_csv(f"{name}-test.csv", index=False)
    return ["a-oof.csv", "a-test.csv", "b-oof.csv", "b-test.csv"]


def column(path, key):
    with Path(path).open() as file:
        return [row[key] for row in csv.DictReader(file)]


def test_blend_keeps_the_ids_in_the_test_files_order():
    table(40, start=500)[0][["id", "target"]].to_csv("truth.csv", index=False)
    assert main(["blend", *write_models(), "kind=logits", "probabilities=true", "test_labels=truth.csv"]) == 0
    ids = column("a-test.csv", "id")
    assert column("results/predictions.csv", "row") == column("results/probabilities.csv", "row") == ids
    answers = column("results/predictions.csv", "prediction")
    assert pd.read_csv("results/probabilities.csv")[PETS].idxmax(axis=1).tolist() == answers
    right = np.mean([answer == PETS[int(name) % 3] for name, answer in zip(ids, answers, strict=True)])
    assert right == json.loads(Path("results/report.json").read_text())["accuracy"]["glued"] > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda files: files, "`kind` must be"),
        (lambda files: [*files[:3], "kind=logits"], "There are 3 files"),
        (lambda files: [*sorted(files, key=lambda name: name[2:]), "kind=logits"], "lacks the id"),
        (lambda files: [*files[::-1], "kind=logits"], "holds the labels"),
        (lambda files: [*files, "kind=logits", "groups=site"], "no column 'site'"),
        (lambda files: [*files, "kind=logits", "prior=[1,-1,1]"], "share of 0 or more"),
        (lambda files: [*files, "kind=logits", "metric=macro_f1", "rule=refined"], "Use rule=glued"),
    ],
)
def test_blend_refuses(arguments, message, capsys):
    assert main(["blend", *arguments(write_models())]) == 2 and message in capsys.readouterr().err


def test_an_adapted_prior_is_saved_for_the_next_command():
    arguments = ["blend", *write_models(), "kind=logits", "probabilities=true", "costs={fox: {cat: 4}}"]
    assert (
        main([*arguments, "prior=adapt", "out=first"])
        == main([*arguments, "prior=first/prior.json", "out=second"])
        == 0
    )
    assert np.allclose(*(pd.read_csv(f"{out}/probabilities.csv") for out in ("first", "second")), atol=1e-5)


def test_one_file_for_each_fold():
    (frame, values), tests = table(), [table(30, seed, start=500) for seed in range(4)]
    for fold, (test, _) in enumerate(tests):
        frame[frame["fold"] == fold].assign(site=lambda own: own.index % 12).to_csv(
            f"oof{fold}.csv", index=False
        )
        test.iloc[:: -1 if fold else 1].to_csv(f"test{fold}.csv", index=False)
    Path("p.yaml").write_text(
        "classes: [cat, dog, fox]\nlabels: {val: oof*.csv, groups: site}\n"
        "charts: [{name: m, kind: logits, val: [oof3.csv, oof1.csv, oof2.csv, oof0.csv], test: test*.csv}]"
    )
    pool = read_pool("p.yaml")
    assert np.array_equal(pool.evidence.logits["m"], values[list(map(int, pool.val_ids))])
    assert np.allclose(pool.test["m"], np.mean([own for _, own in tests], axis=0))
    assert pool.evidence.out_of_fold and int(pool.evidence.independent().sum()) == 12
    frame.iloc[[0, 1]].assign(site=0).to_csv("oof4.csv", index=False)
    with pytest.raises(LogifoldError, match=r"'0000', '0001' is in oof0\.csv too"):
        read_pool("p.yaml")


def test_formulas_stay_text():
    for split, start in (("oof", 0), ("test", 500)):
        frame = table(classes=["=a", "b"], start=start)[0]
        frame.assign(id="@" + frame["id"]).to_csv(f"{split}.csv", index=False)
    assert main(["blend", "oof.csv", "test.csv", "kind=logits", "probabilities=true"]) == 0
    assert Path("results/probabilities.csv").read_text().startswith("row,'=a,b\n'@0500,")


def test_a_class_too_many_is_shown_since_it_may_be_a_mistyped_label():
    with pytest.raises(LogifoldError, match=r"4 targets.*'Cat'.*mistyped"):
        read(table()[0].to_csv(index=False), [*PETS, "Cat"])
