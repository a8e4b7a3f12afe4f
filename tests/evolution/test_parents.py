import pytest
import torch

from logifold import Glued, Society
from logifold.evolution import fine_tune
from logifold.evolution.engine.parents import choose_parent
from logifold.report.methods import Methods
from logifold.voting.ranking import rank
from tests.evolution.helpers import network, rows, training


@pytest.mark.filterwarnings("ignore:.*no better than chance")
def test_the_default_parent_is_the_best_network_even_where_another_is_right_more_often(tmp_path):
    val = torch.utils.data.DataLoader(rows(60, 1), 60)
    society = Society(tmp_path, list("abcd"))
    build = {}
    for seed in range(12):
        torch.manual_seed(seed)
        build[f"net-{seed}"] = network()
        society.add(f"net-{seed}", build[f"net-{seed}"], val=val)
    disagreements = 0
    for size in range(2, 13):
        names = list(build)[size - 2 : size]
        society.save_committee("pair", names)
        best = society.best_network("pair").name
        assert choose_parent(society, "pair", training(val, build=build)).name == best
        disagreements += rank(society.evidence(names), "score")[0] != best
    assert disagreements


def test_a_clear_winner_is_the_best_network_the_default_parent_and_the_best_chart(society):
    longer = fine_tune(society, training(epochs=4), name="longer").name
    evidence = society.evidence()
    assert society.best_network().name == longer
    assert choose_parent(society, None, training()).name == longer
    assert Methods(evidence, Glued().fit(evidence)).best_chart == longer
