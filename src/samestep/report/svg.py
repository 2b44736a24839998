"""Draws a chart's curves as SVG, for a notebook. It needs no script, so it also shows in a saved or shared one."""

import math
from collections.abc import Callable, Iterator, Sequence

from samestep.report.charts import Chart, Trace

_WIDTH, _HEIGHT = 420, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 404, 42, 198  # the edges of the plot
_TEXT = 'font-family="system-ui, sans-serif" font-size="11" fill="currentColor"'


def draw(chart: Chart) -> str:
    """The chart's title must be safe in HTML. Its traces' names are already."""
    traces = [trace for trace in chart.traces if "line" in trace]
    steps, values = ([point for trace in traces for point in trace[axis]] for axis in "xy")
    x, y = _scale(min(steps) - 1, max(steps), _LEFT, _RIGHT), _scale(min(values), max(values), _BOTTOM, _TOP)
    parts = [f'<text x="{_LEFT}" y="13" font-weight="600">{chart.title}</text>']
    for value in _ticks(min(values), max(values)):
        parts.append(f'<path d="M{_LEFT} {y(value):.1f}H{_RIGHT}" stroke="currentColor" opacity="0.15"/>')
        parts.append(f'<text x="{_LEFT - 5}" y="{y(value) + 4:.1f}" text-anchor="end">{value:.5g}</text>')
    for step in (step for step in _ticks(min(steps) - 1, max(steps)) if step == int(step)):
        parts.append(f'<text x="{x(step):.1f}" y="{_BOTTOM + 16}" text-anchor="middle">{step:,.0f}</text>')
    legend = (f'<tspan fill="{t["line"]["color"]}">● {t["name"]} </tspan>' for t in traces if t.get("showlegend", True))
    parts.append(f'<text x="{_LEFT}" y="29">{"".join(legend)}</text>')
    parts += [shape for trace in traces for shape in _shapes(trace, x, y)]
    return f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" {_TEXT}>{"".join(parts)}</svg>'


def _shapes(trace: Trace, x: Callable[[float], float], y: Callable[[float], float]) -> Iterator[str]:
    points = [(x(step), y(value)) for step, value in zip(trace["x"], trace["y"], strict=True)]
    color, listed = trace["line"]["color"], " ".join(f"{left:.1f},{top:.1f}" for left, top in points)
    if "fillcolor" in trace:
        yield f'<polygon points="{listed}" fill="{trace["fillcolor"]}"/>'
        return
    yield f'<polyline points="{listed}" fill="none" stroke="{color}" stroke-width="{trace["line"]["width"]}"/>'
    if "markers" in trace["mode"]:
        yield from (f'<circle cx="{left:.1f}" cy="{top:.1f}" r="3" fill="{color}"/>' for left, top in points)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)


def _ticks(low: float, high: float) -> Sequence[float]:
    """Two to five round numbers in the range."""
    if not 0 < high - low < math.inf:
        return [low]
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    spacing = next(factor * unit for factor in (1, 2, 5, 10, 20) if (high - low) / (factor * unit) < 5)
    return [number * spacing for number in range(math.ceil(low / spacing), math.floor(high / spacing) + 1)]
