"""A rule from one file is known by its name, stored, reopened and reported."""

import json

import pytest
from rich.console import Console

from logifold import Glued, Society
from logifold.errors import LogifoldError
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods, fit_rivals
from logifold.report.results import result_files
from logifold.report.terminal import print_evaluation
from logifold.voting.rule import RIVALS, RULES
from logifold.voting.rules import make_rule
from tests.deploy.helpers import THIN, pool, society_of
from tests.voting.toy_rule import Champion


def test_a_toy_rule_is_stored_reopened_and_reported(tmp_path, monkeypatch):
    validation, test = (pool({"weak": (THIN, 1.0), "strong": (THIN, 3.0)}, 300, seed) for seed in (0, 1))
    society = society_of(tmp_path, validation)
    first = society.vote(test.logits, "champion")
    assert first.prediction.equal(test.logits["strong"].argmax(1))

    monkeypatch.setattr(Champion, "learn", lambda *_: pytest.fail("The rule was fitted again."))
    reopened = Society(society.path)
    rule = reopened.fit("champion")
    methods = Methods(reopened.evidence(), rule, fit_rivals(rule, reopened.fit))
    evaluation = Evaluation.of(methods, test.logits, test.labels)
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
