"""The parts of a report that need no MLflow."""

import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from allsky.pictures import Strip
from allsky.report.document import Cell, Column, Table
from allsky.report.scales import scale_for
from allsky.report.tables import as_csv, as_latex
from allsky.report.words import ScoreName, count, number, parse_names, sign

NAMES = st.text(st.sampled_from('=+-@ a1,"\n\t\\{}$&#^_%~<>[*é'), min_size=1)


def table_of(name):
    return Table(name, [Column(name), Column("x")], [[Cell(name), Cell(-0.123456789, -1, 1)]], name)


@given(NAMES)
def test_any_name_is_one_cell_of_text_in_a_csv(name):
    head, row = csv.reader(io.StringIO(as_csv(table_of(name))))
    assert row[0] in (name, f"'{name}")
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in (head[0], row[0]))
    assert head[1:] == ["x", "x low", "x high"] and row[1:] == ["-0.123456789", "-1", "1"]


@given(NAMES)
def test_no_name_adds_a_command_a_column_or_a_row_to_latex(name):
    def structure(text):
        text = re.sub(r"\\text(backslash|ascii\w+|less|greater)\{\}|\{[\[*]\}", "", text)
        text = re.sub(r"\\[&%$#_{}]", "", text)
        return re.findall(r"\\[a-z]+|[\\&%$#_{}^~*\[\n]", text)

    assert structure(as_latex(table_of(name))) == structure(as_latex(table_of("plain")))


def test_names_of_scores_give_their_level_part_and_lead():
    expected = {
        "rmse": ("rmse", None, "", None),
        "rmse_lead_7.5": ("rmse", None, "", 7.5),
        "csi_-40": ("csi", -40, "", None),
        "csi_0.32_day_lead_60": ("csi", 0.32, "day", 60),
        "base_rate_20": ("base_rate", 20, "", None),
        "masked_l1": ("masked_l1", None, "", None),
        "masked_l1_modis_31": ("masked_l1", None, "modis_31", None),
    }
    assert parse_names(list(expected)) == {k: ScoreName(*v) for k, v in expected.items()}
    assert [sign(name) for name in ("masked_l1_day", "mean_iou", "bias_20")] == [-1, 1, 0]


def test_numbers_are_short():
    assert [count(n) for n in (950, 8450, 999_999, 2.6e9)] == ["950", "8.45k", "1M", "2.6B"]
    assert [number(n) for n in (0.123456, 12345.6, 3e-5, 2.5e21)] == [
        *("0.1235", "12,346", "3.000e-5", "2.500e21")
    ]


@pytest.mark.parametrize(("unit", "levels"), [("dBZ", (20, 35, 40)), ("VIL level", (16, 74, 219))])
def test_radar_changes_colour_at_the_levels_that_are_scored(unit, levels):
    scale = scale_for(Strip("radar", unit, {"any": np.zeros((2, 2))}))
    assert all(scale.norm(level - 0.1) != scale.norm(level) for level in levels)


def test_cold_cloud_is_white_and_no_difference_is_in_the_middle():
    kelvin = scale_for(Strip("ir", "K", {"any": np.linspace(200, 300, 100).reshape(10, 10)}))
    assert kelvin.colours(kelvin.norm(200.0))[:3] == (1, 1, 1)
    signed = scale_for(Strip("ir", "K", {"any": np.array([[-1.0, 5]])}, difference=True))
    assert signed.place(0) == 0.5
