"""Rules by name. Each folder beside this file is imported, so that the rule in it registers itself."""

import pkgutil
from copy import deepcopy
from importlib import import_module

from logifold import voting
from logifold.errors import LogifoldError, listing
from logifold.voting.rule import RULES, Rule

DEFAULT_RULE = "glued"

for _folder in pkgutil.iter_modules(voting.__path__, "logifold.voting."):
    if _folder.ispkg:
        import_module(_folder.name)


def make_rule(rule: str | Rule) -> Rule:
    """A rule to fit. One that the caller passes is copied, so fitting it again changes no earlier fit."""
    if isinstance(rule, Rule):
        return deepcopy(rule)
    if not isinstance(rule, str) or rule not in RULES:
        raise LogifoldError(f"There is no rule {rule!r}. Choose from {listing(RULES)}, or pass a Rule.")
    return RULES[rule]()
