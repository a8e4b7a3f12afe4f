"""Vote on a pool of saved outputs, with no network."""

from logifold import runs
from logifold.runs.settings import VoteSettings as Settings
from logifold.runs.settings import read_settings

ARGUMENTS = ("POOL.yaml",)


def main(manifest: str, overrides: list[str]) -> None:
    settings = read_settings(Settings, overrides)

    from logifold.pools import read_pool
    from logifold.report.evaluation import Evaluation, Panel, fit_rivals
    from logifold.voting.rules import make_rule

    pool = read_pool(manifest, settings.seed)
    rule = make_rule(settings.rule).fit(pool.evidence, settings.accuracy)
    panel = Panel(pool.evidence, rule, fit_rivals(rule, lambda name: make_rule(name).fit(pool.evidence)))
    runs.deliver(Evaluation(panel, panel.observe(pool.test), pool.test_labels, pool.test_ids), settings)
