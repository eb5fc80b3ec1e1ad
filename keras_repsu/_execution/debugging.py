"""Forces the execution path, and records the paths that are taken."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from keras_repsu._execution.dispatch import Path


class PathRecord(NamedTuple):
    """One pass of a formula: its name, `"forward"` or `"backward"`, and its path."""

    formula: str
    direction: str
    path: str


_forced_path: ContextVar[Path | None] = ContextVar("forced_path", default=None)
_record_lists: ContextVar[tuple[list[PathRecord], ...]] = ContextVar("record_lists", default=())
get_forced_path = _forced_path.get


@contextlib.contextmanager
def force_path(path: str) -> Iterator[None]:
    """Within this context, calls in this thread take one path regardless of their size.

    A call for which the path would be wrong takes the next one that is right; `record_paths`
    shows which. A function that is already traced keeps its path.

    Args:
        path: `"kernel"`, `"compiled"`, `"interpreted"` or `"portable"`.
    """
    if path not in tuple(Path):
        raise ValueError(f"`path` must be one of {tuple(map(str, Path))}. Received: path={path!r}")
    with _forced_path.set(Path(path)):
        yield


@contextlib.contextmanager
def record_paths() -> Iterator[list[PathRecord]]:
    """Yields a list that gets a `(formula, direction, path)` tuple for each pass in this thread.

    In a traced function the passes are recorded once, while it is traced.

    Example:

    ```python
    with record_paths() as records:
        RePSU()(keras.random.normal((4, 8)))
    records[0].path
    ```
    """
    records: list[PathRecord] = []
    with _record_lists.set((*_record_lists.get(), records)):
        yield records


def record_path(formula_name: str, is_backward: bool, path: Path) -> None:
    for records in _record_lists.get():
        records.append(
            PathRecord(formula_name, "backward" if is_backward else "forward", str(path))
        )
