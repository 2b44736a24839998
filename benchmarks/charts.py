"""Two plain SVG charts."""

from collections.abc import Mapping
from html import escape

_WIDTH, _OURS, _THEIRS, _OTHER = 640, "#1f6fb2", "#9aa5ad", "#d9730d"


def bars(groups: Mapping[str, Mapping[str, float]], unit: str) -> str:
    """Each group has its own scale, from 0."""
    parts, top = [], 4
    for title, values in groups.items():
        parts.append(_text(8, top + 18, f"{title}, {unit}", 'font-weight="bold"'))
        top += 28
        for name, value in sorted(values.items(), key=lambda pair: -pair[1]):
            length = 400 * value / max(values.values())
            colour = _OURS if name.startswith("samestep") else _THEIRS
            parts.append(f'<rect x="160" y="{top}" width="{length:.1f}" height="18" fill="{colour}"/>')
            parts += [_text(152, top + 14, name, 'text-anchor="end"'), _text(166 + length, top + 14, f"{value:,.0f}")]
            top += 24
    return _picture(parts, top + 6)


def curves(title: str, first: tuple[str, Mapping[int, float]], second: tuple[str, Mapping[int, float]]) -> str:
    """Two named series, each with its values by step. Their names are in the corner that the curves leave free."""
    (begin, *_, end), (low, *_, high) = (
        sorted({*first[1], *second[1]}),
        sorted([*first[1].values(), *second[1].values()]),
    )
    names_top = 60 if first[1][max(first[1])] < (low + high) / 2 else 240

    def height(value: float) -> float:
        return 280 - 240 * (value - low) / (high - low)

    parts = [_text(8, 22, title, 'font-weight="bold"'), _text(50, 300, f"step {begin}"), _text(590, 300, str(end))]
    for value in (low + (high - low) * quarter / 4 for quarter in range(5)):
        parts.append(f'<path d="M50 {height(value):.1f}h560" stroke="#e3e6e8"/>')
        parts.append(_text(44, height(value) + 4, f"{value:.2f}", 'text-anchor="end"'))
    for index, ((name, values), colour) in enumerate(((first, _OURS), (second, _OTHER))):
        points = " ".join(f"{50 + 560 * (at - begin) / (end - begin):.1f},{height(y):.1f}" for at, y in values.items())
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}"/>')
        parts.append(_text(600, names_top + 18 * index, name, f'fill="{colour}" text-anchor="end"'))
    return _picture(parts, 310)


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def _picture(parts: list[str], height: int) -> str:
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" font-family="sans-serif"'
    ground = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg {frame} font-size="13">', ground, *parts, "</svg>\n"])
