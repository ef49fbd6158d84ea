"""A report as one HTML file that needs no network."""

import base64
import io
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.colors import to_hex
from numpy.typing import ArrayLike
from PIL import Image

from allsky import __version__
from allsky.pictures import Strip
from allsky.report.document import Document, Gallery, Name
from allsky.report.export import file_stem
from allsky.report.figures import heading
from allsky.report.plots import Plot, Series, pale
from allsky.report.scales import Scale, scale_for
from allsky.report.tables import as_csv, as_latex

MARK = '<meta name="generator" content="allsky report">'
"""Near the top of every report, so that only a report is ever written over."""

_MAX_IMAGE_PX = 256
_BAR_COLOURS = 64


def render(document: Document) -> str:
    environment = Environment(
        loader=PackageLoader("allsky.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.tests["name"] = lambda part: isinstance(part, Name)
    return environment.get_template("report.html").render(
        document=document,
        mark=Markup(MARK),
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        version=__version__,
        plotly=Markup((files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")),
        kind=lambda block: type(block).__name__,
        as_csv=as_csv,
        as_latex=as_latex,
        data_uri=_data_uri,
        drawn_strips=_drawn_strips,
        file_stem=file_stem,
        heading=heading,
        plot_data=_plot_data,
    )


def _numbers(values: ArrayLike) -> list[float | None]:
    """Short, since they are most of the file: whole numbers in full, and others to five figures."""
    array = np.asarray(values)
    if array.dtype.kind == "i":
        return array.tolist()
    finite = np.isfinite(array := array.astype(float))
    return [float(f"{v:.5g}") if ok else None for v, ok in zip(array.tolist(), finite, strict=True)]


def _series_data(series: Series) -> dict[str, Any]:
    interval = series.interval and [_numbers(side) for side in series.interval]
    colour = pale(series.colour) if series.mark == "faint" else series.colour
    return vars(series) | {
        "x": _numbers(series.x),
        "y": _numbers(series.y),
        "interval": interval,
        "colour": colour,
    }


def _plot_data(plot: Plot) -> dict[str, Any]:
    return {
        "title": heading(plot.title, plot.synthetic),
        "panels": [vars(p) | {"series": list(map(_series_data, p.series))} for p in plot.panels],
        "clocks": [[label, asdict(clock)] for label, clock in plot.clocks.items()],
    }


@dataclass(frozen=True)
class _DrawnStrip:
    strip: Strip
    images: dict[str, str]
    """Each caption's PNG, as a URI."""
    bar: str
    ticks: list[tuple[float, str]]
    """Each one's place along the bar, in percent."""
    classes: list[tuple[str, str]]
    """Each one's colour and name, which then stand in for the bar."""


def _drawn_strips(gallery: Gallery) -> list[_DrawnStrip]:
    strips, drawn = gallery.picture.strips, []
    for strip in strips:
        scale = scale_for(*strips) if gallery.times else scale_for(strip)
        shades = scale.colours.N if scale.colours.N < _BAR_COLOURS else _BAR_COLOURS
        bar = scale.colours((np.arange(shades) + 0.5) / shades, bytes=True)[None]
        drawn.append(
            _DrawnStrip(
                strip,
                {caption: _png(_coloured(image, scale)) for caption, image in strip.images.items()},
                _png(bar),
                [(round(100 * scale.place(at), 1), text) for at, text in scale.ticks.items()],
                [(to_hex(scale.colours(n)), name) for n, name in enumerate(strip.classes)],
            )
        )
    return drawn


def _coloured(image: np.ndarray, scale: Scale) -> np.ndarray:
    step = -(-max(image.shape[:2]) // _MAX_IMAGE_PX)
    image = image[::step, ::step].astype(float)
    if image.ndim == 3:
        return (255 * np.nan_to_num(image).clip(0, 1)).astype(np.uint8)
    return scale.colours(scale.norm(np.ma.masked_invalid(image)), bytes=True)


def _png(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels[..., :3]).save(file, "png", optimize=True)
    return _data_uri(file.getvalue())


def _data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
