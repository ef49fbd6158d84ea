"""`allsky download modis`, and the transfer that all archives share, against local servers."""

import json
import shutil
import socket
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

from allsky.api.download import download_modis
from allsky.locks import exclusive
from allsky.sources.archives import remote, transfer
from allsky.sources.modis_files import find_granules
from earthdata_server import PASSWORD, SIGNATURE, TOKEN, USER, earthdata_server

TRIES = len(remote.RETRY_WAITS_S) + 1
NOON = datetime(2020, 6, 1, 12)


@pytest.fixture
def nasa(monkeypatch, tmp_path):
    """Also refuses, and fails the test on, any look-up of an address but those of the servers."""
    with earthdata_server() as nasa:
        ours, strangers = (nasa.url, nasa.store_url, nasa.login_url), []
        look_up = socket.getaddrinfo

        def only_ours(host, port, *rest):
            if f"http://{host}:{port}" not in ours:
                strangers.append(host)
                raise OSError("not a server of this test")
            return look_up(host, port, *rest)

        monkeypatch.setattr(socket, "getaddrinfo", only_ours)
        monkeypatch.setattr(remote, "RETRY_WAITS_S", (0,) * (TRIES - 1))
        monkeypatch.setenv("ALLSKY_CMR_URL", f"{nasa.url}/search")
        monkeypatch.setenv("ALLSKY_EARTHDATA_URL", nasa.login_url)
        monkeypatch.setenv("EARTHDATA_TOKEN", TOKEN)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("EARTHDATA_USERNAME", raising=False)
        monkeypatch.delenv("EARTHDATA_PASSWORD", raising=False)
        yield nasa
        assert not strangers


@pytest.fixture
def out(tmp_path):
    return tmp_path / "modis"


@pytest.fixture
def download(cli, nasa, out, caplog):
    """Gives the result, or the error's text if `fails`. No secret may show in either."""

    def run(*options, fails=False):
        status, output, error = cli(
            "download", "modis", "--start", "2020-06-01", "--out", out, "--json", *options
        )
        assert status == (2 if fails else 0), error
        written = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
        for secret in (TOKEN, PASSWORD, SIGNATURE):
            assert secret not in output + error + caplog.text and secret.encode() not in written
        return error if fails else json.loads(output)

    return run


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def contents(*granules):
    return {granule.name: granule.content for granule in granules}


def add_many(nasa, count, **changes):
    return [nasa.add(NOON + timedelta(minutes=5 * n), **changes) for n in range(count)]


def test_fetches_the_newest_version_of_each_lit_granule_of_the_day(nasa, download, out):
    wanted = [nasa.add("2020-06-01 00:00"), nasa.add("2020-06-01 23:55", light="Both")]
    wanted.append(nasa.add(NOON, version="061.2021001000000.hdf"))
    for version in ("061.2020154000000.hdf", "007.2025001000000.nc", "061.2022001000000.NRT.hdf"):
        nasa.add(NOON, version=version)
    nasa.add("2020-05-31 23:55"), nasa.add("2020-06-02 00:00"), nasa.add(NOON, "MYD021KM")
    night = nasa.add("2020-06-01 03:00", light="Night")

    result = download()
    assert visible(out) == contents(*wanted)
    assert (out / "MOD021KM/2020/153" / wanted[0].name).exists()
    assert result["left_out"] == {"night granules": 1}
    assert result["total_bytes"] == result["received_bytes"] == 900_000

    result = download("--night")
    assert (result["downloaded"], result["already_complete"]) == (1, 3)
    assert visible(out) == contents(*wanted, night)
    assert all(len(nasa.requests[granule.name]) == 1 for granule in wanted)


def test_several_products_in_a_box_across_the_date_line(nasa, download, out):
    wanted = [nasa.add(NOON, "MYD021KM", lon=175), nasa.add(NOON, "MYD03", lon=175)]
    wanted.append(nasa.add("2020-06-01 13:00", "MYD021KM", lon=-175))
    nasa.add("2020-06-01 14:00", "MYD021KM", lon=0)
    download("--product", "myd021km", "--product", "MYD03", "--bbox", "170,-10,-170,10")
    assert visible(out) == contents(*wanted)
    located, alone = find_granules(out)
    assert [located.file.name, located.geolocation_file.name, alone.file.name] == [
        granule.name for granule in wanted
    ]


