"""Work that is the same for many items, whose place is chosen by whoever asks for it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

FlatMap = Callable[[Callable[[Any], Iterator[Any]], Sequence[Any]], Iterator[Any]]
"""Applies a generator function to items, here or on a cluster, and yields its output in order."""

_END = object()


def serial_map(function: Callable[[Any], Iterator[Any]], items: Sequence[Any]) -> Iterator[Any]:
    """The `FlatMap` that works in this process."""
    for item in items:
        yield from function(item)


def one_ahead(outputs: Iterator[Any]) -> Iterator[Any]:
    """The same outputs, each made in another thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, outputs, _END)
        while (output := upcoming.result()) is not _END:
            upcoming = thread.submit(next, outputs, _END)
            yield output
