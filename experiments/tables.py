"""The manual's tables, from experiments/results. A page holds each between two comments that name it."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import mean
from typing import Any

from experiments.paper import table as paper
from experiments.paper.figures import RESULTS

Rows = list[list[Any]]
Run = dict[str, Any]

FINE_TUNED = {
    "banking": "banking77, MiniLM",
    "banking_all": "All of banking77, MiniLM",
    "banking_e5": "banking77, E5",
    "cifar100": "CIFAR-100, ResNet-18",
    "cifar10_resnet50": "CIFAR-10, ResNet-50",
}
CHOSEN_ON = {"clinc": "CLINC150, MiniLM", "cifar10": "CIFAR-10, ResNet-18"}
WHOLE_CLINC = {"clinc_all": "All of CLINC150, MiniLM"}
SECOND_RECIPE = {"banking_pooled": "All of banking77, second recipe"}


def load(name: str) -> dict[str, Any]:
    """One file's figures, without the machine."""
    done = json.loads((RESULTS / f"{name}.json").read_bytes())
    return {key: value for key, value in done.items() if key != "machine"}


def runs_of(name: str, cases: Iterable[str]) -> list[Run]:
    """Those of every seed of some cases."""
    wanted = set(cases)
    return [run for key, run in load(name).items() if key.partition("/")[0] in wanted]


def percent(values: Iterable[float], places: int = 1) -> str:
    return f"{100 * mean(values):.{places}f}"


def removed(runs: Sequence[Run], way: str) -> str:
    """The mean percentage of the best checkpoint's errors that a way removes."""
    accuracies = [run["accuracy"] for run in runs if way in run["accuracy"]]
    return percent(1 - (1 - own[way]) / (1 - own["checkpoint"]) for own in accuracies) if accuracies else "-"


def _fine_tuned_groups() -> dict[str, list[Run]]:
    groups = {title: [name] for name, title in FINE_TUNED.items()} | {"**Held apart**": list(FINE_TUNED)}
    groups |= {title: [name] for name, title in (CHOSEN_ON | WHOLE_CLINC | SECOND_RECIPE).items()}
    return {title: runs for title, names in groups.items() if (runs := runs_of("fine_tuned", names))}


def fine_tuned() -> Rows:
    ways = {
        "ema": "EMA",
        "soup": "Soup",
        "best_head": "Best head",
        "one_pass": "One-pass vote",
        "vote": "Vote",
    }
    rows = [["Setting", "Runs", "Checkpoint", "Vote's accuracy", *ways.values(), "Passes"]]
    for title, runs in _fine_tuned_groups().items():
        accuracies = (percent((run["accuracy"][way] for run in runs), 2) for way in ("checkpoint", "vote"))
        passes = f"{mean(run['passes'] for run in runs):.1f}"
        rows.append([title, str(len(runs)), *accuracies, *(removed(runs, way) for way in ways), passes])
    return rows


def headline() -> Rows:
    runs = runs_of("fine_tuned", FINE_TUNED)
    ways = {
        "vote": "The vote",
        "one_pass": "The one-pass vote",
        "ema": "Lightning's EMA",
        "soup": "A model soup",
    }
    passes = {"vote": f"{mean(run['passes'] for run in runs):.1f}"}
    rows = [[title, f"{removed(runs, way)}%", passes.get(way, 1)] for way, title in ways.items()]
    return [["Way", "Errors removed", "Passes"], *rows]


def strangers() -> Rows:
    scores = ("strangeness", "energy", "confidence", "entropy")
    names = FINE_TUNED | CHOSEN_ON | WHOLE_CLINC
    areas = {
        title: [mean(run["auroc"][score] for run in runs) for score in scores]
        for name, title in names.items()
        if (runs := runs_of("fine_tuned", [name]))
    }
    areas["**Mean**"] = list(map(mean, zip(*areas.values(), strict=True)))
    rows = [[title, *(percent([area]) for area in own)] for title, own in areas.items()]
    return [["AUROC", *map(str.capitalize, scores)], *rows]


def from_scratch() -> Rows:
    names = {"table": "A table", "text": "Bag of words", "fashion": "Fashion-MNIST", "cifar": "CIFAR-10"}
    rows = [["Project", "Checkpoint", "Epochs", "And means", "And heads", "Runs worse beyond noise"]]
    for name, title in names.items():
        runs = runs_of("from_scratch", [name])
        start = percent((run["accuracy"]["checkpoint"] for run in runs), 2)
        shares = (removed(runs, way) for way in ("epochs", "epochs_and_means", "vote"))
        rows.append([title, start, *shares, str(sum(run["vote_against_epochs"][2] < 0 for run in runs))])
    return rows


