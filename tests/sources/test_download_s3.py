"""`allsky download goes` and `sevir`, against a local S3 server with SYNTHETIC files."""

import json
from datetime import datetime, timedelta

import boto3
import pandas as pd
import pytest
from s3fs import S3FileSystem

from allsky.api.prepare import prepare_abi, prepare_sevir
from allsky.demo.abi import write_scan
from allsky.demo.sevir import write_archive
from allsky.sources.archives import buckets, remote, transfer
from servers import s3_server

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def put(tmp_path_factory):
    """Puts a public object. allsky is given the server's address, and no keys."""
    with s3_server(tmp_path_factory.mktemp("s3")) as env, pytest.MonkeyPatch.context() as patch:
        address = env["AWS_ENDPOINT_URL"]
        patch.setenv("AWS_ENDPOINT_URL", address)
        patch.setenv("AWS_ENDPOINT_URL_S3", address)
        patch.setattr(remote, "RETRY_WAITS_S", (0,))
        S3FileSystem.clear_instance_cache()
        client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=address,
            aws_access_key_id="a",
            aws_secret_access_key="b",
        )
        for bucket in ("noaa-goes16", "noaa-goes17", "sevir"):
            client.create_bucket(Bucket=bucket, ACL="public-read")
        yield lambda bucket, key, body, acl="public-read": client.put_object(
            Bucket=bucket, Key=key, Body=body, ACL=acl
        )
        S3FileSystem.clear_instance_cache()


@pytest.fixture
def download(cli, put, tmp_path):
    def run(command, fails=False):
        status, output, error = cli(
            "download", *command.split(), "--out", tmp_path / "out", "--json"
        )
        assert status == (2 if fails else 0), error
        return error if fails else json.loads(output)

    return run


def key(time, sector="F", channel=13, created=0):
    stamp = f"{time:%Y%j%H%M%S}"
    name = f"OR_ABI-L1b-Rad{sector}-M6C{channel:02d}_G16_s{stamp}0_e{stamp}9_c{stamp}{created}.nc"
    return f"ABI-L1b-Rad{sector[0]}/{time:%Y/%j/%H}/{name}"


def held(tmp_path):
    files = (path for path in (tmp_path / "out").rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(tmp_path / "out")) for path in files}


def test_goes_feeds_prepare(put, download, tmp_path):
    files = write_scan(tmp_path / "raw", datetime(2020, 6, 1, 20), size_px=256)
    for file in files:
        put("noaa-goes17", f"ABI-L1b-RadM/2020/153/20/{file.name}", file.read_bytes())
    command = "goes --satellite 17 --sector mesoscale --start 2020-06-01"
    plan = download(f"{command} --dry-run")
    assert not (tmp_path / "out").exists()
    assert download(command)["received_bytes"] == plan["total_bytes"]
    for path in held(tmp_path):
        original = tmp_path / "raw" / path.rpartition("/")[2]
        assert (tmp_path / "out" / path).read_bytes() == original.read_bytes()
    assert download(command)["already_complete"] == plan["files"] == 14
    assert prepare_abi(tmp_path / "out", tmp_path / "abi.zarr")["added"] == 4


@pytest.fixture(scope="module")
def new_year(put):
    """Full-disk scans every ten minutes from 23:00 to 01:50. That of midnight lacks C13."""
    times = [datetime(2020, 12, 31, 23, 0, 20) + timedelta(minutes=10 * n) for n in range(18)]
    for time in times:
        put("noaa-goes16", key(time, channel=2 if time == times[6] else 13), b"synthetic")
    return times


@pytest.mark.parametrize(
    ("options", "scans", "incomplete"),
    [
        ("--start 2020-12-31", range(6), 0),
        ("--start 2020-12-31T23:45 --end 2021-01-01T00:20", [5, 7, 8], 1),
        ("--start 2020-12-31T23:00 --end 2021-01-01T02:00 --every 60", [0, 7, 12], 1),
        ("--start 2020-12-31T23:10 --end 2021-01-01T02:00 --every 45", [1, 7, 10, 15], 1),
        ("--start 2020-12-30T23:30 --end 2021-01-01T23:00 --every 1440", [0, 3], 0),
    ],
)
def test_chooses_whole_scans_by_time(new_year, download, tmp_path, options, scans, incomplete):
    result = download(f"goes --satellite 16 --channels 13 {options}")
    assert held(tmp_path) == {key(new_year[scan]) for scan in scans}
    assert sum(result["left_out"].values()) == incomplete


def test_one_mesoscale_sector_in_its_newest_version(put, download, tmp_path):
    time = datetime(2021, 3, 1, 12)
    for name in (key(time, "M1"), key(time, "M2"), key(time, "M2", created=5)):
        put("noaa-goes16", name, b"synthetic")
    download("goes --satellite 16 --product m2 --channels 13 --start 2021-03-01T12")
    assert held(tmp_path) == {key(time, "M2", created=5)}


