"""State dicts, checkpoints and folders of them."""

import os
import random
import shutil
from argparse import Namespace
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import AttributeDict
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model
from torch import nn

from logifold import Chart, LogifoldError, LogifoldModule, Society
from logifold.models.state import Shell
from logifold.society.adding.state_dicts import load_strictly
from tests.helpers import CLASSES, loader, network, trainer
from tests.society.admission.helpers import Project, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than chance")
VAL = loader(60, 1)
INPUTS = VAL.dataset.tensors[0]


def prefixed(prefix, seed=5):
    return {prefix + key: value for key, value in network(seed=seed).state_dict().items()}


def gives(society, name, net):
    return torch.allclose(stored(society, name), net.eval()(INPUTS), atol=1e-5)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, project = tmp_path_factory.mktemp("run"), Project({"lr": 0.1})
    fitting = trainer(ModelCheckpoint(folder, save_top_k=-1, save_last=True), max_epochs=11)
    fitting.fit(project, loader(32, 0))
    fitting.save_checkpoint(folder / "final.ckpt")
    return folder, project


@pytest.fixture
def folder(trained):
    return Path(shutil.copytree(trained[0], "checkpoints"))


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "model.", "module._orig_mod.", "net._orig_mod.", "a.module.b."]
)
@pytest.mark.parametrize("form", ["dict", "a.pt", "legacy.pth", "nested.pt", "a.safetensors"])
def test_weights_load_under_any_wrapper_and_in_any_file(society, prefix, form):
    state, given = prefixed(prefix), network(seed=0)
    if form == "a.safetensors":
        save_file(state, form)
    elif form != "dict":
        optimizer = torch.optim.Adam(given.parameters()).state_dict()
        content = {"model": state, "optimizer": optimizer} if form == "nested.pt" else state
        torch.save(content, form, _use_new_zipfile_serialization=form != "legacy.pth")
    society.add("old", state if form == "dict" else form, val=VAL, network=given)
    assert gives(society, "old", network(seed=5))
    assert torch.equal(given[0].weight, network(seed=0)[0].weight)


@pytest.mark.parametrize("prefix", ["", "model.", "model.module.", "module.model._orig_mod."])
def test_weights_load_into_the_lightning_module_that_holds_their_network(society, prefix):
    society.add("old", prefixed(prefix), val=VAL, network=Project)
    assert gives(society, "old", network(seed=5))


def test_a_chart_gives_its_targets(society):
    chart = Chart(network(2), CLASSES, ["fox", "cat"])
    assert society.add("old", chart.state_dict(), val=VAL, network=chart).targets == [["fox"], ["cat"]]


def test_random_trees_load_exactly_and_never_with_a_key_lost_or_gained():
    draw = random.Random(0)

    def tree(depth, draw):
        names = draw.sample(["module", "model", "net", "a"], draw.randint(1, 3))
        return nn.Sequential(
            OrderedDict((n, tree(depth - 1, draw) if depth else nn.Linear(2, 2)) for n in names)
        )

    for seed in range(40):
        saved, fresh = (tree(seed % 3, random.Random(seed)) for _ in range(2))
        prefix = "".join(draw.choices(["module.", "_orig_mod.", "model."], k=draw.randint(0, 2)))
        state = {prefix + key: value for key, value in saved.state_dict().items()}
        load_strictly(Shell(fresh), state, "x")
        assert all(map(torch.equal, saved.parameters(), fresh.parameters()))
        lost = draw.choice(list(state))
        for broken in ({k: v for k, v in state.items() if k != lost}, {**state, "ema." + lost: state[lost]}):
            with pytest.raises(LogifoldError, match="does not fit"):
                load_strictly(Shell(fresh), broken, "x")


def test_tied_weights_load_from_one_copy_and_never_from_two_that_differ(society):
    def tied():
        net = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))
        net[1].weight = net[0].weight
        return net

    save_model(saved := tied(), "tied.safetensors")
    society.add("tied", "tied.safetensors", val=VAL, network=tied)
    assert gives(society, "tied", saved)
    with pytest.raises(LogifoldError, match=r"ties 0\.weight to 1\.weight"):
        society.add("untied", {**saved.state_dict(), "1.weight": torch.eye(6)}, val=VAL, network=tied)


def test_half_precision_weights_without_batch_counts_load(society):
    state = {key: value.half() for key, value in prefixed("").items() if value.is_floating_point()}
    society.add("old", state, val=VAL, network=network)
    assert gives(society, "old", network(seed=5).half().float())


def resolved_config():
    OmegaConf.register_new_resolver("today", lambda: "monday", use_cache=True, replace=True)
    config = OmegaConf.create({"day": "${today:}", "widths": [1, 2], "inner": {"path": Path("x")}})
    assert config.day == "monday"
    OmegaConf.clear_resolver("today")
    return config


@pytest.mark.parametrize(
    "settings",
    [
        lambda: Namespace(lr=0.1, root=Path("data")),
        resolved_config,
        lambda: AttributeDict(lr=np.float64(0.1), mean=np.zeros(3)),
    ],
)
def test_common_hyperparameters_do_not_stop_a_checkpoint(society, settings):
    torch.save({"state_dict": prefixed("model."), "hyper_parameters": settings()}, "a.ckpt")
    society.add("old", "a.ckpt", val=VAL, network=network)
    assert gives(society, "old", network(seed=5))
    assert not any(isinstance(entry, tuple) for entry in torch.serialization.get_safe_globals())


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def flip_a_weight(path):
    torch.save(state := prefixed(""), path)
    data = bytearray(path.read_bytes())
    data[data.index(state["0.weight"].numpy().tobytes()) + 5] ^= 1
    path.write_bytes(data)


