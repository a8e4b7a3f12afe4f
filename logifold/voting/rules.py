"""Rules by name."""

from copy import deepcopy

from logifold.errors import LogifoldError, listing
from logifold.voting.glued.rule import Glued
from logifold.voting.order import Order
from logifold.voting.refined.rule import Refined
from logifold.voting.rule import RULES, Rule

#: Defining a rule enters it in `RULES`.
BUILT_IN = (Glued, Refined, Order)
DEFAULT_RULE = Glued.name


def make_rule(rule: str | Rule) -> Rule:
    """A rule to fit. One that the caller passes is copied, so fitting it again changes no earlier fit."""
    if isinstance(rule, Rule):
        return deepcopy(rule)
    if not isinstance(rule, str) or rule not in RULES:
        raise LogifoldError(f"There is no rule {rule!r}. Choose from {listing(RULES)}, or pass a Rule.")
    return RULES[rule]()