def views() -> Rows:
    groups = {
        "Chosen on": ("fashion", "cifar_plain", "mnist_noisy"),
        "Held apart": ("cifar", "fashion_noisy", "pretrained"),
    }
    ways = {"swa": "SWA", "ema": "EMA", "ema_views": "EMA over the views", "network": "Our best network"}
    ways |= {"vote": "Vote", "compressed": "Compressed"}
    rows = [
        [title, *(removed(runs_of("one_run", names), way) for way in ways)] for title, names in groups.items()
    ]
    runs = runs_of("one_run", [name for names in groups.values() for name in names])
    passes = (f"{mean(run['passes'][way] for run in runs):.1f}" for way in ways)
    return [["Image projects", *ways.values()], *rows, ["Passes", *passes]]


def pools() -> Rows:
    methods = {"glued": "Vote", "best_chart": "Best model", "average": "Average", "greedy": "Greedy"}
    methods |= {"stack_probs": "Stacking", "stack_logs": "Stacking on logarithms"}
    with (RESULTS / "rules" / "scores.csv").open(newline="") as lines:
        scores = list(csv.DictReader(lines))

    def row(title: str, key: str, places: int, is_few: bool = False) -> list[str]:
        chosen = [each for each in scores if (each["rows"] == "500") == is_few]
        means = (mean(float(each[key]) for each in chosen if each["method"] == name) for name in methods)
        return [title, *(f"{value:.{places}f}" for value in means)]

    return [
        ["Mean of ten pools", *methods.values()],
        row("Accuracy", "accuracy", 2),
        row("From 500 rows", "accuracy", 2, is_few=True),
        row("Log loss", "log_loss", 3),
        row("Calibration error", "calibration_error", 3),
    ]


def promises() -> Rows:
    names = {"banking77_frozen": "banking77, frozen", "banking77": "banking77, fine-tuned"}
    names |= {"epochs": "Pool `epochs`", "union": "Pool `union`"}
    rows = [
        [
            "Outputs",
            "Accuracy",
            "False promises",
            "No promise",
            "Answered",
            "Plain threshold: false",
            "Answered",
        ]
    ]
    for name, title in names.items():
        methods = load("promise")[f"{name}, 0.2.0, 1000 rows, 200 draws, 0.97"]["methods"]
        ours = (methods["promise"][key] for key in ("accuracy", "false", "nothing", "answered"))
        plain = (methods["plain"][key] for key in ("false", "answered"))
        rows.append([title, *(percent([share]) for share in (*ours, *plain))])
    return rows


def deciding() -> Rows:
    done = load("deciding").values()
    ways = {"default": "The default", **{key: f"`metric={key}`" for key in ("balanced_accuracy", "macro_f1")}}
    ways["stacking"] = "Stacking with class weights"
    rows = [
        [
            title,
            *(
                percent((own[f"{key} by {way}"] for own in done), 2)
                for key in ("balanced_accuracy", "macro_f1")
            ),
        ]
        for way, title in ways.items()
    ]
    return [["Long-tailed rows", "Balanced accuracy", "Macro-F1"], *rows]


def shift() -> Rows:
    done = load("shift")
    societies = {"cifar": "CIFAR-10", "fashion": "Fashion-MNIST", "text": "Text"}

    def error(way: str, own: Run) -> str:
        return percent(
            abs(each[way] - each["accuracy"]) for key, each in own["shifts"].items() if key != "none"
        )

    def caught(share: str, own: Run) -> str:
        return percent(
            (
                each["caught"]
                for key, each in own["shifts"].items()
                if key.startswith(share) and "class" in key
            ),
            0,
        )

    lines: dict[str, Callable[[Run], str]] = {
        "False alarms": lambda own: percent([own["false_alarms"]["draws"]]),
        "Caught, with 10% from unknown classes": partial(caught, "10%"),
        "With 30%": partial(caught, "30%"),
        "Error of the estimated accuracy": partial(error, "estimate"),
        "That of NannyML's CBPE": partial(error, "cbpe"),
    }
    return [
        ["", *societies.values()],
        *([title, *(line(done[name]) for name in societies)] for title, line in lines.items()),
    ]


def withheld() -> Rows:
    rows = [
        ["Passes that accept nothing", "Of the void ones", "Of those whose promise held", "Of the unchanged"]
    ]
    for name, title in {"fashion": "Fashion-MNIST", "text": "Text", "cifar": "CIFAR-10"}.items():
        cases = load("withheld")[f"withheld, {name}"]
        total = {key: sum(case[key] for case in cases.values()) for key in cases["none"]}
        shares = (f"{total[f'{kind} withheld']} of {total[kind]}" for kind in ("void", "held"))
        rows.append([title, *shares, f"{cases['none']['withheld']} of {cases['none']['passes']}"])
    return rows


def folds() -> Rows:
    ways = {"folds": "Five folds", "held out, five runs": "A fifth held out, five runs"}
    ways["mean of the best checkpoints"] = "Mean of each fold's best checkpoint"
    rows = [
        [name, *(percent((run[way] for run in runs_of("folds", [name])), 2) for way in ways)]
        for name in ("Vehicle", "DNA", "Vowel")
    ]
    return [["Table", *ways.values()], *rows]


