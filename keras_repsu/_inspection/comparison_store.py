"""A comparison's output directory: its lock, its settings and one row for each finished trial."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]
_OUTPUT_FILES = ("rows.csv", "table.md", "plot.png", "checkpoints")
_TEXT_COLUMNS = ("stage", "case", "activation", "metric", "mode")
DIGESTS_KEY = "digests"
"""The setting that maps names to digests. A name that only one side has is not a difference."""


def write_text_atomically(path: Path, text: str) -> None:
    temporary_path = path.with_suffix(".partial")
    temporary_path.write_text(text, "utf-8")
    temporary_path.replace(path)


def read_rows(directory: Path) -> list[Row]:
    import pandas as pd

    if not (directory / "rows.csv").exists():
        return []
    # An activation may be named "None" or "1".
    frame = pd.read_csv(
        directory / "rows.csv",
        dtype=dict.fromkeys(_TEXT_COLUMNS, str),
        keep_default_na=False,
        na_values=[""],
        converters={"rate": float},  # a key, so it must be parsed exactly
    )
    return frame.to_dict("records")


def read_settings(directory: Path) -> dict[str, Any] | None:
    path = directory / "settings.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else None


def describe_changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Lists the settings that differ. The result is empty if none does."""
    changes = [
        f"{name} {stored.get(name)}, not {current.get(name)}"
        for name in {**stored, **current}
        if name != DIGESTS_KEY and stored.get(name) != current.get(name)
    ]
    for name, digest in current.get(DIGESTS_KEY, {}).items():
        if stored.get(DIGESTS_KEY, {}).get(name, digest) != digest:
            changes.append(f"a different {name}")
    return "; ".join(changes)


@dataclass
class TrialStore:
    """Keeps the rows in memory, and in `directory` unless that is None."""

    directory: Path | None = None
    rows: list[Row] = field(default_factory=list)

    def find_row(self, key: Row) -> Row | None:
        return next((row for row in self.rows if key.items() <= row.items()), None)

    def append_row(self, row: Row) -> None:
        import pandas as pd

        self.rows.append(row)
        if self.directory is not None:
            text = pd.DataFrame(self.rows).to_csv(index=False, lineterminator="\n")
            write_text_atomically(self.directory / "rows.csv", text)


@contextlib.contextmanager
def open_store(
    directory: Path, settings: Mapping[str, Any], argument_name: str, rank: int = 0
) -> Iterator[TrialStore]:
    """Locks `directory` and reads its rows. In a process group, only rank 0 writes.

    Raises:
        ValueError: If `directory` is locked, or contains other files or other settings.
    """
    import filelock

    def build_error(rule: str) -> ValueError:
        return ValueError(f"{argument_name} {rule}. Received: {directory}")

    if directory.exists() and not directory.is_dir():
        raise build_error("must be a directory, but is a file")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / f"{rank}.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise build_error("is in use by another run") from None
    with lock:
        current = json.loads(json.dumps(settings))  # as it is read back: a tuple becomes a list
        existing_files = [name for name in _OUTPUT_FILES if (directory / name).exists()]
        stored = read_settings(directory)
        if stored is None and existing_files:
            raise build_error(f"has no settings.json but contains {existing_files}; choose another")
        if stored is not None:
            if changes := describe_changes(stored, current):
                raise build_error(f"contains runs with {changes}; choose another")
            if DIGESTS_KEY in stored:
                current[DIGESTS_KEY] = stored[DIGESTS_KEY] | current.get(DIGESTS_KEY, {})
        if rank == 0:
            write_text_atomically(directory / "settings.json", json.dumps(current, indent=2) + "\n")
        yield TrialStore(directory if rank == 0 else None, read_rows(directory))
