"""A member proves itself before it votes, and nothing passes from one member or caller to another."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import Chart, Folds, LogifoldError, LogifoldModule, Society
from logifold.deploy import compress, export
from logifold.evolution import Training, average, fine_tune, marry, specialize, widen
from logifold.models.extra_state import pack, unpack
from tests.helpers import CLASSES, blobs, loader, network, only_epochs, trainer
from tests.training.projects import Plain

INPUTS = blobs(60, 2).tensors[0]


class Edited(Plain):
    def forward(self, inputs):
        return self.body(inputs.flip(1))


class Wider(Plain):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, 3))


def fit(society, module, name="run", epochs=2, **options):
    trainer(only_epochs(society, name, **options), max_epochs=epochs).fit(
        module, loader(192, 0), loader(121, 1)
    )


def voters(module):
    return list(module.reasons(INPUTS).atlas.charts)


@pytest.fixture
def society(tmp_path):
    return Society(tmp_path / "society", CLASSES)


@pytest.mark.parametrize(("kind", "cause"), [(Edited, "was edited"), (Wider, "does not fit")])
def test_runs_that_share_a_key_are_judged_apart(society, kind, cause):
    fit(society, Plain())
    fit(society, kind())
    with pytest.warns(UserWarning, match=f"'run/epoch-000', 'run/epoch-001': .*{cause}"):
        assert voters(LogifoldModule(society, build={"run": kind})) == ["run.2/epoch-000", "run.2/epoch-001"]


def training(build, **options):
    return Training(loader(64, 0), loader(121, 1), build=build, **{"epochs": 0, **options})


PATHS = {
    "call": lambda society, build: LogifoldModule(society, build=build)(INPUTS),
    "test": lambda society, build: trainer().test(LogifoldModule(society, build=build), loader(30, 2)),
    "revalidate": lambda society, build: society.revalidate(loader(90, 3), build),
    "extend": lambda society, build: society.extend(["owl"], DataLoader([(INPUTS[0], 3)]), build),
    "fine_tune": lambda society, build: fine_tune(society, training(build)),
    "average": lambda society, build: average(society, training(build), ["run"]),
    "compress": lambda society, build: compress(society, INPUTS, build=build),
    "export": lambda society, build: export(society, INPUTS, society.path.parent / "out", None, build=build),
}


@pytest.mark.parametrize("path", PATHS)
def test_no_path_runs_old_weights_in_edited_code(society, path):
    fit(society, Plain())
    with pytest.raises(LogifoldError, match="was edited"):
        PATHS[path](society, {"run": Edited})


@pytest.mark.filterwarnings("ignore:Some members")
def test_an_operation_takes_the_best_parent_that_passes(society):
    fit(society, Plain(), epochs=3)
    fit(society, Edited(), epochs=1)
    assert fine_tune(society, training({"run": Edited})).lineage.parents == ["run.2/epoch-000"]


@pytest.mark.filterwarnings("ignore:Some members")
def test_an_export_leaves_out_those_that_fail(society, tmp_path):
    fit(society, Plain())
    fit(society, Edited(), epochs=1)
    plan = export(society, INPUTS, tmp_path / "out", None, build={"run": Edited}) / "committee.json"
    assert "run.2/epoch-000" in plan.read_text() and "run/epoch" not in plan.read_text()


def test_means_views_children_and_added_models_have_probes_of_their_own(society):
    views = {"halved": lambda inputs: inputs / 2}
    fit(society, Plain(), epochs=3, average=True, views=views)
    fine_tune(society, training({"run": Plain}, epochs=1), "run/epoch-002")
    society.add("added", Plain(), val=loader(121, 1))
    assert len(voters(LogifoldModule(society, build={"run": Plain, "added": Plain}))) == len(society) >= 7
    with pytest.raises(LogifoldError, match="No member can be run"):
        LogifoldModule(society, build={"run": Edited, "added": Edited})(INPUTS)


def test_each_fold_proves_itself(society):
    for fold in Folds(society, blobs(150, 0), k=2):
        loaders = DataLoader(fold.train, 16), DataLoader(fold.val, 16)
        trainer(only_epochs(society, "run", fold=fold), max_epochs=1).fit(Plain(), *loaders)
    assert voters(LogifoldModule(society, build={"run": Plain})) == ["run/epoch-000"]
    with pytest.raises(LogifoldError, match="was edited"):
        LogifoldModule(society, build={"run": Edited})(INPUTS)


def test_an_edited_transform_is_noticed(society):
    society.add("net", network(), val=loader(121, 1), transform=lambda inputs: inputs - 1)
    with pytest.raises(LogifoldError, match="was edited"):
        LogifoldModule(society, build={"net": (network, lambda inputs: inputs + 1)})(INPUTS)


class Words(nn.Module):
    def __init__(self, masks=True):
        super().__init__()
        self.masks, self.words, self.head = masks, nn.Embedding(50, 8), nn.Linear(8, 3)

    def forward(self, ids, mask):
        return self.head((self.words(ids) * (mask[..., None] if self.masks else 1)).sum(1))


def test_tokens_are_made_up_too(society):
    rows = [
        {"ids": torch.randint(50, (9,)), "mask": torch.arange(9) <= n % 9, "labels": n % 3} for n in range(90)
    ]
    with pytest.warns(UserWarning, match="chance"):
        society.add("text", Words(), val=DataLoader(rows, 30))
    batch = {"ids": torch.randint(50, (5, 7)), "mask": torch.ones(5, 7).bool()}
    assert len(LogifoldModule(society, build={"text": Words})(batch)) == 5
    with pytest.raises(LogifoldError, match="was edited"):
        LogifoldModule(society, build={"text": Words(masks=False)})(batch)


class AsUnderTF32(Plain):
    def forward(self, inputs):
        for layer in self.body:
            inputs = layer((inputs.contiguous().view(torch.int32) & -(2**13)).view(torch.float32))
        return inputs


@pytest.mark.filterwarnings("error:Some members")
@pytest.mark.parametrize("given", [AsUnderTF32, lambda: Plain().bfloat16(), lambda: Plain().double()])
def test_rounding_is_no_fault(society, given):
    fit(society, Plain(), epochs=3)
    assert len(voters(LogifoldModule(society, build={"run": given}))) == 3


def test_a_probe_holds_no_value_of_the_data(society):
    inputs, labels = blobs(121, 1).tensors
    inputs[:, 5] = 1234.5625
    society.add("net", network(), val=DataLoader(TensorDataset(inputs, labels), 121))
    probe = json.loads(next((society.path / "members").iterdir()).read_text())["bodies"][0]["probe"]
    assert set(probe["inputs"]["low"] + probe["inputs"]["high"]).isdisjoint(inputs.flatten().tolist())


class Restless(Plain):
    """From its second epoch on it is random, until that is switched off."""

    noise = 0.0

    def on_train_epoch_start(self):
        self.noise = float(self.current_epoch)

    def forward(self, inputs):
        return self.body(inputs + self.noise * torch.randn_like(inputs))


def test_a_mismatch_is_stored_with_the_epochs_that_have_it(society):
    with pytest.warns(UserWarning, match="It is random"):
        fit(society, Restless(), epochs=3)
    society = Society(society.path)
    assert society.check()[0].startswith("Each of 'run/epoch-001', 'run/epoch-002' does not give")
    with pytest.warns(UserWarning, match="left out"):
        assert voters(LogifoldModule(society, build={"run": Restless})) == ["run/epoch-000"]


class Guarded(Plain):
    """It differs from `Plain` only on inputs that no validation row has."""

    def forward(self, inputs):
        return self.body(inputs) * (1 if len(inputs) > 4 else -1)


def test_real_rows_outweigh_a_probe_for_the_build_that_they_were_run_with(society):
    fit(society, Plain())
    with pytest.raises(LogifoldError, match="No member can be run"):
        voters(LogifoldModule(society, build={"run": Guarded}))
    assert society.check(loader(121, 1), {"run": Guarded}) == []
    assert len(voters(LogifoldModule(society, build={"run": Guarded}))) == 2


def test_threads_get_the_votes_that_they_get_alone(society):
    for seed in range(3):
        fit(
            society, Chart(nn.Sequential(nn.Linear(6, 200), nn.Tanh(), nn.Linear(200, 3)), CLASSES), f"{seed}"
        )
    build = dict.fromkeys("012", nn.Sequential(nn.Linear(6, 200), nn.Tanh(), nn.Linear(200, 3)))
    module, requests = LogifoldModule(society, build=build), blobs(2000, 2).tensors[0].split(10)
    with ThreadPoolExecutor(4) as pool:
        together = torch.cat([reasons.certainty for reasons in pool.map(module.reasons, requests)])
    assert together.equal(torch.cat([module.reasons(request).certainty for request in requests]))


def test_a_function_that_returns_the_callers_module_leaves_it_unchanged(society):
    fit(society, Plain())
    mine = Plain()
    before = deepcopy(mine.state_dict())
    LogifoldModule(society, build={"run": lambda: mine})(INPUTS)
    torch.testing.assert_close(mine.state_dict(), before)


class Caching(nn.Linear):
    """As in timm's LeViT: it fills a cache while it is evaluated, and empties it when told to train."""

    def __init__(self):
        super().__init__(6, 3)
        self.cache = {}

    def train(self, mode=True):
        self.cache = {} if mode else self.cache
        return super().train(mode)

    def forward(self, inputs):
        return inputs @ (self.weight.T if self.training else self.cache.setdefault(0, self.weight.T.clone()))


