"""Label mappings, and the pretrained classifiers that need them."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from logifold import LogifoldError, LogifoldModule, Society
from logifold.members.member import Member
from logifold.members.runner import Runner
from logifold.models.pretrained import label_names, library_network, load_pretrained
from logifold.society.adding.mapping import with_mapping
from tests.helpers import CLASSES, loader, network
from tests.society.admission.helpers import pictures, predictions, refused, run, save_pictures, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than chance")
VAL = loader(60, 1)
INPUTS, LABELS = VAL.dataset.tensors


def test_merged_outputs_add_up_their_probabilities(society):
    net = network(7).eval()
    member = society.add("fine", net, {"cat": 5, ("dog", "fox"): [range(2), "3-4"]}, val=VAL)
    fine = net(INPUTS).softmax(1)
    merged = torch.stack([fine[:, 5], fine[:, [0, 1, 3, 4]].sum(1)], 1)
    assert member.targets == [["cat"], ["dog", "fox"]]
    assert torch.allclose(stored(society, "fine").softmax(1), merged / merged.sum(1, keepdim=True), atol=1e-6)
    vote = LogifoldModule(Society(society.path), build={"fine": net})(INPUTS)
    assert torch.allclose(vote.probabilities, society.vote({"fine": net(INPUTS)}).probabilities, atol=1e-5)


def test_a_mapping_that_only_reorders_is_applied_once(society):
    outputs = INPUTS[:, [1, 2, 0]]
    society.add("turned", outputs, {"cat": 2, "dog": 0, "fox": 1}, kind="logits", val=LABELS)
    assert torch.equal(stored(society, "turned"), INPUTS[:, :3])
    assert (society.vote({"turned": outputs}).prediction == LABELS).float().mean() > 0.75


NAMES = [
    ["tabby, tabby cat", "tabby", "tabby cat"],
    ["crane"],
    ["crane"],
    ["maillot"],
    ["maillot, suit", "maillot"],
]


def columns(mapping, names=NAMES):
    member = Member("m", "m", [["cat"], ["dog"]])
    return with_mapping(member, mapping, torch.zeros(1, 5), names).head.merge["columns"]


def test_outputs_are_found_by_name_synonym_or_position():
    assert columns({"cat": "tabby cat", "dog": ["maillot", np.array([1, 2])]}) == [[0], [1, 2, 3]]
    assert columns({"cat": [1, "2"], "dog": 5}, [[stars] for stars in range(1, 6)]) == [[0, 1], [4]]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"cat": "tabbi", "dog": 1}, "Did you mean 'tabby'"),
        ({"cat": "crane", "dog": 0}, "names the outputs 1, 2"),
        ({"cat": 5, "dog": 0}, "from 0 to 4"),
        ({"cat": -1, "dog": 0}, "from 0 to 4"),
        ({"cat": "3-1", "dog": 0}, "from 0 to 4"),
        ({"cat": True, "dog": 0}, "no label named True"),
        ({"cat": [], "dog": 0}, "no output to 'cat'"),
        ({"cat": "tabby", "dog": [0, 1]}, "overlapping targets"),
    ],
)
def test_a_wrong_mapping_is_refused(mapping, message):
    with pytest.raises(LogifoldError, match=f"Chart 'm'.*{message}"):
        columns(mapping)


def test_a_mapping_needs_known_classes_and_a_column_for_each_label(society):
    with pytest.raises(LogifoldError, match="unknown class 'wolf'"):
        society.add("m", network(), {"cat": 0, "wolf": 1}, val=VAL)
    with pytest.raises(LogifoldError, match="a column for each label"):
        society.add("m", network(1), {"cat": 1, "dog": 0}, val=VAL)


def test_a_torchvision_classifier_is_stored_with_its_preprocessing(society):
    net, transform = library_network("torchvision:squeezenet1_1", 32, trained=False)
    val = save_pictures()
    member = society.add(
        "net", net, {"cat": "tabby", ("dog", "fox"): "151-268"}, val=val, transform=transform
    )
    assert member.head.merge["columns"][0] == [281]
    images = torch.stack([image for image, _ in val.dataset])
    again = Runner(Society(society.path)).logits(member, [images])
    assert torch.allclose(again, stored(society, "net"), atol=1e-5)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*auxiliary heads")
def test_torchvision_weights_by_name_answer_the_same_once_rebuilt(monkeypatch):
    from torchvision import models

    # Stands in for the download, where torchvision looks first.
    monkeypatch.setenv("TORCH_HOME", "cache")
    cached = Path("cache/hub/checkpoints", Path(models.GoogLeNet_Weights.DEFAULT.url).name)
    cached.parent.mkdir(parents=True)
    source, images = models.googlenet(init_weights=False), torch.rand(4, 3, 32, 32)
    for layer in source.modules():
        layer.momentum = 1.0
    source(images)
    torch.save(source.state_dict(), cached)
    net, transform = load_pretrained("torchvision:googlenet", 32)
    assert torch.equal(net.fc.weight, source.fc.weight)
    rebuilt, _ = library_network("torchvision:googlenet", 32, trained=False)
    rebuilt.load_state_dict(net.state_dict())
    assert torch.equal(rebuilt(transform(images)), net(transform(images)))


def test_a_timm_checkpoint_is_added_and_used_by_name(capsys):
    pytest.importorskip("timm")
    save_pictures()
    net, transform = library_network("timm:test_resnet", 32, trained=False)
    assert {"tabby", "n02123045"} <= set(label_names(net, 1000)[281])
    torch.save(net.state_dict(), "net.pt")
    mapping = "targets={cat: tabby, dog: 151-268, fox: [red fox, kit fox]}"
    run("add", "s", "net", "net.pt", "network=timm:test_resnet", "size=32", mapping, "data=pictures.npz")
    images = pictures(60, 1)[0]
    np.save("x.npy", images)
    assert "build.net=timm:test_resnet" in refused(capsys, "predict", "s", "x.npy")
    run("predict", "s", "x.npy", "build.net=timm:test_resnet")
    vote = Society("s").vote({"net": net(transform(torch.tensor(images).permute(0, 3, 1, 2) / 255))})
    assert [float(row["confidence"]) for row in predictions()] == pytest.approx(
        vote.confidence.tolist(), abs=1e-4
    )


def test_a_hugging_face_image_model_joins_in_its_own_order_of_labels(capsys):
    library = pytest.importorskip("transformers")
    save_pictures()
    labels = dict(enumerate(["fox", "cat", "dog"]))
    config = library.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label=labels)
    net, processor = (
        library.ResNetForImageClassification(config).eval(),
        library.ConvNextImageProcessor(size=16),
    )
    net.save_pretrained("model")
    processor.save_pretrained("model")
    run("add", "s", "net", "hf:model", "data=pictures.npz")
    images = pictures(60, 1)[0]
    expected = net(**processor(images=list(map(Image.fromarray, images)), return_tensors="pt")).logits
    assert Society("s").members["net"].targets == [["fox"], ["cat"], ["dog"]]
    assert torch.allclose(stored(Society("s"), "net"), expected, atol=1e-4)
    np.save("x.npy", images)
    run("predict", "s", "x.npy", "build.net=hf:model")
    vote = Society("s").vote({"net": expected})
    assert [float(row["confidence"]) for row in predictions()] == pytest.approx(
        vote.confidence.tolist(), abs=1e-4
    )
    net.resnet.save_pretrained("model")
    assert "not a trained classifier" in refused(capsys, "add", "s", "body", "hf:model")


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("resnet18", None, "names no model"),
        ("torchvision:resnet81", None, "resnet18"),
        ("torchvision:squeezenet1_1.NONE", None, "cannot be loaded"),
        ("timm:resnet18", None, r"logifold\[timm\]"),
        ("hf:any", None, r"logifold\[huggingface\]"),
        ("hf:any", 64, "Leave `size` out"),
        ("timm:resnet18", 0, "`size`"),
    ],
)
def test_a_model_that_cannot_be_had_is_refused(monkeypatch, name, size, message):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(LogifoldError, match=message):
        load_pretrained(name, size)


@pytest.mark.long
@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:microsoft/resnet-50"])
def test_downloaded_classifiers_recognise_photographs_by_label_name(name):
    from sklearn.datasets import load_sample_images

    photographs = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    net, transform = load_pretrained(name)
    society, val = Society("s", ["temple", "flower"]), DataLoader([*zip(photographs, [0, 1], strict=True)])
    mapping = {"temple": ["palace", "monastery", "stupa"], "flower": ["daisy", "bee"]}
    society.add("net", net, mapping, val=val, transform=transform)
    assert stored(society, "net").argmax(1).tolist() == [0, 1]


@pytest.mark.long
def test_a_downloaded_text_classifier_takes_strings():
    with pytest.raises(LogifoldError, match="not a trained classifier"):
        load_pretrained("hf:distilbert/distilbert-base-uncased")
    net, transform = library_network("hf:distilbert/distilbert-base-uncased", None, False, outputs=3)
    texts = ["a cat", "a rather large dog", "one fox"]
    society = Society("s", CLASSES)
    society.add("net", net, val=DataLoader([*zip(texts, CLASSES, strict=True)], 2), transform=transform)
    assert torch.allclose(stored(society, "net"), net(**transform(texts)).logits, atol=1e-4)
