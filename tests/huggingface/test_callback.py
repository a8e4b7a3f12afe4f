"""HarvestCallback under a real transformers.Trainer, and Hugging Face networks as members."""

import json
from pathlib import Path

import lightning as L
import pytest
import torch

transformers = pytest.importorskip("transformers", reason="needs logifold[huggingface]")
pytest.importorskip("accelerate", reason="needs logifold[huggingface]")

from logifold import Harvest, LogifoldError, LogifoldModule, Society  # noqa: E402
from logifold.huggingface import HarvestCallback  # noqa: E402
from logifold.members.runner import Runner  # noqa: E402
from logifold.models import build_network, describe_network  # noqa: E402
from tests.helpers import CLASSES, python, trainer  # noqa: E402
from tests.huggingface.tiny import VAL, batches, bert, fitter, pad, texts  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:Harvest")
EPOCHS = ["first/epoch-000", "first/epoch-001", "first/epoch-002"]


def require_all_run_again(path, build=None, tolerance=1e-5):
    society = Society(path)
    runner = Runner(society, build)
    for name, member in society.members.items():
        stored = society.evidence([name]).logits[name].float()
        assert torch.allclose(runner.logits(member, [pad(VAL)]).float(), stored, atol=tolerance), name
    return society


def require_stored(society, name, model):
    stored = society.state_dict(name)
    assert all(torch.equal(stored[key], weight) for key, weight in model.state_dict().items())


def test_as_printed_it_harvests_each_epoch_and_changes_no_training(tmp_path, capsys):
    model = bert()
    model.config.name_or_path = model.name_or_path = str(tmp_path)
    fitter(tmp_path, HarvestCallback(tmp_path / "society", "first"), model=model).train()
    assert "Harvest 'first': accuracy on" in capsys.readouterr().out
    society = require_all_run_again(tmp_path / "society")
    assert society.classes == CLASSES
    assert list(society.members)[:3] == EPOCHS
    assert {"first/mean-1", "first/head-means"} < society.members.keys()
    assert not any(str(tmp_path) in file.read_text() for file in society.path.rglob("*.json"))
    (alone := fitter(tmp_path)).train()
    require_stored(society, EPOCHS[-1], alone.model)
    (metrics,) = trainer().test(LogifoldModule(society), batches(texts(60, 2)), verbose=False)
    assert metrics["test/accuracy"] > 0.6


def test_it_follows_eval_steps_and_keeps_the_last_weights_beside_the_best(tmp_path):
    steps = {"eval_strategy": "steps", "eval_steps": 5, "save_steps": 5}
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    sorted_rows = {"train_sampling_strategy": "group_by_length", "dataloader_drop_last": True}
    harvest = HarvestCallback(tmp_path / "society", "first")
    (
        fit := fitter(
            tmp_path,
            harvest,
            val={"main": VAL},
            **steps,
            **worst | {"metric_for_best_model": "main_loss"},
            **sorted_rows,
        )
    ).train()
    society = require_all_run_again(harvest.society.path)
    assert list(society.members)[:3] == ["first/epoch-001-step-5", "first/epoch-002-step-10", EPOCHS[-1]]
    require_stored(society, "first/epoch-001-step-5", fit.model)
    last = bert().from_pretrained(tmp_path / "trainer" / "checkpoint-12")
    require_stored(society, EPOCHS[-1], last)