@pytest.mark.parametrize(("page_size", "count", "pages"), [(2000, 2100, 2), (3, 10, 4)])
def test_a_dry_run_reads_every_page_with_no_log_in(
    nasa, download, out, monkeypatch, page_size, count, pages
):
    monkeypatch.delenv("EARTHDATA_TOKEN")
    add_many(nasa, count, content=b"1234567")
    nasa.page_size, nasa.faults["search"] = page_size, [None, 503]
    result = download("--end", "2020-06-30", "--dry-run")
    assert (result["files"], result["total_bytes"]) == (count, 7 * count)
    assert len(nasa.requests["search"]) == pages + 1
    assert not out.exists()


def test_sizes_are_shown_in_words(nasa, cli, out):
    add_many(nasa, 2, size={"Size": 1000, "SizeUnit": "MB"})
    _, output, _ = cli("download", "modis", "--start", "2020-153", "--out", out, "--dry-run")
    assert "2.1 GB" in output


@pytest.mark.parametrize("honours_range", [True, False])
def test_goes_on_after_a_cut_and_a_busy_server(nasa, download, out, honours_range):
    granule = nasa.add(NOON)
    nasa.honours_range, nasa.faults[granule.name] = honours_range, ["cut", 503, "cut", 429]
    result = download()
    assert visible(out) == contents(granule)
    assert (result["received_bytes"] < 300_010) == honours_range
    assert not list(out.rglob("*.part"))


def test_names_a_failed_file_keeps_the_rest_and_resumes_it_later(nasa, download, out):
    flaky, gone, fine = add_many(nasa, 3)
    nasa.faults.update({flaky.name: ["cut"] + [503] * (TRIES - 1), gone.name: [404]})
    error = download("--workers", "1", fails=True)
    assert "2 of 3" in error and flaky.name in error and gone.name in error
    assert (len(nasa.requests[flaky.name]), len(nasa.requests[gone.name])) == (TRIES, 1)
    assert visible(out) == contents(fine)

    held_bytes = next(out.rglob(".*.part")).stat().st_size
    assert download("--dry-run")["missing_bytes"] == 600_000 - held_bytes < 600_000
    download()
    assert nasa.requests[flaky.name][-1]["Range"] == f"bytes={held_bytes - 1}-"
    assert visible(out) == contents(flaky, gone, fine)


@pytest.mark.parametrize("extra", [b"", b"too long"])
def test_a_partial_file_that_is_whole_or_too_long(nasa, download, out, extra):
    granule = nasa.add(NOON)
    nasa.faults[granule.name] = ["cut", 404]
    download(fails=True)
    next(out.rglob(".*.part")).write_bytes(granule.content + extra)
    download()
    assert visible(out) == contents(granule)


def test_an_interruption_keeps_what_has_arrived(nasa, download, out, monkeypatch):
    granule = nasa.add(NOON)
    nasa.faults[granule.name] = ["cut"]
    monkeypatch.setattr(remote, "RETRY_WAITS_S", (3600,))

    def interrupt(done, total, note=""):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        download_modis(out, start="2020-06-01", progress=interrupt)
    assert not visible(out)
    assert download()["received_bytes"] < 300_000
    assert visible(out) == contents(granule)


def test_a_different_file_is_left_untouched(nasa, download, out):
    first, second = add_many(nasa, 2)
    (mine := out / "MOD021KM/2020/153" / first.name).parent.mkdir(parents=True)
    mine.write_bytes(b"mine")
    assert "move it away" in download(fails=True)
    assert visible(out) == {first.name: b"mine"} | contents(second)


@pytest.mark.parametrize("size", [{"Size": 0.3, "SizeUnit": "MB"}, {}])
def test_the_server_settles_a_rough_or_absent_size(nasa, download, out, size):
    granule = nasa.add(NOON, size=size)
    assert download()["files_of_unknown_size"] == (None if size else 1)
    assert download()["already_complete"] == 1
    assert visible(out) == contents(granule)


