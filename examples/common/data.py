"""Labeled images from class directories, an `.npz` file or tensorflow-datasets."""

import hashlib
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
MAX_BYTES = 8 * 2**30
_TEST_FRACTION = 0.2


class Images(NamedTuple):
    pixels: np.ndarray  # uint8, channels last
    labels: np.ndarray

    def select_range(self, start: int | None, end: int | None) -> Images:
        return Images(self.pixels[start:end], self.labels[start:end])


class Dataset(NamedTuple):
    train: Images
    test: Images
    classes: list[str]

    def compute_digest(self) -> str:
        return compute_digest(*self.train, *self.test)


Example = tuple[Path | np.ndarray, int]


def compute_digest(*arrays: np.ndarray) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(f"{array.dtype} {array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).view("uint8"))
    return hasher.hexdigest()[:20]


def load_dataset(
    source: str, image_size: int, max_images: int | None = None, mode: str = "RGB"
) -> Dataset:
    """Loads square images into memory, in a fixed shuffled order.

    Args:
        source: A directory of class directories, optionally under `train` and `test`; an `.npz`
            with `x_train`, `y_train`, `x_test` and `y_test`; or a tensorflow-datasets name.
            "noise" generates ten synthetic classes. Without a test set, 20% is held out as one.
        image_size: The height and width to resize to.
        max_images: The maximum number of images in each of the training and test sets.
        mode: "RGB", or "L" for grayscale.
    """
    path = Path(source)
    if path.is_dir():
        splits, classes = _read_directories(path)
    elif path.suffix == ".npz":
        splits, classes = _read_npz(path)
    elif source == "noise":
        splits, classes = _generate_synthetic_data()
    elif path.is_absolute() or path.exists():
        raise SystemExit(f"'{source}' is not a directory or an .npz file.")
    else:
        splits, classes = _read_tfds(source, max_images)

    rng = np.random.default_rng(0)
    splits = [[split[index] for index in rng.permutation(len(split))] for split in splits]
    if len(splits) == 1:
        test_count = int(np.ceil(_TEST_FRACTION * len(splits[0])))
        splits = [splits[0][test_count:], splits[0][:test_count]]
    splits = [split[:max_images] for split in splits]
    check_memory_limit(sum(map(len, splits)) * image_size * image_size * len(mode))
    train, test = (
        Images(
            np.stack([_decode_image(image, image_size, mode) for image, _ in split]),
            np.array([label for _, label in split]),
        )
        for split in splits
    )
    return Dataset(train, test, classes)


def check_memory_limit(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise SystemExit(
            f"The images need {byte_count / 2**30:.0f} GB, which exceeds the limit of "
            f"{MAX_BYTES // 2**30} GB. Lower --limit or --size."
        )


def _list_visible_entries(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if not path.name.startswith((".", "__")))


def _find_images_by_class(directory: Path) -> dict[str, list[Path]]:
    def find_images(path: Path) -> list[Path]:
        if path.is_dir():
            return [image for child in _list_visible_entries(path) for image in find_images(child)]
        return [path] if path.suffix.lower() in IMAGE_SUFFIXES else []

    return {
        path.name: paths
        for path in _list_visible_entries(directory)
        if path.is_dir() and (paths := find_images(path))
    }


def _read_directories(root: Path) -> tuple[list[list[Example]], list[str]]:
    subdirectories = {
        path.name.lower(): path for path in _list_visible_entries(root) if path.is_dir()
    }
    directories = [root]
    if "train" in subdirectories:
        held_out = [
            subdirectories[name]
            for name in ("test", "val", "valid", "validation")
            if name in subdirectories
        ]
        directories = [subdirectories["train"], *held_out[:1]]
    splits = [_find_images_by_class(directory) for directory in directories]
    classes = list(splits[0])
    for directory, images in zip(directories, splits, strict=True):
        if len(images) < 2:
            raise SystemExit(
                f"'{directory}' must contain two or more class directories "
                f"of {IMAGE_SUFFIXES} files."
            )
        if unknown := sorted(images.keys() - set(classes)):
            raise SystemExit(f"'{directory}' has classes with no training images: {unknown}")
    return [
        [(path, classes.index(name)) for name, paths in images.items() for path in paths]
        for images in splits
    ], classes


def _read_npz(path: Path) -> tuple[list[list[Example]], list[str]]:
    with np.load(path) as file:
        pairs = [(file[f"x_{split}"], file[f"y_{split}"].ravel()) for split in ("train", "test")]
    if pairs[0][0].dtype != "uint8":
        raise SystemExit(f"The images in '{path}' must be uint8, but are {pairs[0][0].dtype}.")
    classes = np.unique(np.concatenate([labels for _, labels in pairs]))
    splits = [list(zip(x, np.searchsorted(classes, y), strict=True)) for x, y in pairs]
    return splits, list(map(str, classes))


def _generate_synthetic_data() -> tuple[list[list[Example]], list[str]]:
    """Each class is one random pattern plus noise."""
    rng = np.random.default_rng(0)
    labels = np.arange(500) % 10
    pixels = rng.integers(192, size=(10, 8, 8, 3))[labels] + rng.integers(64, size=(500, 8, 8, 3))
    return [list(zip(np.uint8(pixels), labels, strict=True))], list("0123456789")


def _import_tfds() -> ModuleType:
    import keras
    import tensorflow as tf
    import tensorflow_datasets as tfds

    if keras.config.backend() != "tensorflow":  # TensorFlow would reserve the backend's GPU memory.
        tf.config.set_visible_devices([], "GPU")
    return tfds


def load_test_set(name: str, max_images: int | None) -> Images:
    """Loads a tensorflow-datasets data set that has only a test split."""
    tfds = _import_tfds()
    examples = tfds.load(name, split="test", as_supervised=True).take(max_images or -1)
    return Images(*map(np.stack, zip(*tfds.as_numpy(examples), strict=True)))


def _read_tfds(name: str, max_images: int | None) -> tuple[list[list[Example]], list[str]]:
    tfds = _import_tfds()
    if name.split("/")[0].split(":")[0] not in tfds.list_builders(with_community_datasets=False):
        raise SystemExit(
            f"'{name}' is not a directory, an .npz file or a tensorflow-datasets name."
        )
    datasets, info = tfds.load(name, as_supervised=True, with_info=True)
    held_out = [split for split in ("validation", "test") if split in datasets]
    splits = [
        list(tfds.as_numpy(datasets[key].take(max_images or -1)))
        for key in ("train", *held_out[:1])
    ]
    return splits, info.features[info.supervised_keys[1]].names


def _decode_image(source: Path | np.ndarray, image_size: int, mode: str) -> np.ndarray:
    if isinstance(source, np.ndarray):
        image = Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    else:
        try:
            with Image.open(source) as image_file:
                image = ImageOps.exif_transpose(image_file)
        except OSError as error:
            raise SystemExit(f"'{source}' can't be read as an image: {error}") from error
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white.
        raise SystemExit(f"'{source}' must have 8 bits a channel, but its mode is {image.mode}.")
    resized = (
        image.convert("RGBA")
        .convert(mode)
        .resize((image_size, image_size), Image.Resampling.BILINEAR)
    )
    return np.atleast_3d(resized)
