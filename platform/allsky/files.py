"""Finding users' files, and writing ours so that a crash leaves nothing half done."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from allsky.errors import UserError, listing

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")


def home() -> Path:
    """Where runs, the MLflow database and demo data live."""
    return absolute(os.environ.get("ALLSKY_HOME") or "~/.allsky")


def absolute(path: str | os.PathLike[str]) -> Path:
    """A path that means the same to workers, whose working folder is another."""
    if "://" in str(path):
        raise UserError(f"{path} is a URL. Give a path on a local or mounted disk.")
    return Path(path).expanduser().resolve()


def location(path: str | os.PathLike[str]) -> Path:
    """The same for a store, a run or a model, which may also be in a bucket."""
    if "://" not in str(path):
        return absolute(path)
    from allsky.buckets import bucket_path

    return bucket_path(str(path))


def as_list(paths: Paths) -> list[str | os.PathLike[str]]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def find_files(paths: Paths, wanted: Callable[[Path], object], description: str) -> list[Path]:
    """The wanted files among `paths` and below them. Folders may hold other files too."""
    found: set[Path] = set()
    for entry in as_list(paths):
        # Links keep their own names: an archive's file names carry its metadata.
        path = absolute(entry) if absolute(entry).is_dir() else Path(entry).expanduser().absolute()
        if not path.exists():
            raise UserError(f"{entry} does not exist.")
        inside = _visible_files(path) if path.is_dir() else [path]
        matches = [file for file in inside if wanted(file)]
        if not matches:
            raise UserError(f"Found no {description} in {entry}.")
        found.update(matches)
    return sorted(found)


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def picture_path(plot: str | os.PathLike[str]) -> Path:
    """Where `--plot` draws to."""
    if Path(plot).suffix.lower() not in _PICTURE_SUFFIXES or absolute(plot).is_dir():
        raise UserError(f"--plot takes a file that ends in one of {listing(_PICTURE_SUFFIXES)}.")
    return absolute(plot)


def require_absent(path: Path) -> None:
    """Refuse a destination that holds anything."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another path, or remove it first.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace a file's text in one step."""
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")
        flush_to_disk(draft)


def flush_to_disk(path: Path) -> None:
    """Make a file outlive a power cut."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def exclusive(lock_file: Path, what: str) -> Iterator[None]:
    """Hold a lock that ends with this process, or refuse at once if another holds it."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another process is writing {what}. Wait for it to end.") from None
    try:
        yield
    finally:
        lock.release()
