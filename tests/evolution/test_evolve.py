import shutil

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from logifold import LogifoldError, Society
from logifold.evolution import battle, evolve, fine_tune, migrate, specialize, story
from logifold.evolution.engine import child_module
from logifold.evolution.search import generations
from logifold.evolution.search.judging import Trial, confused_group, helps, idle_charts
from logifold.society.storage.tensors import contents
from tests.evolution.helpers import QUIET, found, training, with_other_calibration_rows


def run(society, epochs=8, val=None, said=None, **trainer):
    given = training(val, epochs=4, recipe={"lr": 0.02}, trainer={**QUIET, **trainer})
    return evolve(society, given, epochs=epochs, say=(said if said is not None else []).append)


def test_evolve_keeps_what_helps_within_its_budget_and_says_so(society):
    said = []
    records = run(society, said=said)
    assert records[0]["move"]["kind"] == "train" and "it is unconverged" in said[0]
    assert records[0]["kept"] and records[0]["gain"] > 0 and not all(record["kept"] for record in records)
    assert 7 < sum(record["epochs"] for record in records) <= 8
    assert all((record["child"] in society.active) == record["kept"] for record in records)
    assert said == [record["text"] for record in records] and "Validation accuracy" in said[0]
    assert society.select("evolve") == [record["child"] for record in records]
    assert sum("Generation" in line for line in story(society)) == len(records)

    assert run(society) == records and len(society) == 2 + len(records)
    assert len(run(society, epochs=9)) > len(records)


def test_nothing_that_grows_a_society_sees_the_calibration_rows(society, tmp_path):
    def grow(society, val):
        specialize(society, training(val, epochs=3, recipe={"lr": 0.3, "schedule": "constant"}))
        migrate(society, training(val, epochs=3, recipe={"lr": 0.1, "schedule": "constant"}))
        fine_tune(society, training(val, keep="coverage"))
        records = run(society, 8, val)
        return (
            [(record["move"], record["gain"], record["kept"], record["pruned"]) for record in records],
            battle(society, 0.8),
            {name: (member.targets, contents(member.weights)) for name, member in society.members.items()},
        )

    val = with_other_calibration_rows(society)
    other = found(tmp_path / "other", val)
    assert other.evidence().accuracy("base/epoch-001") < society.evidence().accuracy("base/epoch-001") - 0.1
    assert grow(other, val) == grow(society, None)


class Stop(Exception):
    pass


def test_stopped_in_training_it_resumes_from_the_last_epoch(society):
    epochs = []

    def note(trainer, module):
        epochs.append(trainer.current_epoch)
        if epochs == [0, 1, 2]:
            raise Stop

    callbacks = [LambdaCallback(on_train_epoch_start=note)]
    with pytest.raises(Stop):
        run(society, 4.4, callbacks=callbacks)
    assert len(society) == 2
    (record,) = run(society, 4.4, callbacks=callbacks)
    assert epochs == [0, 1, 2, 2, 3] and record["epochs"] == 4 and record["kept"]
    assert not list(society.path.rglob("*.ckpt"))


@pytest.mark.parametrize("place", [(generations._Evolution, "conclude"), (generations, "now")])
def test_stopped_around_the_judging_nothing_is_lost_or_doubled(society, tmp_path, monkeypatch, place):
    def stop(*_):
        raise Stop

    whole = Society(shutil.copytree(society.path, tmp_path / "whole"))
    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(*place, stop)
        run(society, 4.4)
    resumed, expected = run(society, 4.4), run(whole, 4.4)
    assert [(r["child"], r["gain"], r["epochs"]) for r in resumed] == [
        (r["child"], r["gain"], r["epochs"]) for r in expected
    ]
    assert society.active == whole.active and len(story(society)) == len(story(whole))


def test_a_child_that_diverges_ends_only_its_generation(society):
    given = training(recipe={"lr": 1e30, "optimizer": "sgd"})
    records = evolve(society, given, epochs=3, say=lambda text: None)
    assert records and not any(record["kept"] for record in records) and len(society) == 2


def test_a_child_on_the_clock_ends_its_schedule_when_its_time_is_up(society, monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    def tick(trainer, *_):
        rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        clock.now += 1

    clock, rates = Clock(), []
    monkeypatch.setattr(child_module, "time", clock)
    trainer = {**QUIET, "callbacks": [LambdaCallback(on_before_optimizer_step=tick)]}
    child = fine_tune(society, training(epochs=30, keep="last", trainer=trainer).changed(time_limit=20))
    assert len(rates) == 20 and child.lineage.cost["epochs"] == 2.5
    assert rates[0] < rates[2] == pytest.approx(1e-3, rel=0.01) and rates[-1] < 1e-4


def test_the_bar_keeps_noise_out_over_many_generations():
    def trial(loss):
        return Trial(loss, *[torch.empty(0)] * 4)

    generator, before = torch.Generator().manual_seed(0), trial(torch.zeros(500))
    useless = [trial(torch.randn(500, generator=generator)) for _ in range(200)]
    # Keeping whatever lowers the loss would keep about a hundred.
    assert sum(helps(before, after, tries) for tries, after in enumerate(useless)) <= 4
    assert helps(before, trial(useless[0].loss - 0.3), 200)


def test_the_confused_group_is_where_the_doubt_is():
    labels, rival = torch.tensor([0, 1, 2, 3, 4, 5]), torch.tensor([1, 0, 1, 4, 3, 0])
    trial = Trial(
        torch.empty(0), torch.empty(0), rival, torch.tensor([0.5, 0.5, 0.6, 0.2, 0.2, 0.01]), torch.empty(0)
    )
    assert confused_group(trial, labels, range(6), []) == [0, 1, 2]
    assert confused_group(trial, labels, range(6), [frozenset({0, 1, 2})]) == [3, 4]


@pytest.mark.filterwarnings("ignore:.*no better than chance")
def test_pruning_takes_useless_charts_and_leaves_three(society):
    evidence = society.evidence()
    for number in range(4):
        wrong = -(1 + number) * evidence.logits["base/epoch-001"]
        society.add(f"wrong-{number}", wrong, kind="logits", val=evidence.labels)
    idle = idle_charts(society.evidence().for_choosing(), ["base/epoch-000"])
    assert len(idle) == 3 and all(name.startswith("wrong") for name in idle)


@pytest.mark.parametrize(
    "budget", [{}, {"minutes": 1, "epochs": 1}, {"minutes": 0}, {"minutes": float("nan")}]
)
def test_evolve_needs_one_positive_budget(society, budget):
    with pytest.raises(LogifoldError, match="`minutes`"):
        evolve(society, training(), **budget)
