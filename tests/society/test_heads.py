"""Heads on a network's embeddings join as members, share its pass, and keep no training row."""

import json

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from logifold import Chart, Folds, Harvest, LogifoldError, LogifoldModule, Society
from logifold.deploy import compress, export
from logifold.deploy.runner import Committee
from logifold.evolution import Training, add_heads
from logifold.models.embedding import find_embedding
from logifold.society.heads import looks_trained
from logifold.training.recipe import Recipe
from tests.helpers import trainer
from tests.training import shapes
from tests.training.test_any_project import batches, fit

pytestmark = pytest.mark.filterwarnings("error:Harvest", "error:Some members")

CLASSES = list(range(6))
CENTRES = 1.5 * torch.randn(8, 20, generator=torch.Generator().manual_seed(0))


def rows(count, seed, classes=CLASSES):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.tensor(classes)[torch.arange(count) % len(classes)]
    return TensorDataset(CENTRES[labels] + 1.5 * torch.randn(count, 20, generator=generator), labels)


def batched(dataset):
    return DataLoader(dataset, 60)


TRAIN, VAL, INPUTS = batched(rows(360, 0)), batched(rows(300, 1)), rows(120, 2).tensors[0]


class Counted(nn.Linear):
    rows = 0

    def forward(self, inputs):
        Counted.rows += inputs.shape[0] if type(inputs) is torch.Tensor else 0
        return super().forward(inputs)


