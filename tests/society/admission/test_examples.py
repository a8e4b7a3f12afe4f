"""The scripts in docs/examples, run as they are."""

import runpy

import pandas as pd
import pytest

from tests.helpers import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "docs" / "examples" / f"{name}.py"))


def test_an_existing_project_and_its_old_checkpoints():
    made = example("existing_project")
    assert [
        (member.run, member.epoch) for member in made["society"].members.values() if not member.is_derived
    ] == [(run, epoch) for run in ("new", "old") for epoch in range(3)]
    assert made["scores"]["test/accuracy"] > 0.9


def test_three_sites_agree_from_models_and_from_files():
    made = example("three_sites")
    vote, from_files = made["vote"], pd.read_csv("results/predictions.csv")
    assert from_files["prediction"].tolist() == vote.names
    assert from_files["confidence"].tolist() == pytest.approx(vote.confidence.tolist(), abs=0.01)
    # No site knows more than six of the ten classes.
    assert (vote.prediction == made["labels"][made["test"]]).float().mean() > 0.8


@pytest.mark.long
def test_a_frozen_distilbert_takes_the_room_of_one_copy():
    made = example("text_classifier")
    assert len(made["society"]) == 5
    assert made["one_copy"] < made["on_disk"] < 1.1 * made["one_copy"]
    assert made["scores"]["test/accuracy"] > 0.8