class Fusing(Caching):
    """It computes its cache when it is told to evaluate."""

    def train(self, mode=True):
        super().train(mode).cache = {} if mode else {0: self.weight.T.detach().clone()}
        return self


def certainties(society):
    return torch.stack([logits.softmax(1).amax(1) for logits in society.evidence().logits.values()], dim=1)


@pytest.mark.filterwarnings("error:Some members", "error:Harvest")
@pytest.mark.parametrize("kind", [Caching, Fusing])
def test_no_cache_passes_between_members(society, kind):
    fit(society, Chart(net := kind(), CLASSES), epochs=3, average=True)
    reasons = LogifoldModule(society, build={"run": net}).reasons(blobs(121, 1).tensors[0])
    torch.testing.assert_close(reasons.certainty, certainties(society))


@pytest.mark.filterwarnings("ignore:.*chance")
def test_no_cache_passes_between_checkpoints(society, tmp_path):
    nets = [Caching() for _ in range(2)]
    for epoch, net in enumerate(nets):
        torch.save({"state_dict": net.state_dict(), "epoch": epoch}, tmp_path / f"{epoch}.ckpt")
    society.add("run", tmp_path, network=Caching, val=loader(121, 1))
    torch.testing.assert_close(society.evidence().logits["run/epoch-001"], nets[1](blobs(121, 1).tensors[0]))


