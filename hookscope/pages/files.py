"""Fill a page's template. A page is one file, which opens offline."""

from pathlib import Path
from typing import Any

import numpy as np

from hookscope.pages.html import render
from hookscope.store.files import write_bytes


def write_page(path: Path, template: str, data: Any = None, **values: Any) -> None:
    """`data` is for the page's plots."""
    if data is not None:
        from plotly.offline import get_plotlyjs

        values |= {"data": _for_json(data), "plotly": get_plotlyjs()}
    write_bytes(path, render(template, **values).encode(errors="backslashreplace"))


def _for_json(value: Any) -> Any:
    """JSON has no NaN, and five digits are enough for a plot."""
    if isinstance(value, dict):
        return {name: _for_json(inner) for name, inner in value.items()}
    if isinstance(value, list | np.ndarray):
        return [_for_json(inner) for inner in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if np.isfinite(value) else None
    return value
