"""Societies that earlier releases stored open whole, and their members run as they did."""

import json
import shutil

import pytest
import torch
from torch.utils.data import DataLoader

from logifold import LogifoldModule, Society
from logifold.files import transaction
from tests.helpers import ROOT
from tests.society.storage.stored_calls import BUILD, INPUTS, answers, rows


@pytest.fixture(params=["format-2", "format-3"])
def folder(request, tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / request.param / "calls", tmp_path / "calls")


def assert_as_recorded(folder):
    expected = json.loads((folder / "expected.json").read_text())
    assert len(expected) == 14
    torch.testing.assert_close(answers(folder), expected, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("error:Some members")
def test_every_kind_of_member_gives_its_recorded_answers_and_nothing_is_rewritten(folder):
    before = {path: path.read_bytes() for path in folder.rglob("*.json")}
    assert_as_recorded(folder)
    assert {path: path.read_bytes() for path in folder.rglob("*.json")} == before


@pytest.mark.filterwarnings("error:Some members")
def test_they_give_the_same_once_their_records_are_rewritten(folder):
    torch.manual_seed(1)
    for name in ("held-out", "folded"):
        Society(folder / name).revalidate(DataLoader(rows(60), 16), BUILD)
        assert json.loads((folder / name / "society.json").read_text())["format"] == 3
    assert_as_recorded(folder)


def test_a_record_that_says_nothing_of_hooks_still_gets_them(tmp_path):
    path = shutil.copytree(
        ROOT / "tests" / "fixtures" / "format-2" / "calls" / "held-out", tmp_path / "society"
    )
    expected = LogifoldModule(path, committee=["hooked/epoch-000"], build=BUILD)(INPUTS)
    (file,) = path.glob("members/hooked-epoch-000-*.json")
    record = json.loads(file.read_text())
    del record["checksum"], record["network"]["hooks"], record["lineage"]["settings"]["hardware"]
    with transaction(path) as files:
        files.write_document(file, record)
    vote = LogifoldModule(path, committee=["hooked/epoch-000"], build=BUILD)(INPUTS)
    torch.testing.assert_close(vote.probabilities, expected.probabilities)
