from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from logifold import Society
from logifold.cli import main
from logifold.data.load import load_data
from logifold.data.settings import DataSettings
from logifold.models import build_network
from tests.helpers import CLASSES, blobs
from tests.society.admission.helpers import predictions, reader, refused, run, save_pictures, stored

INPUTS, LABELS = blobs(60, 1).tensors
PROBABILITIES = INPUTS[:, :3].double().softmax(1).numpy()
NEW = ("kind=probs", "classes=[cat, dog, fox]")
OURS = "tests.society.admission.helpers"


@pytest.fixture(autouse=True)
def _files(_in_own_folder):
    ids = pd.Index([f"p{row}" for row in range(60)], name="id")
    pd.DataFrame(PROBABILITIES, ids, CLASSES).to_csv("a.csv")
    pd.DataFrame({"label": np.array(CLASSES)[LABELS]}, ids).to_csv("labels.csv")
    np.save("a.npy", PROBABILITIES)
    np.save("labels.npy", LABELS)
    save_pictures()


def test_files_line_up_by_header_and_id(capsys):
    pd.read_csv("a.csv", dtype=str).sample(frac=1, random_state=0)[["id", "fox", "cat", "dog"]].to_csv(
        "b.csv", index=False
    )
    pd.read_csv("labels.csv").sample(frac=1, random_state=1).to_csv("shuffled.csv", index=False, sep=";")
    sources = [
        ("a.csv", "labels.csv"),
        ("b.csv", "shuffled.csv"),
        ("b.csv", "labels.npy"),
        ("a.npy", "labels.npy"),
    ]
    for number, (outputs, labels) in enumerate(sources):
        run("add", "s", number, outputs, f"labels={labels}", *NEW)
        assert np.allclose(stored(Society("s"), str(number)).exp(), PROBABILITIES)
    run("add", "s", "0", "a.csv", "labels=labels.csv", "kind=probs")
    assert "0 was a member already" in capsys.readouterr().out
    assert (
        Society("s").add("python", "b.csv", kind="probs", val="labels.csv").outputs
        == Society("s").members["0"].outputs
    )


@pytest.mark.parametrize(
    ("typed", "classes"), [("[no, 010, 1.10]", ["no", "010", "1.10"]), ("[0, 1, 2]", [0, 1, 2])]
)
def test_class_names_stay_as_typed(typed, classes):
    Path("targets.yaml").write_text(f"{classes[2]}: [2]\n{classes[0]}: 0-1\n")
    run("add", "s", "a", "a.npy", "labels=labels.npy", "kind=probs", f"classes={typed}", f"targets={typed}")
    run("add", "s", "b", "a.npy", "labels=labels.npy", "kind=probs", "targets=targets.yaml")
    society = Society("s")
    assert society.classes == classes
    assert society.members["b"].targets == [[classes[2]], [classes[0]]]
    assert np.allclose(stored(society, "b").exp()[:, 0], PROBABILITIES[:, 2])


def test_an_ambiguous_file_names_the_setting_that_settles_it(capsys):
    pd.DataFrame(PROBABILITIES).to_csv("bare.csv", index=False)
    np.savetxt("labels.txt", LABELS, "%d")
    arguments = ("add", "s", "a", "bare.csv", "labels=labels.txt", *NEW)
    assert "`header=true`" in refused(capsys, *arguments)
    run(*arguments, "header=true", "labels_header=false")
    assert np.allclose(stored(Society("s"), "a").exp(), PROBABILITIES)


def test_a_remedy_for_the_labels_names_their_own_setting(capsys):
    pd.DataFrame({"a": LABELS, "b": LABELS}).to_csv("two.csv", index=False)
    assert "`labels_key=`" in refused(capsys, "add", "s", "a", "a.npy", "labels=two.csv", *NEW)


@pytest.mark.parametrize("folder", ["new/deep", "empty"])
def test_a_society_appears_only_with_its_first_member(capsys, folder):
    Path("empty").mkdir()
    before = sorted(Path().rglob("*"))
    refused(capsys, "add", folder, "a", "absent.npy", "labels=labels.npy", *NEW)
    assert sorted(Path().rglob("*")) == before
    run("add", folder, "a", "a.npy", "labels=labels.npy", *NEW)
    assert list(Society(folder).members) == ["a"]
    assert not list(Path().rglob(".logifold-*"))


@pytest.mark.filterwarnings("ignore:.*no better than chance")
def test_checkpoints_of_a_named_network_need_no_build_later():
    net = build_network({"name": "mlp", "widths": [5], "outputs": 3, "shape": [3, 8, 8]}).eval()
    Path("old").mkdir()
    state = {f"net.{key}": value for key, value in net.state_dict().items()}
    torch.save({"state_dict": state, "epoch": 4, "global_step": 9}, "old/epoch=4-step=9.ckpt")
    run("add", "s", "run", "old", "network={name: mlp, widths: [5]}", "data=pictures.npz")
    run("add", "s", "one", "old/epoch=4-step=9.ckpt", "network={name: mlp, widths: [5]}")
    images = torch.cat([images for images, _ in save_pictures()])
    assert torch.allclose(stored(Society("s"), "run/epoch-004-step-9"), net(images), atol=1e-5)
    np.save("x.npy", images)
    run("predict", "s", "x.npy")
    assert len(predictions()) == 60