def evolve() -> Rows:
    cases = {"converged": "Converged", "noisy": "Noisy labels", "many": "30 classes", "sites": "Sites"}
    done = load("evolve/compare")
    rows = [["Case", "Errors removed from the best control", "From a control that joins the vote"]]
    for case, title in cases.items():
        threes = (done[case][way]["removed"] for way in ("alone", "in the vote"))
        rows.append([title, *("{:.1%} ({:.1%}, {:.1%})".format(*three) for three in threes)])
    return rows


def compression() -> Rows:
    rows = [["Society", "Members", "Points lost", "Times as fast", "Time over one model's"]]
    for name, title, one in (("cifar10", "CIFAR-10", "best_member"), ("union", "30 classes", "routed")):
        done = load(f"speed/compression-{name}")
        times = {key: each["median"] for key, each in done["clock_over_compressed"].items()}
        lost = "{mean:.2f} ({low:.2f}, {high:.2f})".format(**done["lost_points"])
        rows.append([title, done["members"], lost, f"{times['every_member']:.0f}", f"{1 / times[one]:.2f}"])
    return rows


def speed() -> Rows:
    fit, request, classes, heads = (load(f"speed/{name}") for name in ("fit", "request", "classes", "heads"))
    glued = [pool["glued_over_softmax"]["median"] for pool in load("speed/rules")["pools"].values()]
    timed = runs_of("fine_tuned", FINE_TUNED | CHOSEN_ON | WHOLE_CLINC)
    epochs = [run["seconds"]["heads"] / run["seconds"]["epoch"] for run in timed]

    def by_size(case: str, read: Callable[[Run], float]) -> str:
        return ", ".join(f"{read(fit[f'{case}_{size}_mb']):.2f}" for size in (100, 1000))

    def medians(figures: Iterable[Run]) -> str:
        return ", ".join(f"{each['median']:.2f}" for each in figures)

    predictions = (heads[network][f"rows_{rows}"] for rows in (32, 1) for network in ("resnet18", "minilm"))
    return [
        ["Benchmark", "What", "Measured"],
        [
            "`fit`",
            "Peak memory that means and views add, in model sizes, at 100 MB and 1 GB",
            by_size("memory", lambda own: own["means_and_views"]["peak_added"]),
        ],
        [
            "`fit`",
            "The same by default, with heads",
            by_size("memory", lambda own: own["default"]["peak_added"]),
        ],
        [
            "`fit`",
            "Training's wait for an epoch, over that for `ModelCheckpoint`",
            by_size("storing", lambda own: own["harvest_over_checkpoint"]["median"]),
        ],
        [
            "`fit`",
            "A short fit of ResNet-18 with means and five views, over one without",
            medians([fit["extras"]["means_and_views_over_epochs"]]),
        ],
        [
            "`request`",
            "One request to three small or medium networks, over running them by hand",
            medians(own["vote_over_by_hand"] for own in request.values()),
        ],
        ["`heads`", "ResNet-18 and MiniLM with heads, over without: 32 rows, then one", medians(predictions)],
        ["The fine-tunes", "Fitting all heads, in epochs", f"{min(epochs):.2f} to {max(epochs):.2f}"],
        [
            "`classes`",
            "`compress` and a fit for macro-F1, over a plain fit, with 1,000 classes",
            medians(classes[f"{key}_over_fit"] for key in ("compress", "macro_f1")),
        ],
        [
            "`rules`",
            "The vote on cached logits, over a softmax and mean",
            f"{min(glued):.2f} to {max(glued):.2f}",
        ],
    ]


def heads_memory() -> Rows:
    rows = [["Training rows", "Classes", "Peak memory added, MB", "On the disk, MB"]]
    for key, own in load("speed/heads").items():
        if sizes := re.fullmatch(r"(\d+)_rows_(\d+)_classes", key):
            rows.append([*(f"{int(size):,}" for size in sizes.groups()), own["peak_mb"], own["disk_mb"]])
    return rows


def new_classes() -> Rows:
    (run,) = load("new_classes").values()
    rows = [
        [
            number,
            percent([draw["recall"]]),
            percent([run["old_before"] - draw["old"]], 2),
            f"{draw['seconds']:.0f}",
        ]
        for number, draw in enumerate(run["draws"], 1)
    ]
    return [["Draw", "Recall of the new intents", "Points that the old ones lose", "Seconds"], *rows]


def _markdown(make: Callable[[], Rows]) -> str:
    head, *rows = make()
    return paper.markdown(head, rows)


_MAKERS = (
    *(fine_tuned, headline, strangers, from_scratch, views, new_classes, pools, promises, deciding),
    *(shift, withheld, folds, evolve, compression, speed, heads_memory),
)
TABLES: dict[str, Callable[[], str]] = {make.__name__: partial(_markdown, make) for make in _MAKERS} | {
    "paper": lambda: paper.tables()[0],
    "paper_gains": lambda: paper.tables()[1],
    "paper_committees": lambda: paper.tables()[2],
}


def with_tables(page: str) -> str:
    """The page with every table as the results now give it."""
    return re.sub(
        r"<!-- (\w+) -->\n(?:\s*\|.*)*\s*<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{TABLES[found[1]]()}\n<!-- end -->",
        page,
    )
