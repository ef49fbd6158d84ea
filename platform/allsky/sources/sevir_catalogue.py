"""SEVIR's catalogue, as published or as a spreadsheet saves it."""

import io
import re

import numpy as np
import pandas as pd

from allsky.errors import UserError, listing
from allsky.sources.tables import parse_times

MAX_CATALOGUE_BYTES = 256 << 20
"""The whole archive's takes 33 MB."""

_IMAGE_TYPES = ("vil", "ir069", "ir107", "vis")
_TEXT = ("id", "file_name", "img_type", "time_utc", "minute_offsets")
_CORNERS = ("llcrnrlat", "llcrnrlon", "urcrnrlat", "urcrnrlon")
_REQUIRED = (*_TEXT, "file_index")
_HEADER = re.compile(r"^.*file[_ ]name\"? *([,;\t|]).*$", re.IGNORECASE | re.MULTILINE)


def parse_catalogue(content: bytes, origin: str) -> pd.DataFrame:
    """One row per event and sensor, with `time`, `episode_time`, `lat` and `lon` worked out."""
    text = content.decode("utf-8-sig", errors="replace")
    if not (header := _HEADER.search(text[: 1 << 16])):
        raise UserError(
            f"{origin} is not SEVIR's catalogue in UTF-8: it has no header with file_name in it."
        )
    try:
        table = pd.read_csv(
            io.StringIO(text[header.start() :]), sep=header[1], dtype=str, index_col=False
        )
    except ValueError as error:
        raise UserError(f"{origin} is not a regular table. ({str(error).strip()})") from None
    table.columns = table.columns.str.strip().str.lower().str.replace(" ", "_")
    if absent := [name for name in _REQUIRED if name not in table]:
        raise UserError(f"{origin} lacks the columns {listing(absent)}.")
    table = table.reindex(columns=[*_REQUIRED, *_CORNERS, "episode_id"]).astype("string")
    table = table.apply(lambda column: column.str.strip()).replace("", pd.NA)
    table["img_type"] = table["img_type"].str.lower()
    table = table[table["img_type"].notna() & ~table["img_type"].isin(["lght", "img_type"])]
    if table.empty:
        raise UserError(f"{origin} lists no images.")

    # Only the semicolon-separated kind can have decimal commas.
    numbers = table[["file_index", "episode_id", *_CORNERS]].apply(
        lambda column: pd.to_numeric(column.str.replace(",", "."), errors="coerce").astype(float)
    )
    unread = table[numbers.columns].notna() & ~np.isfinite(numbers)
    unread["img_type"] = ~table["img_type"].isin(_IMAGE_TYPES)
    if unread.any(axis=None):
        row = unread.any(axis=1).idxmax()
        column = unread.loc[row].idxmax()
        raise UserError(
            f"In {origin}, row {row + 1} has {column} '{table.loc[row, column]}', which is no "
            "value for that column. Mend or remove it."
        )
    table = table[["id", "img_type", "minute_offsets"]].assign(
        file_name=table["file_name"].str.replace("\\", "/"),
        file_index=numbers["file_index"],
        time=_parse_times(table, origin),
        lat=numbers[["llcrnrlat", "urcrnrlat"]].mean(axis=1, skipna=False),
        lon=numbers[["llcrnrlon", "urcrnrlon"]].mean(axis=1, skipna=False),
    )
    if (broken := table[["id", "file_name", "file_index"]].isna().any(axis=1)).any():
        raise UserError(
            f"In {origin}, row {broken.idxmax() + 1} lacks an id, a file_name or a "
            "file_index. Mend or remove it."
        )
    episodes = numbers["episode_id"].groupby(table["id"]).transform("first")
    first_times = table["time"].groupby(episodes).transform("min").fillna(table["time"])
    return table.assign(episode_time=first_times.dt.floor("D"))


def _parse_times(table: pd.DataFrame, origin: str) -> pd.Series:
    written = table["time_utc"].fillna("")
    times = parse_times(written, origin)
    if (unread := times.isna() | ~written.str.contains(r"\d:\d\d")).any():
        raise UserError(
            f"In {origin}, row {unread.idxmax() + 1} has time_utc '{written[unread].iloc[0]}', "
            "which is not a date with a time. Write it like 2019-05-12 18:30:00."
        )
    return times