class Centring(nn.Module):
    def __init__(self, state=None):
        super().__init__()
        self.state, self.body = state, nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, inputs):
        return self.body(
            inputs if self.state is None else (inputs - self.state["mean"]) * self.state["scale"]
        )

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.filterwarnings("error:Some members")
def test_extra_state_goes_with_each_member_and_its_children(society, tmp_path):
    fit(society, Chart(Centring({"mean": torch.arange(6.0), "scale": 2}), CLASSES), average=True)
    torch.save(Centring({"mean": torch.ones(6), "scale": -1.5}).state_dict(), tmp_path / "other.pt")
    society.add("other", tmp_path / "other.pt", network=Centring, val=loader(121, 1))
    build = {"run": Centring, "other": Centring}
    widen(society, training(build), "run/epoch-001")
    specialize(society, training(build), ["cat", "dog"], "run/epoch-001")
    marry(society, training(build), ["run/epoch-001", "other"])
    logits = society.evidence().logits
    torch.testing.assert_close(logits["widen-1"], logits["run/epoch-001"])
    torch.testing.assert_close(logits["marry-1"], (logits["run/epoch-001"] + logits["other"]) / 2)
    reasons = LogifoldModule(society, build=build).reasons(blobs(121, 1).tensors[0])
    torch.testing.assert_close(reasons.certainty, certainties(society))
    (fresh := Centring()).load_state_dict(society.state_dict("other"))
    assert fresh.state["scale"] == -1.5


def test_state_that_only_pickle_could_hold_is_refused_before_training(society):
    module = Chart(Centring({"mean": 0, "scale": 1, "lock": threading.Lock}), CLASSES)
    with pytest.raises(LogifoldError, match="cannot be stored without pickle"):
        fit(society, module)
    assert module.global_step == 0


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@given(st.recursive(PLAIN, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(PLAIN, x), max_leaves=8))
def test_packed_state_comes_back_as_it_was(state):
    assert repr(unpack(pack("key", state))) == repr(state)


def test_arrays_come_back_as_they_were():
    state = [np.arange(6, dtype=np.int16).reshape(2, 3), np.float32(0.5), np.array(["ab", "c"])]
    assert repr(unpack(pack("key", state))) == repr(state)