def test_it_resumes_its_own_series(tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            raise KeyboardInterrupt

    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    with pytest.raises(KeyboardInterrupt):
        fitter(
            tmp_path, HarvestCallback(tmp_path / "society", "first", average=True), Stop(), **each_epoch
        ).train()
    harvest = HarvestCallback(tmp_path / "society", "first", average=True)
    fitter(tmp_path, harvest, **each_epoch).train(resume_from_checkpoint=True)
    members = require_all_run_again(tmp_path / "society").members
    assert list(members)[:3] == EPOCHS
    assert len({member.run_id for member in members.values()}) == 1


@pytest.mark.parametrize(
    ("changes", "classes", "cause"),
    [
        ({"val": None}, None, "eval_dataset"),
        ({"model": bert(problem_type="multi_label_classification")}, None, "Multi-label"),
        ({"model": bert(id2label={0: "score"})}, None, "regression"),
        ({"val": [row | {"labels": [1.0, 1.0, 0.0]} for row in VAL]}, None, "one class per row"),
        ({}, CLASSES[::-1], "society's order"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, changes, classes, cause):
    fit = fitter(tmp_path, HarvestCallback(tmp_path / "society", classes=classes), **changes)
    with pytest.raises(LogifoldError, match=cause):
        fit.train()
    assert fit.state.global_step == 0


def test_a_changed_network_needs_build(tmp_path):
    model = bert(id2label={output: f"LABEL_{output}" for output in range(3)})
    model.classifier = torch.nn.Sequential(torch.nn.Tanh(), model.classifier)
    fitter(tmp_path, HarvestCallback(tmp_path / "society", "first"), model=model, max_steps=2).train()
    assert require_all_run_again(tmp_path / "society", {"first": model}).classes == [0, 1, 2]
    with pytest.raises(LogifoldError, match="build="):
        require_all_run_again(tmp_path / "society")
    hooked = bert()
    hooked.classifier.register_forward_hook(lambda _, __, scores: -scores)
    assert describe_network(hooked) is None


@pytest.mark.parametrize(
    "edit",
    [
        {"model": "pipeline"},
        {"model": "AutoModelForSequenceClassification"},
        {"config": {"attn_implementation": "someone/kernel"}},
        {"config": {"text_config": {"auto_map": {"AutoModel": "code.Model"}}}},
        {"lora": {"megatron_core": "code"}},
    ],
)
def test_settings_that_name_code_are_refused(edit):
    with pytest.raises(LogifoldError, match=r"no classifier|name code"):
        build_network(describe_network(bert()) | edit)


class Tuned(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.parametrize("loop", ["transformers", pytest.param("lightning", marks=pytest.mark.long)])
def test_lora_runs_again_and_its_frozen_layers_are_stored_once(tmp_path, loop):
    peft = pytest.importorskip("peft", reason="needs logifold[peft]")
    model = peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS", r=2))
    path = tmp_path / "society"
    if loop == "transformers":
        mixed = {"bf16": True, "gradient_checkpointing": True}
        fitter(tmp_path, HarvestCallback(path, "first"), model=model, **mixed).train()
        society = require_all_run_again(path, tolerance=0.02)
    else:
        model = Tuned(model)
        trainer(Harvest(path, "first", classes=CLASSES)).fit(model, batches(texts(32, 0)), batches(VAL))
        society = require_all_run_again(path, {"first": model})
    first, *_, last = (member.weights for member in society.members.values() if member.role != "head")
    trained = {key for key, weight in model.named_parameters() if weight.requires_grad}
    # The store shares no tiny tensor.
    frozen = [
        key for key, weight in model.state_dict().items() if weight.nbytes >= 1024 and key not in trained
    ]
    assert len(frozen) > 5
    assert all(first[key] == last[key] for key in frozen)
    assert all(first[key] != last[key] for key in trained)


@pytest.mark.long
def test_two_processes(tmp_path):
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    python(*launch, Path(__file__).with_name("tiny.py"), tmp_path, timeout=170)
    society = require_all_run_again(tmp_path / "society")
    assert list(society.members)[:3] == EPOCHS
    for rank in range(2):
        seen = torch.load(tmp_path / f"rank{rank}.pt", weights_only=False)
        assert seen["members"] == list(society.members)
        assert torch.allclose(torch.tensor(seen["logits"]), society.evidence().logits[EPOCHS[-1]], atol=1e-5)
        assert "101" in seen["refusal"]


@pytest.mark.long
def test_minilm_learns_banking77_and_votes_in_a_fresh_process(tmp_path, shared):
    script = Path(__file__).with_name("banking.py")
    data = shared / "data" / "text" / "banking77"
    assert "Harvest 'first'" in python(script, "fit", data, 1000, 3, cwd=tmp_path).stdout
    figures = json.loads(python(script, "vote", data, 500, cwd=tmp_path).stdout.splitlines()[-1])
    assert figures["test/accuracy"] > 0.5
