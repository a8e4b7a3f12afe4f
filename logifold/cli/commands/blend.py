"""Vote from out-of-fold tables and test tables, with no manifest.

Give each model's out-of-fold file and then its test file. A quoted pattern such as 'fold*.csv' stands for one
file for each fold. The labels come from the first out-of-fold file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logifold.cli.settings import read_settings
from logifold.cli.vote_settings import VoteSettings
from logifold.errors import LogifoldError
from logifold.setting import setting

if TYPE_CHECKING:
    from logifold.pools.manifest import Manifest

ARGUMENTS = ("OOF", "TEST...")


@dataclass
class Settings(VoteSettings):
    kind: str | None = setting(
        None,
        "What the outputs are: logits, probs or log-probs. Or one for each model, with commas between them.",
    )
    label: str | None = setting(
        None, "The column of the labels, if it is not called label, target or the like."
    )
    labels: str | None = setting(None, "A file of the labels, if the out-of-fold files have none.")
    test_labels: str | None = setting(None, "A file of the test rows' labels, to score the vote.")
    classes: str | None = setting(
        None,
        "[cat, dog], in the order of columns that are not named after them. By default the labels', sorted.",
    )
    id: str | None = setting(None, "The column of the ids, if several could be, or false.")
    key: str | None = setting(
        None,
        "The columns of outputs, if they are not found by themselves: prob_*, or names with commas between "
        "them.",
    )
    groups: str | None = setting(
        None, "The column, beside the labels, of each row's patient, site or the like."
    )
    separator: str | None = setting(None, "The character between the cells, if it is not found by itself.")


def main(*arguments: Any) -> None:
    from logifold.cli.finishing import check_results, deliver_pool

    *names, overrides = arguments
    settings = read_settings(Settings, overrides)
    if len(names) % 2:
        raise LogifoldError(
            f"There are {len(names)} files. Give each model's out-of-fold file and then its test file."
        )

    from logifold.pools.pool import load_pool

    check_results(settings)
    manifest = _manifest(list(zip(names[::2], names[1::2], strict=True)), settings)
    deliver_pool(load_pool(manifest, settings.seed, out_of_fold=True), settings)


def _manifest(pairs: list[tuple[str, str]], settings: Settings) -> "Manifest":
    from logifold.pools.files import File
    from logifold.pools.manifest import Manifest, matching_paths
    from logifold.voting.outputs import check_kind
    from logifold.voting.targets import Atlas, resolve_targets

    def files(name: str, owner: str, key: str | None) -> list[File]:
        reading: dict[str, Any] = {"id": False if settings.id == "false" else settings.id, "key": key}
        reading["separator"] = settings.separator and settings.separator.replace("\\t", "\t")
        return [File(path, owner, **reading) for path in matching_paths(Path(), str(Path(name).expanduser()))]

    charts = [oof for oof, _ in pairs]
    kinds = (settings.kind or "").split(",")
    if len(set(charts)) < len(charts) or len(kinds) not in (1, len(charts)):
        raise LogifoldError(
            f"Give each out-of-fold file once, and one `kind` for all or one for each of the {len(charts)}."
        )
    kinds = [check_kind(kind.strip() or None, "blend") for kind in kinds] * (len(charts) // len(kinds))
    label_files = files(settings.labels or charts[0], "Validation labels", settings.label)
    labels = {"val": [replace(file, groups=settings.groups) for file in label_files]}
    if settings.test_labels is not None:
        labels["test"] = files(settings.test_labels, "Test labels", settings.label)
    classes = _classes(settings.classes, label_files)
    outputs = {
        split: {pair[0]: files(pair[side], f"Chart {pair[0]!r}", settings.key) for pair in pairs}
        for side, split in enumerate(("val", "test"))
    }
    atlas = Atlas(classes, dict.fromkeys(charts, resolve_targets(classes, None, "")))
    return Manifest(atlas, dict(zip(charts, kinds, strict=True)), outputs, labels)


def _classes(typed: str | None, labels: list[Any]) -> Any:
    from logifold.plain_yaml import parse
    from logifold.pools.labels import listed_classes
    from logifold.pools.manifest import parse_classes

    if typed is not None:
        return parse_classes(parse(typed.encode()))
    for file in labels:
        file.require()
    return listed_classes(labels)