def test_refuses_a_file_of_another_size_than_listed(nasa, download, out):
    nasa.add(NOON, size={"SizeInBytes": 300_001})
    assert "300001 listed" in download(fails=True)
    assert not visible(out)


def test_stops_when_the_archive_is_down(nasa, download):
    granules = add_many(nasa, 30, content=b"x")
    nasa.faults.update({granule.name: [503] * TRIES for granule in granules})
    assert "in a row" in download("--workers", "1", fails=True)
    assert not nasa.requests[granules[transfer.MAX_FAILURES_IN_A_ROW].name]


def test_a_signed_address_is_kept_out_of_messages():
    assert SIGNATURE not in str(remote.Failure(f"no route to /a.hdf?Signature={SIGNATURE} (110)"))


@pytest.mark.parametrize("place", ["environment", "netrc"])
@pytest.mark.parametrize("right", [True, False])
def test_logs_in_once_with_a_password(nasa, download, out, monkeypatch, tmp_path, place, right):
    granules, password = add_many(nasa, 4), PASSWORD + ("" if right else "-wrong")
    monkeypatch.delenv("EARTHDATA_TOKEN")
    if place == "netrc":
        entries = f"machine 127.0.0.2 login {USER} password {password}\ndefault login a password b"
        (tmp_path / "netrc").write_text(entries)
    else:
        monkeypatch.setenv("EARTHDATA_USERNAME", USER)
        monkeypatch.setenv("EARTHDATA_PASSWORD", password)
    outcome = download(fails=not right)
    assert right or ("did not accept" in outcome and place in outcome)
    assert visible(out) == (contents(*granules) if right else {})
    assert len(nasa.requests["login"]) == 2  # earthaccess sends its request twice


@pytest.mark.parametrize(
    ("token", "cause"),
    [(None, "none was found"), ("expired", "401"), (f"{TOKEN}\n", "line break"), ("", "empty")],
)
def test_a_missing_or_wrong_token(nasa, download, out, monkeypatch, token, cause):
    add_many(nasa, 3)
    monkeypatch.delenv("EARTHDATA_TOKEN")
    if token is not None:
        monkeypatch.setenv("EARTHDATA_TOKEN", token)
    error = download(fails=True)
    assert cause in error and "EARTHDATA_USERNAME" in error
    assert not visible(out)


def test_a_log_in_page_is_not_saved_as_a_granule(nasa, download, out):
    nasa.faults[nasa.add(NOON).name] = ["page"]
    assert "web page" in download(fails=True)
    assert not visible(out)


def test_the_token_goes_to_no_other_server(nasa, download):
    redirected, elsewhere = add_many(nasa, 2)
    elsewhere.url = f"{nasa.store_url}/store/{elsewhere.name}"
    assert "not NASA's" in download(fails=True)
    assert not nasa.requests[elsewhere.name]
    assert "Authorization" not in nasa.requests[redirected.name][0]


def test_refuses_before_starting(nasa, download, out, monkeypatch):
    granule = nasa.add(NOON)
    out.mkdir()
    with exclusive(out / ".MODIS.lock", "a test's files"):
        assert "Another process" in download(fails=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=299_999))
    assert "needs 300.0 kB" in download(fails=True)
    assert download("--dry-run")["free_bytes"] == 299_999
    monkeypatch.setattr(remote, "MAX_FILES", 0)
    assert "shorter period" in download(fails=True)
    assert not nasa.requests[granule.name]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--night"),
        (["--bbox", "100,0,110,10"], "--bbox 100.0,0.0,110.0,10.0"),
        (["--night", "--product", "MOD021KM,MOD03"], "no MOD03 granule"),
        (["--product", "MOD09"], "Known: MOD021KM"),
        (["--end", "2020-05-01"], "before --start"),
        (["--night", "--out", __file__], "is a file"),
    ],
)
def test_names_the_cause_when_nothing_can_be_fetched(nasa, download, options, cause):
    nasa.add(NOON, light="Night")
    assert cause in download(*options, fails=True)


def test_a_catalogue_that_stays_down(nasa, download):
    nasa.faults["search"] = [503] * 100
    assert "HTTP 503" in download(fails=True)
    assert len(nasa.requests["search"]) == TRIES
