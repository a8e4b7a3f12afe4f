"""Text models on their way out: an export that takes strings, and `save_pretrained`."""

import numpy as np
import pytest
import torch
from torch import nn

transformers = pytest.importorskip("transformers", reason="needs logifold[huggingface]")
pytest.importorskip("accelerate", reason="needs logifold[huggingface]")

from logifold import LogifoldError, LogifoldModule, Society  # noqa: E402
from logifold.cli import main  # noqa: E402
from logifold.deploy import export, save_pretrained  # noqa: E402
from logifold.deploy.runner import Committee  # noqa: E402
from logifold.deploy.texts import Texts  # noqa: E402
from tests.helpers import CLASSES  # noqa: E402
from tests.huggingface.tiny import VAL, batches, bert, pad  # noqa: E402

TEXTS = ["w5 w17", "w30", "w9 w9 w21 w33 w8", " ".join(["w12"] * 40)]


@pytest.fixture
def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(5, 40))]
    return transformers.BertTokenizer({word: id for id, word in enumerate(words)}, model_max_length=16)


def society_of(folder, model):
    society = Society(folder / "society", CLASSES)
    with society.run("first", model, val=batches(VAL)) as run:
        run.offer(0)
    return society


@pytest.mark.parametrize("format", ["torch", pytest.param("onnx", marks=pytest.mark.long)])
def test_the_runner_takes_strings(tmp_path, tokenizer, format):
    pytest.importorskip("onnxscript" if format == "onnx" else "torch")
    society = society_of(tmp_path, bert(initializer_range=1.0))
    runner = Committee(export(society, TEXTS[:3], tmp_path / "out", None, format=format, tokenizer=tokenizer))
    tokens = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    expected = LogifoldModule(society)(tokens).probabilities
    assert expected.std(0).max() > 1e-3
    for given in (TEXTS, np.array(TEXTS), tokens):
        assert np.allclose(runner(given)["probabilities"], expected, atol=1e-5)
    assert np.allclose(runner(TEXTS[1])["probabilities"], expected[1:2], atol=1e-5)
    assert runner([])["names"] == []
    with pytest.raises(ValueError, match="all be strings"):
        runner(["w5", None])


def test_unnamed_inputs_are_told_by_their_values_and_a_fixed_width_is_kept(tokenizer):
    tokens = tokenizer(TEXTS[:3], padding=True, return_tensors="pt")
    sample = dict(enumerate(tokens[key] for key in ("attention_mask", "token_type_ids", "input_ids")))
    wanted = [{"key": key, "shape": [7]} for key in sample]
    texts = Texts(tokenizer)
    texts.attach(wanted, sample)
    assert [each["field"] for each in wanted] == ["attention_mask", "type_ids", "ids"]
    assert [texts.batch([text])["input_ids"].shape[1] for text in TEXTS] == [7] * 4
    for wrong, cause in ((torch.rand(3, 7), "no table of tokens"), (sample[2] + 40, "tokenizer lacks")):
        with pytest.raises(LogifoldError, match=cause):
            texts.attach(wanted, sample | {2: wrong})
    with pytest.raises(LogifoldError, match="fast tokenizer"):
        Texts("bert-base-uncased")


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_library_loads_what_is_saved(tmp_path, tokenizer, has_adapter):
    model = bert(initializer_range=1.0, id2label={output: f"LABEL_{output}" for output in range(3)})
    if has_adapter:
        peft = pytest.importorskip("peft", reason="needs logifold[peft]")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))
    society = society_of(tmp_path, model)
    assert main(["weights", str(society.path), str(tmp_path / "out"), "pretrained=true"]) == 0
    folder = save_pretrained(society, tmp_path / "out", tokenizer=tokenizer)
    loaded = transformers.pipeline("text-classification", str(folder))
    assert loaded("w5")[0]["label"] in CLASSES
    stored = society.evidence().logits["first/epoch-000"]
    assert torch.allclose(loaded.model(**pad(VAL)).logits, stored, atol=1e-3)


def test_a_head_outside_the_librarys_model_is_not_dropped(tmp_path):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = bert().bert
            self.head = nn.Linear(16, 3)

        def forward(self, input_ids, attention_mask):
            return self.head(self.body(input_ids, attention_mask).pooler_output)

    with pytest.raises(LogifoldError, match=r"'head\.weight'.* outside"):
        save_pretrained(society_of(tmp_path, Own()), tmp_path / "out", build={"first": Own})
