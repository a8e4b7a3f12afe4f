"""A W&B workspace laid out for a society's keys."""

from typing import Any

from logifold.errors import LogifoldError

#: Per section: its plots of scalars by title, then the keys of its charts and of its tables.
SECTIONS: dict[str, tuple[dict[str, list[str]], list[str], list[str]]] = {
    "Growth": (
        {
            "The society and its best member": ["society/accuracy", "society/best_member_accuracy"],
            "Members": ["society/size"],
            "Each chart in its flat target": ["val/accuracy"],
            "Loss": ["train/loss", "val/loss"],
        },
        ["growth"],
        ["lineage"],
    ),
    "Does the vote help?": ({}, [], ["methods", "classes", "levels"]),
    "Can it be trusted?": ({}, ["coverage", "reliability"], []),
    "Which chart is good where?": ({}, [], ["atlas", "contributions", "tree", "map"]),
    "Where does it fail?": ({}, [], ["confusion", "gallery", "wrong_labels"]),
}
#: The columns that each chart of lines draws.
LINES = {"growth": "charts", "coverage": "coverage", "reliability": "confidence"}


def make_workspace(entity: str, project: str = "logifold") -> Any:
    """A ``wandb_workspaces`` workspace. Nothing is sent until you call its ``save``."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise LogifoldError("The workspace needs an extra: pip install wandb-workspaces") from error

    def lines(key: str) -> Any:
        return panels.CustomChart(
            query={"summaryTable": {"tableKey": f"test/charts/{key}_table"}},
            chart_name="wandb/line/v0",
            chart_fields={"x": LINES[key], "y": "accuracy", "stroke": "method"},
            chart_strings={"title": key.capitalize()},
        )

    sections = [
        workspaces.Section(
            name=name,
            panels=[
                *(
                    panels.LinePlot(title=title, x="trainer/global_step", y=keys)
                    for title, keys in scalars.items()
                ),
                *map(lines, charts),
                *(panels.WeavePanelSummaryTable(table_name=f"test/tables/{key}") for key in tables),
            ],
            is_open=True,
        )
        for name, (scalars, charts, tables) in SECTIONS.items()
    ]
    report = workspaces.Section(name="The report", panels=[panels.MediaBrowser(media_keys=["test/report"])])
    return workspaces.Workspace(entity=entity, project=project, name="logifold", sections=[*sections, report])
