"""A metric is said once, and the society remembers it."""

import pytest

from logifold import Glued, LogifoldError, LogifoldModule, Society
from logifold.cli import main
from logifold.deploy import compress
from tests.helpers import CLASSES, chart, loader, network, only_epochs, trainer

BUILD = {"first": network()}


@pytest.fixture
def society(tmp_path):
    harvest = only_epochs(tmp_path, "first", metric="macro_f1")
    trainer(harvest, max_epochs=2).fit(chart(), loader(64, 0), loader(121, 1))
    return Society(tmp_path)


def test_the_module_its_baselines_show_and_compress_use_it(society, capsys):
    module = LogifoldModule(society, build=BUILD)
    trainer().test(module, loader(50, 2), verbose=False)
    methods = module.evaluation.methods
    assert [rule.goal.metric for rule in (methods.rule, *methods.tuned.values())] == ["macro_f1"] * 3
    assert compress(society, costs={"first": 1}, loss=0.1).metric == "macro_f1"
    assert society.fit(committee="fast").goal.metric == "macro_f1"
    assert main(["show", str(society.path)]) == 0
    assert "Macro-F1" in capsys.readouterr().out


def test_it_holds_until_something_else_is_said(society):
    assert society.fit(Glued(metric="accuracy")).goal.name == "accuracy"
    assert society.fit(Glued(costs={"cat": {"dog": 5}})).goal.metric is None
    with society.run("second", network(), val=loader(121, 1)) as run:
        assert run.options.keeping.metric == "macro_f1"
    with society.run("third", network(), val=loader(121, 1), metric=lambda labels, answers: 0.0):
        assert society.metric == "macro_f1"
    with pytest.raises(LogifoldError, match="no metric"):
        society.metric = "macro"
    society.metric = None
    assert Society(society.path, CLASSES).fit().goal.keeps_operating_point