def test_the_users_function_is_run_but_never_stored(capsys):
    Path("code").mkdir()
    Path("code/my_networks.py").write_text(f"from {OURS} import reader as secret_maker")
    torch.save(reader().state_dict(), "reader.pt")
    run("add", "s", "a", "reader.pt", "network=code/my_networks.py:secret_maker", "data=pictures.npz")
    run("add", "s", "b", f"{OURS}:inverted_reader")
    society = Society("s")
    assert torch.allclose(stored(society, "a").softmax(1), stored(society, "b").softmax(1), atol=1e-4)
    assert not any("secret_maker" in path.read_text() for path in Path("s").rglob("*.json"))
    assert "build.a=module:function" in refused(capsys, "evaluate", "s")
    run("evaluate", "s", f"build.a={OURS}:reader", f"build.b={OURS}:inverted_reader")
    assert [row["prediction"] for row in predictions()] == CLASSES * 4


OUTPUTS, MODEL = ("labels=labels.npy", *NEW), (f"{OURS}:reader", "data=pictures.npz")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("nan.npy", *OUTPUTS), "Chart 'a' (nan.npy): row 0 holds NaN"),
        (("raw.npy", *OUTPUTS), "Chart 'a' (raw.npy): row 0 is declared as probs"),
        (("short.npy", *OUTPUTS), "Chart 'a' (short.npy) has 9 rows of outputs for 60 labels"),
        (("absent.npy", *OUTPUTS), "no such file"),
        (("a.npy", *OUTPUTS, "targets=[cat, dog]"), "Chart 'a' (a.npy) has 2 targets"),
        (("a.npy", *OUTPUTS, "targets=[cat, dog, [dog, fox]]"), "overlapping"),
        (("a.npy", *OUTPUTS, "targets=[cat, dog, wolf]"), "unknown class 'wolf'"),
        (("a.npy", *OUTPUTS, "targets=[cat, dog"), "not valid YAML"),
        (("a.npy", *OUTPUTS, "targets=cat,dog"), "must be a list"),
        (("a.csv", *OUTPUTS, "targets={cat: 0, dog: 1}"), "a mapping takes an array"),
        (("a.npy", *OUTPUTS, "kind=null"), "`kind` must be"),
        (("a.npy", *OUTPUTS, "size=9"), "`size` is for"),
        (("a.npy", *NEW), "labels=FILE"),
        (("a.npy", "labels=labels.npy", "kind=probs"), "give its classes"),
        (("forest.joblib",), "is a pickle"),
        ((f"{OURS}:reader",), "give data="),
        ((*MODEL, "data.channels=1"), "Check that it takes images shaped [1, 8, 8]"),
        ((f"{OURS}:nothing", "data=pictures.npz"), "AttributeError"),
        ((f"{OURS}:pictures", "data=pictures.npz"), "no arguments"),
        (("builtins:dict", "data=pictures.npz"), "gave a dict"),
        (("a.npy", "network=mlp", "data=pictures.npz"), "not saved by torch"),
        (("a.pt", "network=mpl", "data=pictures.npz"), "no network 'mpl'"),
    ],
)
def test_a_refusal_leaves_nothing_behind(capsys, arguments, message):
    np.save("nan.npy", PROBABILITIES * np.nan)
    np.save("raw.npy", INPUTS[:, :3])
    np.save("short.npy", PROBABILITIES[:9])
    assert message in refused(capsys, "add", "s", "a", *arguments)
    assert not Path("s").exists()


def test_a_society_refuses_other_data_and_a_used_name(capsys):
    run("add", "s", "a", *MODEL)
    assert "shaped [3, 8, 8]" in refused(capsys, "add", "s", "b", MODEL[0], "data.size=4")
    assert "does not line up" in refused(capsys, "add", "s", "b", "a.npy", *OUTPUTS)
    assert "different member" in refused(capsys, "add", "s", "a", f"{OURS}:inverted_reader")
    assert list(Society("s").members) == ["a"]


def test_a_model_is_refused_on_the_societys_rows_in_other_places(capsys):
    data = load_data(DataSettings(name="digits"))
    # Rows change places within each class, so the labels cannot tell.
    order = torch.arange(len(data.val))
    for label in data.val.labels.unique():
        order[data.val.labels == label] = order[data.val.labels == label].flip(0)
    network = build_network({"name": "mlp", "outputs": 10, "shape": data.shape, "widths": [8]})
    Society("s", data.classes).add("first", network, val=DataLoader([data.val[row] for row in order], 64))
    torch.save(network.state_dict(), "mlp.pt")
    assert main(["add", "s", "second", "mlp.pt", "network={name: mlp, widths: [8]}", "data=digits"]) == 2
    assert "rows in other places" in capsys.readouterr().err
