"""Rules by name."""

from copy import deepcopy
from dataclasses import replace

from logifold.errors import LogifoldError, listing
from logifold.voting.certified import CertifiedRule
from logifold.voting.glued.rule import Glued
from logifold.voting.order import Order
from logifold.voting.refined.rule import Refined
from logifold.voting.rule import RULES, Rule

#: Defining a rule enters it in `RULES`.
BUILT_IN = (Glued, Refined, Order)
DEFAULT_RULE = Glued.name


def make_rule(rule: str | Rule, metric: str | None = None) -> Rule:
    """A rule to fit. One that the caller passes is copied, so fitting it again changes no earlier fit.

    It aims at ``metric`` if it can take one, and has neither a metric nor costs of its own.
    """
    if not isinstance(rule, Rule) and not (isinstance(rule, str) and rule in RULES):
        raise LogifoldError(f"There is no rule {rule!r}. Choose from {listing(RULES)}, or pass a Rule.")
    made = deepcopy(rule) if isinstance(rule, Rule) else RULES[rule]()
    if isinstance(made, CertifiedRule) and made.goal.metric is None and made.goal.costs is None:
        made.goal = replace(made.goal, metric=metric)
    return made
