"""Write the parts of the manual that come from the source: python -m docs.theme.reference."""

import inspect
import json
import pkgutil
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from experiments.tables import with_tables
from logifold.cli import COMMANDS, load_command
from logifold.cli.settings import each_setting

ROOT = Path(__file__).parents[2]
MADE = "<!-- Made from the source by `make reference`. -->"

#: Every public name, by section and module.
PUBLIC = {
    "Harvesting and voting": {
        "logifold": "Harvest Society LogifoldModule Vote Reasons Folds Chart LogifoldClassifier "
        "LogifoldError",
        "logifold.society.run": "Run",
        "logifold.society.pruning": "Pruning",
        "logifold.huggingface": "HarvestCallback",
        "logifold.pools": "read_pool",
    },
    "Rules": {"logifold": "Glued Refined Rule CertifiedRule Opinion Evidence"},
    "Shipping": {"logifold.deploy": "export compress save_pretrained"},
    "Growing": {
        "logifold.evolution": "Training evolve specialize add_filter migrate marry clone fine_tune clean "
        "widen scale distill average add_views add_heads battle undo_battle fine_charts story"
    },
    "Data, networks and recipes": {
        "logifold.data.load": "load_data",
        "logifold.data.settings": "DataSettings",
        "logifold.models": "build_network prime_network",
        "logifold.models.pretrained": "load_pretrained",
        "logifold.training.recipe": "Recipe",
    },
    "Weights & Biases": {
        "logifold.training.wandb.artifacts": "log_society open_society",
        "logifold.training.wandb.workspace": "make_workspace",
    },
    "The theory": {
        "logifold.logic": "approximate approximate_sample cover cover_sample draw_chambers draw_graph "
        "FuzzyGraph chambers STAR Graph Affine Polynomial LocalChart Logifold Step from_network "
        "fuzzy_from_network QuantumClassicalGraph QuantumGraph SemilinearSet fibres from_fibres",
        "logifold.society.bridge": "GraphChart as_logifold",
    },
}
NAMES = [
    f"{module}.{name}" for part in PUBLIC.values() for module, names in part.items() for name in names.split()
]
#: Another page explains these, so they get a line each.
BRIEF = ("The theory", "Growing")
#: The members that are described, where the others serve logifold itself or implement a base class.
MEMBERS = {
    "Society": "classes members active committees metric waiting add run vote reasons fit evidence "
    "state_dict best_network likely_wrong_labels monitor save_committee set_active remove prune extend "
    "learn_classes revalidate correct_labels restore_validation change_classes check validation select "
    "weights is_whole revision snapshot files read_note edit_note record_event",
    "Run": "step offer collect finish state_dict",
    "Rule": "learn forward fit vote reasons summary signature restore exported",
    "CertifiedRule": "certify decide",
    "Evidence": "accuracy",
    "Harvest": "society",
    "LogifoldModule": "forward reasons gather evaluation",
    "Vote": "names to",
    "Reasons": "describe",
    "LogifoldClassifier": "fit predict predict_proba vote",
}
#: Arguments that the page explains once, and attributes that only logifold's own rules read.
SKIPPED = ("society", "build", "unpack", "out_of_fold", "runs", "distances", "share", "trained")
#: Users get these from a call, and never make one.
RETURNED = ("Run", "Pruning", "Vote", "Reasons", "Evidence")


def call(name: str, thing: Any) -> str:
    """Its signature, without types."""
    if not callable(thing) or name in RETURNED or name.endswith("Error"):
        return name
    shown = []
    for each in inspect.signature(thing).parameters.values():
        is_plain = isinstance(each.default, str | int | float | None)
        default = each.default if is_plain or each.default is each.empty else ...
        shown += [each.replace(annotation=each.empty, default=default)] * (each.name != "self")
    return name + str(inspect.Signature(shown)).replace("Ellipsis", "...")


def prose(thing: Any, is_brief: bool = False) -> str:
    """Its docstring as Markdown, without doctests."""
    text = (inspect.getdoc(thing) or "").replace("``", "`")
    paragraphs = [part for part in text.split("\n\n") if ">>>" not in part]
    parts = []
    for paragraph in paragraphs[:1] if is_brief else paragraphs:
        title, _, body = paragraph.partition(":\n")
        if title in ("Args", "Attributes"):
            entries = re.split(r"^    (\S+): ", body, flags=re.MULTILINE)[1:]
            dot = "." * (title == "Attributes")
            pairs = zip(entries[::2], entries[1::2], strict=True)
            pairs = (pair for pair in pairs if pair[0] not in SKIPPED)
            parts.append("\n".join(f"- `{dot}{key}`: {' '.join(words.split())}" for key, words in pairs))
        else:
            parts.append(" ".join(paragraph.split()))
    return "\n\n".join(filter(None, parts))


