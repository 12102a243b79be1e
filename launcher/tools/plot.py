"""Latency against throughput as an SVG image: one line for each server and workload, one point for each load."""

import math
from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from lockstep.launcher.tools.load import Result

_PANELS = (("first_token_p50_ms", "First token, p50 (ms)"), ("per_token_p50_ms", "Per token, p50 (ms)"))
_POOLING_PANELS = (("first_token_p50_ms", "Request, p50 (ms)"), ("first_token_p99_ms", "Request, p99 (ms)"))
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")  # colour-blind safe
_WIDTH, _HEIGHT, _MARGIN, _LINE = 340, 260, 60, 18

Series = dict[str, list[Result]]


def to_svg(results: Sequence[Result]) -> str:
    series: Series = {}
    for result in results:
        series.setdefault(f"{result.url} {result.workload.name}", []).append(result)
    pooling = any(result.workload.inputs for result in results)
    panels, unit = (_POOLING_PANELS, "Inputs") if pooling else (_PANELS, "Output tokens")
    width = len(panels) * (_WIDTH + 2 * _MARGIN)
    legend_top = _HEIGHT + 2 * _MARGIN
    height = legend_top + _LINE * len(series)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}", width=str(width))
    svg.set("style", "font: 12px sans-serif")
    _add(svg, "rect", width=width, height=height, fill="white")
    for index, (figure, title) in enumerate(panels):
        panel = _add(svg, "g", transform=f"translate({_MARGIN + index * (_WIDTH + 2 * _MARGIN)} {_MARGIN})")
        _draw_panel(panel, series, figure, title, unit)
    for index, name in enumerate(series):
        _add(svg, "text", f"● {name}", x=_MARGIN, y=legend_top + _LINE * index, fill=_COLORS[index % len(_COLORS)])
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _draw_panel(panel: Element, series: Series, figure: str, title: str, unit: str) -> None:
    lines = [
        [(run.throughput, latency, run.workload.load) for run in runs if (latency := getattr(run, figure))]
        for runs in series.values()
    ]
    x_ticks = _ticks(max((x for line in lines for x, _, _ in line), default=0))
    y_ticks = _ticks(max((y for line in lines for _, y, _ in line), default=0))

    def place(x: float, y: float) -> tuple[float, float]:
        return round(_WIDTH * x / x_ticks[-1], 1), round(_HEIGHT * (1 - y / y_ticks[-1]), 1)

    _add(panel, "text", title, y=-20, font_weight="bold")
    _add(panel, "text", f"{unit} a second", x=_WIDTH / 2, y=_HEIGHT + 36, text_anchor="middle")
    for tick in x_ticks:
        _add(panel, "text", f"{tick:,g}", x=place(tick, 0)[0], y=_HEIGHT + 18, text_anchor="middle")
    for tick in y_ticks:
        level = place(0, tick)[1]
        _add(panel, "line", x2=_WIDTH, y1=level, y2=level, stroke="#ddd")
        _add(panel, "text", f"{tick:,g}", x=-8, y=level + 4, text_anchor="end")
    for index, line in enumerate(lines):
        color = _COLORS[index % len(_COLORS)]
        points = [(*place(x, y), load) for x, y, load in line]
        _add(panel, "polyline", points=" ".join(f"{x},{y}" for x, y, _ in points), fill="none", stroke=color)
        for x, y, load in points:
            _add(panel, "circle", cx=x, cy=y, r=4, fill=color)
            _add(panel, "text", load, x=x + 6, y=y - 6, fill=color)


def _ticks(largest: float) -> list[float]:
    """Round numbers from 0 to just past `largest`."""
    largest = largest or 1
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(factor * power for factor in (1, 2, 5, 10) if largest / (factor * power) <= 6)
    return [step * index for index in range(math.ceil(largest / step) + 1)]


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    element = SubElement(parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    element.text = text
    return element
