"""Dates and names, as users and archives give them."""

from datetime import date, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allsky.errors import UserError
from allsky.sources.archives.goes import parse_channels, parse_satellite, parse_sectors
from allsky.sources.archives.period import Period
from allsky.sources.archives.remote import RemoteFile
from allsky.sources.archives.transfer import destination, partial_path

DAYS = st.dates(date(1990, 1, 1), date(2090, 1, 1))
SPELLINGS = st.sampled_from(["%Y-%m-%d", "%Y%m%d", "%Y/%m/%d", "%Y-%j", "%Y%j", "%d %B %Y"])


@given(DAYS, DAYS, SPELLINGS)
def test_a_period_includes_its_last_day(first, last, spelling):
    first, last = sorted([first, last])
    period = Period.parse(first.strftime(spelling), last.strftime(spelling))
    assert period == Period.parse(first, last)
    assert period.start == datetime(first.year, first.month, first.day)
    assert period.stop - period.start == last - first + timedelta(days=1)


@pytest.mark.parametrize(
    ("text", "start", "stop"),
    [
        ("2020", "2020-01-01", "2021-01-01"),
        ("2020-02", "2020-02-01", "2020-03-01"),
        ("2020-06-01T18", "2020-06-01 18:00", "2020-06-01 19:00"),
        (" 2020-06-01 18:30 UTC", "2020-06-01 18:30", "2020-06-01 18:31"),
        ("2020-06-01T00:30:00+02:00", "2020-05-31 22:30", "2020-05-31 22:30:01"),
    ],
)
def test_a_start_alone_is_all_that_it_names(text, start, stop):
    assert Period.parse(text, None) == tuple(map(datetime.fromisoformat, (start, stop)))


@pytest.mark.parametrize(
    "text",
    ["", "June 1", "01/02/2020", "2020-02-30", "2019-366", "2020-06-01 18:00 UTC+2", "9999-12-31"],
)
def test_refuses_what_is_no_date_or_needs_a_guess(text):
    with pytest.raises(UserError, match="Write it like"):
        Period.parse(text, None)


def test_goes_names_as_people_type_them():
    assert {parse_satellite(name) for name in (16, "G16", "goes-16")} == {"16"}
    assert {parse_sectors(name) for name in ("Full Disk", "ABI-L1b-RadF", "F")} == {("F",)}
    assert parse_channels(["2, C13", "abi_c07", 8]) == {2, 7, 8, 13}
    assert (len(parse_channels([])), len(parse_channels("all"))) == (14, 16)


@given(st.lists(st.sampled_from(["a", "b.h5", ".", "..", "/", "\\", "~", "\n"])).map("".join))
def test_no_remote_name_leaves_the_folder(name):
    file, folder = RemoteFile("", name, 1), Path("/downloads")
    try:
        paths = destination(file, folder), partial_path(file, folder)
    except UserError:
        assert not name.isalpha()
    else:
        assert all(folder in path.resolve().parents for path in paths)
