"""The settings that choose a rule and its goal. Nothing here imports torch, for the sake of `--help`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logifold.errors import LogifoldError
from logifold.limits import MAX_MANIFEST_BYTES
from logifold.setting import setting

if TYPE_CHECKING:
    from logifold.voting.rule import Rule

CONFIDENCE = 0.95


@dataclass
class RuleSettings:
    """How to vote."""

    rule: str = setting("glued", "glued or refined.")
    accuracy: float | None = setting(None, "The accuracy wanted among the accepted rows, such as 0.99.")
    confidence: float | None = setting(
        CONFIDENCE, "How sure the promise of that accuracy must be. With null, a threshold is only estimated."
    )
    metric: str | None = setting(
        None,
        "The goal: accuracy, balanced_accuracy, macro_f1, roc_auc, average_precision or log_loss.",
    )
    costs: Any = setting(
        None,
        "In place of a metric: [[0,1],[5,0]] by label and answer, {sick: {well: 5}}, or a YAML or JSON file.",
    )
    prior: Any = setting(
        None,
        "The mix of classes to expect: uniform, adapt, a share for each class, or a YAML or JSON file of "
        "those.",
    )
    per_class: bool = setting(False, "With `accuracy`, the promise holds for each class that is answered.")
    strangers: float | None = setting(
        None, "Do not accept rows unlike the validation rows, at this rate of false rejections, such as 0.01."
    )
    on_shift: str | None = setting(
        None, "accept, to keep accepting rows in a pass whose shift endangers the promise."
    )

    def __post_init__(self) -> None:
        from logifold.voting.rule import check_accuracy

        self.make_rule()
        check_accuracy(self.accuracy)

    def goal(self) -> dict[str, Any]:
        """The keywords for `Glued` that are set."""
        keys = ("metric", "costs", "prior", "per_class", "strangers", "on_shift")
        given = {key: getattr(self, key) for key in keys}
        for key in ("costs", "prior"):
            if isinstance(given[key], str) and (key, given[key]) not in (
                ("prior", "uniform"),
                ("prior", "adapt"),
            ):
                given[key] = _read_numbers(given[key], key)
        goal = {key: value for key, value in given.items() if value is not None and value is not False}
        return goal if self.confidence == CONFIDENCE else goal | {"confidence": self.confidence}

    def make_rule(self) -> "Rule":
        """The rule, not yet fitted."""
        from logifold.voting.certified import CertifiedRule
        from logifold.voting.rules import make_rule

        rule = make_rule(self.rule)
        goal = self.goal()
        if goal.keys() - {"on_shift"} and not isinstance(rule, CertifiedRule):
            raise LogifoldError(
                f"`{next(iter(goal))}` needs calibrated probabilities, which the {self.rule} vote does not "
                "give. Use rule=glued."
            )
        return type(rule)(**goal) if goal else rule


@dataclass
class VoteSettings(RuleSettings):
    """What every command that votes takes."""

    out: str = setting("results", "The folder of the results.")
    probabilities: bool = setting(
        False, "Also write probabilities.csv: the ids, and a column for each class."
    )
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.seed < 2**32:
            raise LogifoldError(f"`seed` must be from 0 to {2**32 - 1}, not {self.seed}.")
        check_folder(self.out)

    @property
    def folder(self) -> Path:
        """`out` as a path."""
        return Path(self.out).expanduser()


def check_folder(out: str) -> Path:
    """``out`` as a path, unless it cannot be a folder."""
    from logifold.files import local_path

    folder = local_path(out, "`out`")
    if not out or any(path.is_file() for path in (folder, *folder.parents)):
        raise LogifoldError(f"`out` must be a folder, and {out!r} cannot be one. Choose another.")
    return folder


def _read_numbers(name: str, key: str) -> Any:
    """A file's lists or mappings of numbers, with class names as they were typed."""
    from logifold.plain_yaml import parse

    def numbers(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(label): numbers(item) for label, item in value.items()}
        if value is None:
            raise ValueError("the file or one of its values is empty.")
        return list(map(numbers, value)) if isinstance(value, list) else float(value)

    path = Path(name).expanduser()
    if not path.is_file() or path.stat().st_size > MAX_MANIFEST_BYTES:
        words = "uniform, adapt, a share for each class" if key == "prior" else "a matrix, a table by class"
        raise LogifoldError(
            f"`{key}` must be {words}, or a YAML or JSON file of at most {MAX_MANIFEST_BYTES:,} bytes, not "
            f"{name!r}."
        )
    try:
        return numbers(parse(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise LogifoldError(f"`{key}` ({name}) must hold numbers in YAML or JSON: {error}") from error
