"""A rule from one file is known by its name, stored, reopened and reported. Old pickles still vote."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from logifold import Glued, Society
from logifold.errors import LogifoldError
from logifold.report.evaluation import Evaluation, Panel, fit_rivals
from logifold.report.results import result_files
from logifold.report.terminal import print_evaluation
from logifold.voting.rules import RIVALS, RULES, make_rule
from tests.deploy.helpers import THIN, pool, society_of
from tests.voting.release_classifiers import answers
from tests.voting.toy_rule import Champion


def test_a_toy_rule_is_stored_reopened_and_reported(tmp_path, monkeypatch):
    validation, test = (pool({"weak": (THIN, 1.0), "strong": (THIN, 3.0)}, 300, seed) for seed in (0, 1))
    society = society_of(tmp_path, validation)
    first = society.vote(test.logits, "champion")
    assert first.prediction.equal(test.logits["strong"].argmax(1))

    monkeypatch.setattr(Champion, "learn", lambda *_: pytest.fail("The rule was fitted again."))
    reopened = Society(society.path)
    rule = reopened.fit("champion")
    panel = Panel(reopened.evidence(), rule, fit_rivals(rule, reopened.fit))
    evaluation = Evaluation(panel, panel.observe(test.logits), test.labels)
    assert evaluation.vote.probabilities.equal(first.probabilities)

    files, accuracy = result_files(evaluation), int((first.prediction == test.labels).sum()) / 300
    report = json.loads(files["report.json"])
    assert (report["rule"], report["champion"]) == ("champion", "strong")
    assert report["accuracy"]["champion"] == accuracy and {"glued", "refined"} < set(report["accuracy"])
    assert f"<b>{accuracy:.2%}</b>champion vote" in files["report.html"].decode()
    print_evaluation(evaluation, console := Console(record=True, width=100))
    lines = console.export_text().splitlines()
    assert any("│ champion vote" in line and f"{accuracy:.2%}" in line for line in lines)


def test_a_subclass_takes_no_built_in_name_and_is_a_rival_only_if_it_says_so():
    class Impostor(Glued):
        name = "glued"

    class Quiet(Glued):
        name = "quiet"

    class Loud(Glued, rival=True):
        name = "loud"

    try:
        assert [type(make_rule(name)) for name in ("glued", "quiet", "loud")] == [Glued, Quiet, Loud]
        assert sorted(RIVALS) == ["glued", "loud", "refined"]
        with pytest.raises(LogifoldError, match="no rule 'cascade'"):
            make_rule("cascade")
    finally:
        del RULES["quiet"], RULES["loud"]
        RIVALS.discard("loud")


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_classifiers_pickled_with_the_release_give_the_same_answers():
    pytest.importorskip("numpy._core", reason="this NumPy cannot read what NumPy 2 pickled")
    stored = pickle.loads(
        (Path(__file__).parents[1] / "fixtures/release-f288123/classifiers.pkl").read_bytes()
    )
    assert len(stored) == 6 and stored["glued", 0.95][0].rule_.summary()["promise"]["certified"]
    for classifier, expected in stored.values():
        found = answers(classifier)
        assert found.keys() == expected.keys()
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, atol=1e-5)
