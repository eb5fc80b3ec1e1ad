"""Generalized fractional Brownian fields, synthesized from the RePSU paper's description."""

import numpy as np
from scipy import fft

from examples.common.data import Dataset, Images, check_memory_limit

CLASSES = (1, 2, 3, 4)
_SPLIT_SIZES = (3200, 1600)  # training and test, as in the paper
# In cycles per pixel. With poles over the whole band, CNN-2 does no better than chance.
MAX_POLE_FREQUENCY = 0.05


def synthesize_field(factor_count: int, image_size: int, rng: np.random.Generator) -> np.ndarray:
    """White noise filtered by `factor_count` spectra `|f - pole| ** -(hurst + 1)`."""
    frequencies = np.stack(np.meshgrid(*[fft.fftfreq(image_size)] * 2), axis=-1)
    amplitude = np.ones((image_size, image_size))
    for hurst in rng.random(factor_count):
        distance = np.linalg.norm(
            frequencies - rng.uniform(-MAX_POLE_FREQUENCY, MAX_POLE_FREQUENCY, 2), axis=-1
        )
        # Clamped to one bin, or the bin nearest the pole could dominate the whole field.
        amplitude *= np.maximum(distance, 1 / image_size) ** -(hurst + 1)
    image = fft.ifft2(amplitude * fft.fft2(rng.normal(size=(image_size, image_size)))).real
    return np.uint8(np.round(255 * (image - image.min()) / np.ptp(image)))


def synthesize_dataset(image_size: int, max_images: int | None = None) -> Dataset:
    check_memory_limit(
        sum(len(range(count)[:max_images]) for count in _SPLIT_SIZES) * image_size * image_size
    )
    splits = []
    for seed, count in enumerate(_SPLIT_SIZES):
        rng = np.random.default_rng(seed)
        labels = rng.permutation(count)[:max_images] % len(CLASSES)
        pixels = np.stack([synthesize_field(CLASSES[label], image_size, rng) for label in labels])
        splits.append(Images(pixels[..., None], labels))
    return Dataset(*splits, list(map(str, CLASSES)))