def api() -> str:
    lines = [
        "# Python API",
        MADE,
        "These are the public names. Whatever is not listed may move or change. Three arguments recur:",
        "- `society`: A `Society`, or its folder.\n"
        "- `build`: Per run, a module or a function that makes one, or the pair `(module, transform)`.\n"
        "- `unpack`: Gives a batch's `(inputs, labels)`, where they are not found by themselves.",
    ]
    for section, modules in PUBLIC.items():
        lines.append(f"## {section}")
        for module, names in modules.items():
            things = {name: pkgutil.resolve_name(f"{module}.{name}") for name in names.split()}
            if section in BRIEF:
                lines += [f"From `{module}`:", "\n".join(_entries(things, section == "Growing"))]
                continue
            for name, thing in things.items():
                lines += [f"### {name}", f"`{module}.{call(name, thing)}`", _own_prose(name, thing)]
                for key in MEMBERS.get(name, "").split():
                    member = inspect.getattr_static(thing, key)
                    lines.append(f"**`.{call(key, member)}`** {prose(member)}")
    return "\n\n".join(lines) + "\n"


def _own_prose(name: str, thing: Any) -> str:
    text = prose(thing)
    # Of a class that users never make, only the attributes matter.
    return re.sub(r"(\n- `[^.].*)+", "", text).replace("\n\n\n", "\n\n") if name in RETURNED else text


def _entries(things: dict[str, Any], is_explained: bool) -> list[str]:
    if not is_explained:
        return [", ".join(f"`{name}`" for name in things) + ". [The theory as code](logic.md) explains them."]
    return [
        f"- `{call(name, thing)}`: " + prose(thing, name != "Training").replace("\n-", "\n    -")
        for name, thing in things.items()
    ]


def commands() -> str:
    """A setting that several commands have alike stands once."""
    users = defaultdict(list)
    for name in COMMANDS:
        for setting in each_setting(load_command(name).Settings):
            users[setting].append(name)
    groups = defaultdict(list)
    for (key, default, help), names in users.items():
        groups[tuple(names)].append(f"- `{key}={default}`" + f": {help}" * bool(help))
    lines = [
        "# Commands",
        MADE,
        "Settings are written `key=value`, and stand here with their defaults. `logifold COMMAND --help` "
        "lists all of one command's. A mistake gives one message and exit status 2.",
    ]
    for name in COMMANDS:
        module = load_command(name)
        # An indented line of a docstring is an item of a list.
        text = re.sub(r"(?<=\S)\n(?=\S)", " ", re.sub(r"\n +(.*)", r"\n\n- \1\n", str(module.__doc__)))
        lines += [f"## {name}", f"`{' '.join(['logifold', name, *module.ARGUMENTS])}`"]
        lines += [
            re.sub(r"\n{3,}(?=-)", "\n", re.sub(" +", " ", text)).strip(),
            "\n".join(groups.pop((name,), [])),
        ]
    lines.append("## Shared settings")
    for names, entries in sorted(groups.items(), key=lambda group: -len(group[0])):
        lines += [f"**{', '.join(names)}**", "\n".join(entries)]
    return "\n\n".join(filter(None, lines)) + "\n"


def notebook() -> str:
    """The tutorial, with a cell for each block of Python."""
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    cells: list[dict[str, Any]] = []
    for number, part in enumerate(re.split(r"```python\n(.*?)```", page, flags=re.DOTALL)):
        kind = {"cell_type": "code", "execution_count": None, "outputs": []} if number % 2 else {}
        part = part if kind else re.sub(r"\]\((?!https:)", "](../docs/", part)
        source = part.strip().splitlines(keepends=True)
        cell = {"cell_type": "markdown", **kind, "id": f"cell-{number}", "metadata": {}, "source": source}
        cells += [cell] * bool(source)
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    whole = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(whole, indent=1) + "\n"


def pages() -> dict[Path, str]:
    """What each of the files should hold."""
    with_figures = (ROOT / "README.md", ROOT / "docs" / "results.md", ROOT / "experiments" / "README.md")
    return {
        ROOT / "docs" / "api.md": api(),
        ROOT / "docs" / "commands.md": commands(),
        ROOT / "notebooks" / "tutorial.ipynb": notebook(),
    } | {path: with_tables(path.read_text("utf-8")) for path in with_figures}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
