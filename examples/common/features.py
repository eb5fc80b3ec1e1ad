"""A frozen model's outputs, computed once and cached on disk as float16."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
import keras
import numpy as np
from tqdm import trange

from examples.common.data import compute_digest

_BATCH_SIZE = 32


@dataclass(frozen=True)
class CachedFeatures:
    """Rows of a file, indexed like an array. A memory map would keep every page resident."""

    path: Path
    feature_count: int
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: slice | np.ndarray) -> CachedFeatures | np.ndarray:
        if isinstance(indices, slice):
            return replace(self, rows=self.rows[indices])
        batch = np.empty((len(indices), self.feature_count), "float16")
        with self.path.open("rb", buffering=0) as file:
            for row, index in zip(batch, indices, strict=True):
                file.seek(self.rows[index] * row.nbytes)
                if file.readinto(row) != row.nbytes:
                    raise OSError(f"'{self.path}' was truncated during the run.")
        return batch


def extract_features(
    model: keras.Model, splits: list[np.ndarray], directory: Path
) -> list[CachedFeatures]:
    """Extracts the rows that are not cached yet. `model` must return one vector per image."""
    feature_count = model.output_shape[-1]
    row_bytes = 2 * feature_count
    model_digest = _compute_model_digest(model)
    paths = [directory / f"{model_digest}-{compute_digest(pixels)}.f16" for pixels in splits]
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / f"{model_digest}.lock"):
        cached_counts = [path.stat().st_size // row_bytes if path.exists() else 0 for path in paths]
        required_bytes = (sum(map(len, splits)) - sum(cached_counts)) * row_bytes
        if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
            raise SystemExit(
                f"The features need {required_bytes / 1e9:.1f} GB, and '{directory}' has "
                f"{free_bytes / 1e9:.1f} GB free. Lower --limit or --size, "
                "or choose another --cache."
            )
        for pixels, path, cached_count in zip(splits, paths, cached_counts, strict=True):
            with path.open("ab") as file:
                file.truncate(
                    cached_count * row_bytes
                )  # An interrupted run can leave a partial row.
                for start in trange(
                    cached_count, len(pixels), _BATCH_SIZE, desc="Features", unit="batch"
                ):
                    batch = model.predict_on_batch(np.float32(pixels[start : start + _BATCH_SIZE]))
                    if not np.abs(batch).max() <= np.finfo("float16").max:
                        raise SystemExit("The backbones' features exceed the range of float16.")
                    file.write(np.float16(batch).tobytes())
                    file.flush()
                    os.fsync(file.fileno())
    return [
        CachedFeatures(path, feature_count, range(len(x)))
        for path, x in zip(paths, splits, strict=True)
    ]


def _compute_model_digest(model: keras.Model) -> str:
    """A digest of the weights and of the architecture."""
    return compute_digest(np.frombuffer(model.to_json().encode(), "uint8"), *model.get_weights())
