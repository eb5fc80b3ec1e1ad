"""The Bayesian PASA paper's four corruptions, of images in [0, 1]. They are not CIFAR-10-C."""

import numpy as np
from scipy.ndimage import gaussian_filter

from examples.common.data import Images

CORRUPTIONS = ("gaussian", "shot", "blur", "contrast")


def corrupt_images(images: np.ndarray, kind: str, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    match kind:
        case "gaussian":
            corrupted = images + rng.normal(0, 0.3, images.shape)
        case "shot":
            is_replaced = rng.random(images.shape) < 0.15
            corrupted = np.where(is_replaced, rng.integers(2, size=images.shape), images)
        case "blur":
            corrupted = gaussian_filter(images, 1.5, axes=(1, 2))
        case "contrast":
            corrupted = (images + images.mean((1, 2, 3), keepdims=True)) / 2
        case _:
            raise ValueError(f"`kind` must be one of {CORRUPTIONS}. Received: {kind!r}")
    return np.float32(corrupted.clip(0, 1))


def build_corruption_mixture(images: Images, seed: int) -> Images:
    """The first quarter of 8-bit `images` under each corruption, as in the author's notebook.

    An image's four versions are adjacent, so that a validation split shares none with training.
    """
    pixels, labels = images.select_range(0, max(len(images.labels) // len(CORRUPTIONS), 1))
    versions = np.stack([corrupt_images(pixels / 255, kind, seed) for kind in CORRUPTIONS], axis=1)
    return Images(versions.reshape(-1, *pixels.shape[1:]), labels.repeat(len(CORRUPTIONS)))