def network(outputs=6):
    return nn.Sequential(Counted(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


BUILD = {"run": network}


def harvest(folder, net=None, targets=None, loaders=(TRAIN, VAL), epochs=2, **options):
    society = Society(folder, CLASSES)
    chart = Chart(net or network(len(targets or CLASSES)), CLASSES, targets, recipe=Recipe(lr=0.003))
    trainer(Harvest(society, "run", **{"average": False, **options}), max_epochs=epochs).fit(chart, *loaders)
    return society


def tags(society):
    return [member.tag for member in society.members.values() if member.role == "head"]


@pytest.fixture
def ridge(monkeypatch):
    """So small a network could not afford random features."""
    monkeypatch.setattr("logifold.society.heads.UNITS_SHARE", 20)


def test_heads_lift_a_network_that_has_hardly_trained_and_a_random_start_is_not_kept(tmp_path, ridge):
    society = harvest(tmp_path, epochs=1)
    evidence = society.evidence()
    assert tags(society) == ["head-means", "head-ridge"]
    assert (
        min(map(evidence.accuracy, ["run/head-means", "run/head-ridge"]))
        > evidence.accuracy("run/epoch-000") + 0.05
    )
    assert society.best_network().name == "run/epoch-000"
    assert society.check(VAL, BUILD) == []


@pytest.mark.parametrize("after", [nn.Identity(), nn.Tanhshrink()])
def test_heads_and_their_network_cost_one_pass(tmp_path, ridge, after):
    class Followed(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, inputs):
            outputs = self.net(inputs)
            return outputs if isinstance(after, nn.Identity) else 2 * outputs

    society, build = harvest(tmp_path / "society", Followed(), keep=1), {"run": Followed}
    module = LogifoldModule(society, "refined", build=build)
    module(INPUTS)
    Counted.rows = 0
    certainty = module.reasons(VAL.dataset.tensors[0]).certainty
    assert (Counted.rows, len(society)) == (300, 3)
    stored = [logits.softmax(1).amax(1) for logits in society.evidence().logits.values()]
    torch.testing.assert_close(certainty, torch.stack(stored, 1), atol=1e-4, rtol=0)
    if isinstance(after, nn.Identity):
        folder = export(society, INPUTS, tmp_path / "out", None, build=build)
        stages = json.loads((folder / "committee.json").read_text())["stages"]
        assert len({tuple(stage["networks"]) for stage in stages}) == 1 < len(stages)
        expected = LogifoldModule(society, build=build)(INPUTS)
        answers = Committee(folder)(INPUTS)
        torch.testing.assert_close(
            torch.tensor(answers["strangeness"]), expected.strangeness, atol=1e-3, rtol=0
        )
        assert compress(society, INPUTS, build=build).chosen.members


def test_no_head_holds_a_row_unless_neighbours_are_asked_for(tmp_path, ridge):
    def lengths(society):
        heads = (member for member in society.members.values() if member.role == "head")
        return {size for head in heads for tensor in society.weights(head).values() for size in tensor.shape}

    assert 360 not in lengths(harvest(tmp_path / "sums"))
    society = harvest(tmp_path / "rows", heads="neighbours")
    assert 360 in lengths(society) and society.check(VAL, BUILD) == []


def test_a_class_with_two_training_rows_is_left_out_of_the_heads(tmp_path, caplog):
    caplog.set_level("INFO", "lightning.pytorch.logifold")
    train = batched(ConcatDataset([rows(200, 0, CLASSES[:5]), rows(2, 3, [5])]))
    assert harvest(tmp_path, loaders=(train, VAL)).members["run/head-means"].targets == [
        [n] for n in range(5)
    ]
    assert "and its heads), whole vote" in caplog.text


def test_partial_and_coarse_targets_and_folds(tmp_path):
    society = harvest(tmp_path / "partial", targets=[[0, 1], 2, 3])
    assert society.members["run/head-means"].targets == [[0, 1], [2], [3]]
    assert society.evidence().accuracy("run/head-means") > 0.8
    folded = Society(tmp_path / "folded", CLASSES)
    for fold in Folds(folded, rows(360, 0), k=2):
        harvest(folded.path, loaders=(batched(fold.train), batched(fold.val)), fold=fold)
    assert folded.members["run/head-means"].n_folds == 2
    assert folded.check(batched(rows(360, 0)), BUILD) == []


def pretrained():
    net = network(8)
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    inputs, labels = rows(400, 5, list(range(8))).tensors
    for _ in range(30):
        optimizer.zero_grad()
        functional.cross_entropy(net(inputs), labels).backward()
        optimizer.step()
    net[-1] = nn.Linear(64, 6)
    return net


def test_a_trained_start_gets_heads_of_its_own_unless_it_is_frozen(tmp_path):
    net = pretrained()
    before = net[0].weight.detach().clone()
    society = harvest(tmp_path / "tuned", net)
    assert tags(society) == ["head-means", "start-means"]
    assert society.weights(society.members["run/start-means"])["network.0.weight"].equal(before)
    assert society.check(VAL, BUILD) == []
    net = pretrained()
    net[:-1].requires_grad_(False)
    assert tags(harvest(tmp_path / "frozen", net)) == ["head-means"]


@pytest.mark.parametrize(
    "initialise", [nn.init.kaiming_normal_, nn.init.orthogonal_, nn.init.xavier_uniform_, nn.init.zeros_]
)
def test_no_usual_initialisation_looks_trained(initialise):
    assert not looks_trained({str(n): initialise(torch.empty(64 * n, 96)) for n in (1, 2, 3)})


def test_a_network_with_no_embeddings_goes_on_without_heads(tmp_path):
    assert tags(harvest(tmp_path, nn.Linear(20, 6))) == []


def test_a_stored_run_gets_the_same_heads(tmp_path):
    during = harvest(tmp_path / "during")
    torch.manual_seed(0)
    society = harvest(tmp_path / "after", heads=False)
    (head,) = add_heads(society, Training(TRAIN, VAL, build=BUILD))
    torch.testing.assert_close(society.evidence().logits[head.name], during.evidence().logits[head.name])


@pytest.mark.parametrize(
    "shape",
    [
        shapes.LikeATransformer,
        shapes.GraphBatch,
        shapes.StandardisesInPlace,
        shapes.BinarySigmoid,
        shapes.LabelsFromOne,
    ],
)
def test_heads_read_a_module_as_its_step_does(tmp_path, shape):
    society, module = fit(tmp_path, shape, heads=True)
    assert society.evidence().accuracy("run/head-means") > 0.65
    assert society.check(batches(shape, 90, 1), {"run": module}) == []


class Text(nn.Module):
    def __init__(self, padding_idx):
        super().__init__()
        self.words = nn.Embedding(30, 8, padding_idx=padding_idx)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 4)
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        return self.head(self.encoder(self.words(ids), src_key_padding_mask=ids == 0)[:, 0])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_padding_changes_no_embedding():
    net, ids = Text(None).eval(), torch.randint(1, 30, (5, 7))
    embedding = find_embedding(net, lambda: net(ids))
    assert [path for path, _ in embedding.blocks] == [f"encoder.layers.{n}" for n in (1, 2, 3)]
    padded = functional.pad(ids, (0, 4))
    torch.testing.assert_close(
        embedding.of(net, lambda: net(padded)), embedding.of(net, lambda: net(ids)), atol=1e-5, rtol=0
    )


def test_strangers_are_told_by_distance(tmp_path):
    society = harvest(tmp_path, epochs=4)
    inputs = torch.cat([INPUTS, rows(120, 4, [6, 7]).tensors[0]])
    is_strange = torch.arange(240) >= 120

    def area(committee):
        return roc_auc_score(
            is_strange, LogifoldModule(society, committee=committee, build=BUILD)(inputs).strangeness
        )

    assert area(None) > max(area(["run/epoch-003"]), 0.85)


def test_new_classes_are_learnt_from_a_few_examples_again_and_again(tmp_path):
    society, val = harvest(tmp_path), VAL.dataset
    module = LogifoldModule(society, build=BUILD)
    before = (module(INPUTS).prediction == torch.arange(120) % 6).float().mean()
    for new in (6, 7):
        val = ConcatDataset([val, rows(50, new, [new])])
        (head,) = society.learn_classes(batched(rows(10, 10 + new, [new])), batched(val), BUILD)
        assert len(head.targets) == len(society.classes) == new + 1
    assert society.learn_classes(batched(rows(10, 17, [7])), batched(val), BUILD) == []
    inputs, labels = rows(200, 20, [6, 7]).tensors
    assert (module(inputs).prediction == labels).float().mean() > 0.7
    assert (module(INPUTS).prediction == torch.arange(120) % 6).float().mean() > before - 0.05
    assert society.check(batched(val), BUILD) == []


@pytest.mark.parametrize(
    ("heads", "count", "val", "message"),
    [
        (False, 10, None, "has none"),
        (True, 2, None, "3 examples or more"),
        (True, 10, rows(50, 6, [6]), "in their order"),
    ],
)
def test_what_cannot_be_learnt_changes_nothing(tmp_path, heads, count, val, message):
    society = harvest(tmp_path, heads=heads)
    val = val or ConcatDataset([VAL.dataset, rows(50, 6, [6])])
    with pytest.raises(LogifoldError, match=message):
        society.learn_classes(batched(rows(count, 16, [6])), batched(val), BUILD)
    assert society.classes == CLASSES