@pytest.mark.parametrize("replaced", [False, True])
def test_resumes_unless_the_object_was_replaced(put, download, tmp_path, monkeypatch, replaced):
    monkeypatch.setattr(buckets, "_BLOCK_BYTES", 3)
    name = key(datetime(2021, 4, 1, 12))
    put("noaa-goes16", name, content := b"0123456789")
    (file,) = buckets.Bucket("noaa-goes16").files_below("ABI-L1b-RadF/2021/091")
    (partial := transfer.partial_path(file, tmp_path / "out")).parent.mkdir(parents=True)
    partial.write_bytes(content[:6])
    if replaced:
        put("noaa-goes16", name, content := b"abcdefghij")
    result = download("goes --satellite 16 --channels 13 --start 2021-04-01T12")
    assert result["received_bytes"] == (10 if replaced else 5)
    assert (tmp_path / "out" / name).read_bytes() == content
    assert not partial.exists()


def test_goes_on_past_an_object_that_is_not_public(put, download, tmp_path):
    closed, public = (key(datetime(2021, 5, 1, 12, minute)) for minute in (0, 10))
    put("noaa-goes16", closed, b"synthetic", "private")
    put("noaa-goes16", public, b"synthetic")
    assert closed in download("goes --satellite 16 --channels 13 --start 2021-05-01T12", fails=True)
    assert held(tmp_path) == {public}


@pytest.fixture(scope="module")
def sevir(put, tmp_path_factory):
    """Three events in June 2000, and in files of their own, three far to the east in 2001."""
    folder = write_archive(tmp_path_factory.mktemp("sevir"), events=3, shrink=24)
    for file in folder.rglob("*.h5"):
        put("sevir", str(file.relative_to(folder)), file.read_bytes())
        put("sevir", str(file.relative_to(folder)).replace("2000", "2001"), b"synthetic")
    first = pd.read_csv(folder / "CATALOG.csv")
    later = first.replace("2000", "2001", regex=True).assign(
        id="R" + first["id"], episode_id=None, llcrnrlon=-80, urcrnrlon=-76
    )
    stray = first[:1].assign(id="stray", file_name="../../stray.h5", time_utc="2001-06-01 12:00")
    put("sevir", "CATALOG.csv", pd.concat([first, later, stray]).to_csv(index=False).encode())


def test_sevir_feeds_prepare(sevir, download, tmp_path):
    download("sevir --start 2000-06-02 --channels vil,ir107")
    assert held(tmp_path) == {
        "CATALOG.csv",
        "data/vil/2000/SEVIR_VIL_SYNTHETIC_2000.h5",
        "data/ir107/2000/SEVIR_IR107_SYNTHETIC_2000.h5",
    }
    store = prepare_sevir(tmp_path / "out", tmp_path / "s.zarr", channels=["vil", "ir107"])
    assert store["added"] == 3


def test_sevir_by_box_and_whole(sevir, download, tmp_path):
    download("sevir --bbox -76.5,39,-70,45 --channels vis")
    assert held(tmp_path) == {"CATALOG.csv", "data/vis/2001/SEVIR_VIS_SYNTHETIC_2001.h5"}
    whole = download("sevir")
    assert (whole["downloaded"], whole["already_complete"]) == (7, 2)
    assert whole["left_out"] == {"files in the catalogue but not in the archive": 1}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("goes --satellite 16 --start 2020-12-31T23", "fewer with --channels"),
        ("goes --satellite 16 --start 2019-01-01T00", "No scan in s3://noaa-goes16/ABI-L1b-RadF"),
        ("goes --satellite 19 --start 2020-06-01", "launched in 2024"),
        ("goes --satellite 16 --start 2999", "it is now"),
        ("goes --satellite 18 --start 2023-06-01T00", "s3://noaa-goes18"),
        ("goes --satellite 15 --start 2020", "16, 17, 18, 19"),
        ("goes --satellite 16 --start 2020 --product ABI-L2-CMIPF", "full-disk"),
        ("goes --satellite 16 --start 2020 --channels 17", "1 to 16"),
        ("goes --satellite 16 --start 2020 --product mesoscale", "shorter period"),
        ("sevir --start 2010", "runs from 2000-06-01"),
        ("sevir --bbox 76,30,100,45", "United States"),
        ("sevir --channels radar", "Unknown channel"),
    ],
)
def test_names_the_cause_of_an_empty_result(new_year, sevir, download, tmp_path, command, cause):
    assert cause in download(command, fails=True)
    assert not (tmp_path / "out").exists()
