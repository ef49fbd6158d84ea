"""The SYNTHETIC stores that tiny presets train on by default."""

from datetime import datetime
from pathlib import Path

from filelock import FileLock

from allsky.channels import ABI
from allsky.demo.abi import write_scan
from allsky.files import home
from allsky.prepare.abi import AbiChips
from allsky.prepare.chips import write_chips
from allsky.sources.abi_files import find_scans
from allsky.store.record import is_store, read_record

_ABI_SCANS = 3


def demo_abi_store() -> Path:
    """Generate ABI files and prepare them as real ones are, unless that is already done."""
    folder = home() / "demo"
    folder.mkdir(parents=True, exist_ok=True)
    store, files = folder / "synthetic-abi.zarr", folder / "synthetic-abi"
    with FileLock(folder / ".lock"):
        if not (is_store(store) and read_record(store).complete):
            for number in range(_ABI_SCANS):
                write_scan(files, datetime(2000, 6, 1 + number, 20), seed=number)
            write_chips([AbiChips(scan) for scan in find_scans(files)], ABI, store)
    return store
