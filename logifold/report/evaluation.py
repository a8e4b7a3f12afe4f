"""An outcome with its views and its page."""

from logifold.report.html.page import render
from logifold.report.outcome import Outcome
from logifold.report.views.assembly import make_views
from logifold.report.views.comparison import verdict
from logifold.report.views.view import View
from logifold.report.words import count


class Evaluation(Outcome):
    """The answers and figures of an `Outcome`, drawn. A notebook shows it as the report's page."""

    _views: dict[str, View] | None = None

    def views(self) -> dict[str, View]:
        """The views that apply, by key. Each draws itself in a notebook, and has its numbers in ``rows``."""
        if self._views is None:
            self._views = make_views(self)
        return self._views

    def html(self) -> str:
        """The contents of ``report.html``."""
        return self._render("page")

    def _repr_html_(self) -> str:
        return self._render("report")

    def _render(self, template: str) -> str:
        atlas = self.methods.evidence.atlas
        title = f"A society of {count(len(atlas.charts), 'chart')} on {count(len(atlas.classes), 'class')}"
        return render(template, evaluation=self, title=title, verdict=verdict(self))
