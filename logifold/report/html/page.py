"""Fills the templates beside this file, which escape every value."""

import re
from base64 import b64encode
from importlib.resources import files
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from logifold import __version__
from logifold.report.views.images import ink
from logifold.report.words import count, method_name, percent, points


def _source(name: str) -> str:
    """A template's line breaks and indentation are dropped, since a browser would show them as spaces."""
    text = files("logifold.report.html").joinpath(name).read_text(encoding="utf-8")
    return re.sub(r"\n *", "", text) if name.endswith(".jinja") else text + "\n"


_TEMPLATES = Environment(loader=FunctionLoader(_source), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.filters.update(counted=count, percent=percent, points=points, ink=ink, method_name=method_name)
_TEMPLATES.filters["png_address"] = lambda png: f"data:image/png;base64,{b64encode(png).decode()}"
_TEMPLATES.filters["down"] = lambda up: f"{100 - up:.2f}"


def render(template: str, **values: Any) -> str:
    """The HTML of ``page``, of its ``report`` alone, or of one ``view``."""
    return _TEMPLATES.get_template(f"{template}.jinja").render(version=__version__, **values)