def cut_short(path):
    torch.save(prefixed(""), path)
    path.write_bytes(path.read_bytes()[:900])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save(network(), path), r"Python objects \('torch.nn.*load it yourself"),
        (lambda path: torch.save({"state_dict": prefixed(""), "x": MakesFolder()}, path), "could run code"),
        (lambda path: torch.save(network(), path, _use_new_zipfile_serialization=False), "could run code"),
        (
            lambda path: torch.save({"model": prefixed(""), "ema": prefixed("")}, path),
            "several.*'model', 'ema'",
        ),
        (lambda path: torch.save(torch.zeros(3), path), "no state dict"),
        (lambda path: torch.save(network(2).state_dict(), path), r"3\.weight is saved as .*\(2, 12\)"),
        (lambda path: torch.save(prefixed("net.") | prefixed("ema."), path), "no place for"),
        (lambda path: torch.save(prefixed("net.") | {"mean": torch.ones(6)}, path), "no place for 'mean'"),
        (lambda path: torch.save(network()[:1].state_dict(), path), r"lacks '1\.weight'"),
        (flip_a_weight, "checksum"),
        (cut_short, "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_text("version 1\noid sha256:0\n"), "damaged"),
        (lambda path: None, "no such file"),
    ],
)
def test_a_bad_file_is_refused_by_name(society, write, message):
    write(Path("bad.ckpt"))
    with pytest.raises(LogifoldError, match=rf"Chart 'old' \(bad\.ckpt\).*{message}"):
        society.add("old", "bad.ckpt", val=VAL, network=network)
    assert not society.members and not Path("ran").exists()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (prefixed(""), {}, "Pass it as `network`"),
        ("a.ckpt", {}, "Pass it as `network`"),
        (network(), {"network": network}, "Leave it out"),
        (prefixed(""), {"network": "resnet"}, "must be a module"),
        (".", {"network": network}, r"no \.ckpt file"),
        (network(), {"val": VAL.dataset.tensors}, "must be a loader"),
        (network(), {"val": VAL.dataset}, "must be a loader"),
    ],
)
def test_mismatched_arguments_are_refused(society, source, options, message):
    with pytest.raises(LogifoldError, match=message):
        society.add("old", source, **{"val": VAL, **options})


def test_a_data_set_with_another_order_of_classes_is_never_passed_over(society):
    val = loader(60, 1)
    val.dataset.classes = CLASSES[::-1]
    with pytest.raises(LogifoldError, match="Say with `targets`"):
        society.add("old", prefixed(""), val=val, network=network)
    reader = nn.Linear(6, 3, bias=False)
    reader.weight.data = torch.eye(3, 6)
    assert society.add("its order", reader, val=val).targets[0] == ["fox"]
    reader.weight.data = torch.eye(3, 6).flip(0)
    assert society.add("our order", reader, val=val).targets[0] == ["cat"]
    assert society.add("old", prefixed(""), CLASSES[::-1], val=val, network=network).targets[0] == ["fox"]


def test_a_folder_joins_as_one_run_in_order_and_only_once(society, folder, trained):
    (folder / "._last.ckpt").write_text("macOS leaves these")
    latest = society.add("old", folder, val=VAL, network=Project)
    members = society.members
    assert list(members) == [f"old/epoch-{epoch:03d}-step-{2 * epoch + 2}" for epoch in range(11)]
    assert len({(member.run, member.run_id) for member in members.values()}) == 1
    assert latest.epoch == 10 and gives(society, latest.name, trained[1])
    society.add("old", folder, val=VAL, network=Project)
    assert society.members == members
    vote = LogifoldModule(Society(society.path), build={"old": Project})(INPUTS)
    assert vote.names == society.vote({name: stored(society, name) for name in members}).names


def test_a_folder_that_grew_adds_only_its_new_checkpoints(society, folder):
    society.add("old", folder, val=VAL, network=network)
    before = list(society.members)
    torch.save(
        {"state_dict": prefixed("model."), "epoch": 0, "global_step": 2}, folder / "epoch=0-step=2-v1.ckpt"
    )
    (folder / "val").mkdir()
    torch.save(prefixed("", seed=6), folder / "val" / "acc=0.5.ckpt")
    society.add("old", folder, val=VAL, network=network)
    assert list(society.members) == [*before, "old/epoch-000-step-2.2", "old/acc=0.5"]


@pytest.mark.parametrize("fault", ["damaged", "NaN", "different member"])
def test_one_bad_checkpoint_adds_nothing(society, folder, fault):
    bad = folder / "epoch=9-step=20.ckpt"
    content = torch.load(bad)
    if fault == "different member":
        Path("first").mkdir()
        shutil.copy(bad, "first")
        society.add("old", "first", val=VAL, network=network)
    content["state_dict"]["model.0.bias"] += float("nan") if fault == "NaN" else 1
    bad.write_bytes(b"PK") if fault == "damaged" else torch.save(content, bad)
    before = society.members
    with pytest.raises(LogifoldError, match=fault) as refusal:
        society.add("old", folder, val=VAL, network=network)
    assert society.members == before
    assert bad.name in str(refusal.value) or "epoch-009" in str(refusal.value)


def test_a_folder_does_not_join_another_run(society, folder):
    society.add("old", network(), val=VAL)
    with pytest.raises(LogifoldError, match="another run named 'old'"):
        society.add("old", folder, val=VAL, network=network)
