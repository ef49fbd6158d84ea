"""Drawing a file that `allsky predict` wrote: the latest time of its first piece of ground."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from allsky.files import staged
from allsky.pictures import Strip
from allsky.report.figures import heading
from allsky.report.scales import MISSING_COLOUR, scale_for
from allsky.sources.synthetic import SYNTHETIC_ATTRIBUTE

_MOST_PANELS, _MOST_COLUMNS, _MOST_LEGEND_ROWS = 16, 4, 12
_MOST_PX, _MOST_FEATURE_VALUES = 1000, 1 << 24
_MAX_ASPECT = 4  # a narrower image is stretched to fill its panel
_UNFLAGGED = "#eeeeee"


def draw_prediction(source: Path, file: Path) -> None:
    """Large fields are thinned as they are read."""
    with xr.open_datatree(source, engine="netcdf4") as tree:
        node = next(iter(tree.children.values()), tree)
        latest = node.to_dataset().isel(time=-1)
        dimensions = latest["quality"].dims
        step = math.ceil(max(latest["quality"].shape) / _MOST_PX)
        if "feature" in latest.dims:
            values = latest["quality"].size * latest.sizes["feature"]
            step = max(step, math.ceil(math.sqrt(values / _MOST_FEATURE_VALUES)))
        thin = {d: slice(None, None, step) for d in dimensions if latest.sizes[d] > 64}
        # A swath has no axes, and gets its row and column numbers.
        latest = latest.assign_coords({d: latest[d] for d in dimensions}).isel(thin)
        panels = [*list(_fields(latest))[: _MOST_PANELS - 1], ("quality", latest["quality"])]

        curtain = "height" in dimensions
        rows = len(panels) if curtain else math.ceil(len(panels) / _MOST_COLUMNS)
        columns = math.ceil(len(panels) / rows)
        size = (10, 2.4 * rows + 0.5) if curtain else (4.8 * columns, 4 * rows + 0.5)
        figure = Figure(size, layout="constrained")
        place = f"\n{node.name}" if tree.children else ""
        title = f"{tree.attrs['title']}{place}, from {_minute(latest['time'])} UTC"
        figure.suptitle(heading(title, SYNTHETIC_ATTRIBUTE in tree.attrs), parse_math=False)
        for number, (caption, field) in enumerate(panels, start=1):
            panel = figure.add_subplot(rows, columns, number, facecolor=MISSING_COLOUR)
            panel.set_title(caption, fontsize=10, parse_math=False)
            _draw(panel, field.load())
    with staged(file) as draft:
        figure.savefig(draft, dpi=100)


def _minute(time: xr.DataArray) -> str:
    return str(np.datetime_as_string(time.values, "m")).replace("T", " ")


def _fields(latest: xr.Dataset) -> Iterator[tuple[str, xr.DataArray]]:
    for name, field in latest.data_vars.items():
        if "ancillary_variables" not in field.attrs:
            continue
        axis = str(field.dims[0])
        if field.ndim == 2:
            yield str(name), field
        elif axis == "feature":
            yield "the three leading components, as red, green and blue", field
        elif axis == "class":  # of two classes, the first says nothing more
            for plane in field[1:] if len(field) == 2 else field:
                yield f"probability of {plane['class_name'].item()}", plane
        else:
            for plane in field:
                valid = plane[axis.replace("lead", "valid_time", 1)]
                yield f"{name} at {_minute(valid)} ({plane[axis].item():+g} min)", plane


def _draw(panel: Axes, field: xr.DataArray) -> None:
    (y, y_label), (x, x_label) = (_axis(field, str(name)) for name in field.dims[-2:])
    extent = (*_edges(x), *_edges(y)[::-1])
    stretched = "height" in field.dims or max(len(y), len(x)) > _MAX_ASPECT * min(len(y), len(x))
    how = {"extent": extent, "interpolation": "nearest", "aspect": "auto" if stretched else "equal"}
    if "flag_masks" in field.attrs:
        _draw_classes(panel, field.values, _flag_names(field), how)
    elif "flag_values" in field.attrs:
        ids = np.ravel(field.attrs["flag_values"]).tolist()
        names = dict(zip(ids, field.attrs["flag_meanings"].split(), strict=True))
        _draw_classes(panel, field.values, names, how)
    elif field.ndim == 3:
        panel.imshow(_leading_components(field.values), **how)  # type: ignore[arg-type]
    else:
        unit = field.attrs.get("units", "")
        if "class" in field.coords:
            drawn = panel.imshow(field.values, "magma", vmin=0, vmax=1, **how)  # type: ignore[arg-type]
        else:
            scale = scale_for(Strip(str(field.name), unit, {"": field.values}))
            drawn = panel.imshow(field.values, scale.colours, scale.norm, **how)  # type: ignore[arg-type]
        bar = panel.figure.colorbar(drawn, ax=panel, shrink=0.8, pad=0.02)
        bar.set_label("" if unit == "1" else unit, parse_math=False)
    if (
        "lat" in field.coords
        and field["lat"].ndim == 2
        and not stretched
        and min(len(y), len(x)) > 1
    ):
        _draw_graticule(panel, x, y, field["lon"].values, field["lat"].values)
    if "height" in field.dims:
        panel.invert_yaxis()
    panel.set_xlabel(x_label, fontsize=9, parse_math=False)
    panel.set_ylabel(y_label, fontsize=9, parse_math=False)
    panel.tick_params(labelsize=8)


def _axis(field: xr.DataArray, name: str) -> tuple[np.ndarray, str]:
    values, unit = field[name].values, field[name].attrs.get("units", "")
    values, unit = (values / 1000, "km") if unit == "m" else (values, unit)
    return values, f"{name} ({unit})" if unit else name


def _edges(centres: np.ndarray) -> tuple[float, float]:
    half = (centres[-1] - centres[0]) / (len(centres) - 1) / 2 if len(centres) > 1 else 0.5
    return centres[0] - half, centres[-1] + half


def _flag_names(field: xr.DataArray) -> dict[int, str]:
    flags = list(zip(field.attrs["flag_masks"], field.attrs["flag_meanings"].split(), strict=True))
    return {
        bits: ", ".join(name for mask, name in flags if bits & mask) or "no flag"
        for bits in [0, *np.unique(field.values).tolist()]
    }


def _draw_classes(panel: Axes, values: np.ndarray, names: Mapping[int, str], how: dict) -> None:
    """The palette has no blue, which marks what is missing."""
    palette: Sequence = [_UNFLAGGED, *map(colormaps["tab20"], [*range(2, 18, 2), *range(3, 18, 2)])]
    colours = [palette[place % len(palette)] for place in range(len(names))]
    places = np.full(values.shape, np.nan)
    for place, number in enumerate(names):
        places[values == number] = place
    panel.imshow(places, ListedColormap(colours), vmin=-0.5, vmax=len(names) - 0.5, **how)
    keys = [Patch(facecolor=colour, edgecolor="gray") for colour in colours[:_MOST_LEGEND_ROWS]]
    labels = [name.replace("_", " ") for name in names.values()]
    panel.legend(keys, labels[: len(keys)], fontsize=8, loc="upper right")


def _leading_components(features: np.ndarray) -> np.ndarray:
    """From (feature, y, x) to colours (y, x, 4), clear where missing."""
    from sklearn.decomposition import PCA

    present = np.isfinite(features[0])
    colours = np.zeros((*present.shape, 4))
    if present.sum() > 3:
        leading = PCA(3, random_state=0).fit_transform(features[:, present].T)
        low, high = np.percentile(leading, [2, 98], axis=0)
        colours[present, :3] = ((leading - low) / np.maximum(high - low, 1e-9)).clip(0, 1)
    colours[present, 3] = 1
    return colours


def _draw_graticule(
    panel: Axes, x: np.ndarray, y: np.ndarray, lon: np.ndarray, lat: np.ndarray
) -> None:
    if not np.isfinite(lon).any():
        return
    middle = np.nanmedian(np.where(np.nanmax(lon) - np.nanmin(lon) > 180, lon % 360, lon))
    for degrees, unit in (((lon - middle + 180) % 360 + middle - 180, "°E"), (lat, "°N")):
        lines = panel.contour(x, y, degrees, 4, colors="#00bcd4", linewidths=0.5, linestyles="-")
        panel.clabel(lines, fontsize=7, fmt=lambda v, u=unit: f"{v - 360 * (v > 180):g}{u}")
