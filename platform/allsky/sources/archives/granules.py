"""Which MODIS granules a request means, from NASA's catalogue, CMR. It needs no log-in."""

import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from earthaccess import DataGranules
from requests.adapters import HTTPAdapter

from allsky.errors import UserError, listing
from allsky.region import Region
from allsky.sources.archives.earthdata import TIMEOUT_S, as_failures, require_success, search_url
from allsky.sources.archives.period import Period
from allsky.sources.archives.remote import (
    Listing,
    PassingFailure,
    RemoteFile,
    asking,
    require_within_limit,
)
from allsky.sources.modis_files import granule_of

PRODUCTS = ("MOD021KM", "MYD021KM", "MOD03", "MYD03")

# Leaves out the near-real-time files, and Collection 7, which is NetCDF.
_STANDARD_HDF4 = r"\.A\d{7}\.\d{4}\.\d{3}\.\d{13}\.hdf"
_GRANULE_LENGTH = timedelta(minutes=5)
_PAGE_SIZE = 2000
_UNIT_BYTES = {"KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}
_log = logging.getLogger(__name__)


class _Granule(NamedTuple):
    start: datetime
    is_night: bool
    file: RemoteFile


def parse_products(words: Iterable[str] | str) -> list[str]:
    text = words if isinstance(words, str) else ",".join(words)
    names = text.upper().replace(",", " ").split() or PRODUCTS[:1]
    for name in names:
        if name not in PRODUCTS:
            raise UserError(f"Unknown MODIS product '{name}'. Known: {listing(PRODUCTS)}.")
    return list(dict.fromkeys(names))


def list_granules(products: Sequence[str], period: Period, region: Region, night: bool) -> Listing:
    """The newest version of each granule that overlaps the period and the region."""
    found = [granule for product in products for granule in _newest(product, period, region)]
    # CMR's own filter for day would also drop the granules that are partly lit.
    kept = sorted((g for g in found if night or not g.is_night), key=lambda g: g.start)
    if not kept:
        raise UserError(
            f"All {len(found)} granules {period} are by night there. Widen the period, or add "
            "--night, though night granules have no reflected light."
        )
    require_within_limit(len(kept))
    dark = len(found) - len(kept)
    return Listing([granule.file for granule in kept], {"night granules": dark} if dark else {})


def _newest(product: str, period: Period, region: Region) -> list[_Granule]:
    halves = [region._replace(east=180), region._replace(west=-180)]
    newest: dict[datetime, _Granule] = {}
    for box in halves if region.west > region.east else [region]:
        for record in _search(product, period, box):
            granule = _granule(record, product)
            # CMR also gives those that only touch the period.
            if granule and period.start - granule.start < _GRANULE_LENGTH:
                rival = newest.get(granule.start, granule)
                if granule.start < period.stop and granule.file.path >= rival.file.path:
                    newest[granule.start] = granule
    if not newest:
        where = "" if region == Region() else f" in --bbox {','.join(map(str, region))}"
        raise UserError(
            f"NASA lists no {product} granule in HDF4 {period}{where}. Terra (MOD) began in "
            "February 2000 and Aqua (MYD) in July 2002, and each passes a place about twice a day."
        )
    return list(newest.values())


def _granule(record: Any, product: str) -> _Granule | None:
    details = record["umm"].get("DataGranule", {})
    for url in record.data_links():
        name = urlsplit(url).path.rpartition("/")[2]
        if re.fullmatch(product + _STANDARD_HDF4, name) and url.startswith("http"):
            start = granule_of(Path(name)).time
            sizes = details.get("ArchiveAndDistributionInformation") or [{}]
            size = next((each for each in sizes if each.get("Name") == name), sizes[0])
            rough_bytes = round(size.get("Size", 0) * _UNIT_BYTES.get(size.get("SizeUnit"), 0))
            file = RemoteFile(
                url,
                f"{product}/{start:%Y/%j}/{name}",
                size.get("SizeInBytes", rough_bytes),
                size_is_exact="SizeInBytes" in size,
            )
            return _Granule(start, details.get("DayNightFlag") == "Night", file)
    return None


class _Pages(HTTPAdapter):
    """Gives earthaccess's search a timeout, and keeps the headers of the last page."""

    hits, cursor = 0, ""

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:  # type: ignore[override]
        options["timeout"] = TIMEOUT_S
        response = super().send(request, **options)
        require_success(response)
        if response.headers.get("CMR-Time-Out") == "true":
            raise PassingFailure("CMR ran out of time, and gave part of a page")
        self.hits = int(response.headers.get("CMR-Hits", 0))
        self.cursor = response.headers.get("CMR-Search-After", "")
        return response


def _search(product: str, period: Period, box: Region) -> Iterator[Any]:
    """Page by page, since earthaccess takes a short page for the last, and CMR's need not be."""
    query, pages = DataGranules().short_name(product).temporal(*period), _Pages()
    query.mode(search_url())
    query.session.mount(search_url(), pages)
    if box != Region():
        query.bounding_box(*box)

    @as_failures()
    def next_page() -> list[Any]:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return query.get(_PAGE_SIZE)

    received = 0
    with query.session:
        while page := asking("The search of NASA's catalogue", next_page):
            require_within_limit(pages.hits)
            yield from page
            received += len(page)
            if received >= pages.hits or not pages.cursor:
                break
            query.headers["CMR-Search-After"] = pages.cursor
    if received < pages.hits:
        _log.warning("NASA counts %d %s granules, but listed %d.", pages.hits, product, received)
