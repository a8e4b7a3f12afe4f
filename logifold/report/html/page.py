"""The report as one page, which has no script and loads nothing."""

from html import escape
from importlib.resources import files

from logifold import __version__
from logifold.report.evaluation import Evaluation
from logifold.report.html.plots import plot_html
from logifold.report.html.tables import NARROW_GRID, gallery_html, grid_html, table_html
from logifold.report.views.comparison import method_name, verdict
from logifold.report.views.view import Grid, Plot, Table, View, count, percent

SECTIONS = {
    "Does the vote help?": ("answers", "methods", "levels"),
    "Can it be trusted?": ("coverage", "reliability"),
    "Which chart is good where?": ("atlas", "contributions", "map", "tree"),
    "How did it grow?": ("growth", "lineage"),
    "Where does it fail?": ("confusion", "gallery"),
}
#: A heat map with more rows would leave its neighbour mostly empty.
SHORT_GRID = 20


def card(view: View, key: str = "") -> str:
    """One view with its title and note."""
    match view.picture:
        case Table():
            picture, wide = table_html(view.picture, view.rows), False
        case Plot():
            picture, wide = plot_html(view.picture, view.rows, view.title), False
        case Grid():
            picture = grid_html(view.picture)
            wide = len(view.picture.column_names) > NARROW_GRID or len(view.picture.row_names) > SHORT_GRID
        case _:
            picture, wide = gallery_html(view.rows), True
    return (
        f'<figure class="card{" wide" if wide else ""}" data-view="{key}">'
        f"<figcaption><h3>{escape(view.title)}</h3><p>{escape(view.note)}</p></figcaption>{picture}</figure>"
    )


def _tiles(evaluation: Evaluation) -> str:
    scalars, rule, vote = evaluation.scalars(), evaluation.panel.rule, evaluation.vote
    if evaluation.labels is None:
        tiles = [
            (f"{len(vote):,}", "rows answered"),
            (percent(float(vote.confidence.mean()), 1), "mean confidence"),
        ]
    else:
        methods = (rule.name, "best_chart", "average")
        tiles = [(percent(scalars[f"accuracy_{method}"]), method_name(method)) for method in methods]
    if rule.accuracy is not None:
        right = f", {percent(scalars['accepted_accuracy'])} right" if "accepted_accuracy" in scalars else ""
        tiles.append((percent(scalars["coverage"], 1), f"accepted{right}"))
    return "".join(f"<div><b>{value}</b>{escape(label)}</div>" for value, label in tiles)


def _title(evaluation: Evaluation) -> str:
    atlas = evaluation.panel.evidence.atlas
    return f"A society of {count(len(atlas.charts), 'chart')} on {count(len(atlas.classes), 'class')}"


def body(evaluation: Evaluation) -> str:
    """The summary, then the views under the questions that they answer."""
    views, panel = evaluation.views(), evaluation.panel
    lead = verdict(evaluation) or (
        "These rows have no labels, so their accuracy is not known. The views that need labels are drawn "
        "from validation rows, on which the vote was fitted, so they flatter it."
    )
    promise = evaluation.promise()
    style = "promise disproved" if promise and promise["disproved"] else "promise"
    sections = "".join(
        f'<section><h2>{question}</h2><div class="cards">{cards}</div></section>'
        for question, keys in SECTIONS.items()
        if (cards := "".join(card(views[key], key) for key in keys if key in views))
    )
    return (
        f'<header><div class="brand">logifold report</div><h1>{_title(evaluation)}</h1>'
        f'<p class="facts">It has {count(len(panel.evidence.labels), "validation row")}, and was asked about '
        f"{count(len(evaluation.vote), 'row')}. Each chart is one classifier.</p>"
        f'<p class="verdict">{escape(lead)}</p><div class="tiles">{_tiles(evaluation)}</div>'
        + (f'<p class="{style}">{escape(promise["message"])}</p>' if promise else "")
        + f"</header>{sections}<footer>logifold {__version__}. The refined vote is that of Jung and Lau, "
        "<cite>A logifold structure on measure spaces</cite>, arXiv 2405.05492.</footer>"
    )


def styled(html: str) -> str:
    """A fragment with its styles, which reach nothing outside it. The last classes keep MathJax off names."""
    css = files("logifold.report.html").joinpath("page.css").read_text()
    return f'<div class="logifold tex2jax_ignore mathjax_ignore"><style>{css}</style>{html}</div>'


def page(evaluation: Evaluation) -> str:
    """The whole document."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
        "style-src 'unsafe-inline'\">"
        f'<link rel="icon" href="data:,"><title>{_title(evaluation)}</title></head>'
        f'<body style="margin:0;background:#f5f6f8">{styled(body(evaluation))}</body></html>\n'
    )
