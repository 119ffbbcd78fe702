"""Results as one HTML page that needs nothing else, not even a network."""

from functools import cache

import jinja2

from narrowcast.inspection import Inspection, TensorFacts
from narrowcast.report import charts, findings, inspection, text
from narrowcast.results import Comparison, Report

HISTOGRAM_PARTS, HISTOGRAM_LEVELS = 30, 16


def page(result: Report | Comparison | Inspection) -> str:
    template = _environment().get_template(f"{type(result).__name__.lower()}.html")
    return template.render(result=result)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    environment.globals.update(
        charts=charts, inspection=inspection, counted=text.counted, findings=findings
    )
    environment.filters.update(
        size=text.size,
        percent=text.percent,
        number=inspection.number,
        grouped="{:,}".format,
        outline=_outline,
    )
    return environment


def _visible(value: object) -> object:
    """Control characters in a name could hide or reorder the text around it."""
    plain = not hasattr(value, "__html__") and not str(value).isprintable()
    return text.printable(value) if plain else value


def _outline(tensor: TensorFacts) -> tuple[str, str]:
    """SVG paths of a histogram's bars: those within the normal range, and those outside it."""
    heights = inspection.bars(tensor, HISTOGRAM_PARTS, HISTOGRAM_LEVELS)
    strokes = [f"M{x}.5 {HISTOGRAM_LEVELS}v-{h + 1}" if h else "" for x, h in enumerate(heights)]
    below = inspection.BELOW
    return "".join(strokes[below:-1]), "".join(strokes[:below] + strokes[-1:])
