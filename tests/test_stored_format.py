"""Files of each released format load completely. Never regenerate those files."""

from pathlib import Path

import keras
import numpy as np
import pytest

from tests.fixtures import models
from tests.utils import assert_close

FORMAT_1 = Path(__file__).parent / "fixtures/format_1"


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.parametrize(
    ("stem", "build_model", "expected_file"),
    [
        ("model", models.build_every_layer_model, "expected.npz"),
        ("uncertainty", models.build_uncertainty_model, "uncertainty_expected.npz"),
        ("dense_activation", models.build_dense_activation_model, "dense_activation_expected.npz"),
        ("adaptive", models.build_adaptive_model, "adaptive_expected.npz"),
    ],
    ids=["every_layer", "uncertainty", "dense_activation", "adaptive"],
)
def test_format_1_reproduces_outputs(stem, build_model, expected_file, suffix):
    if suffix == ".keras":
        model = keras.saving.load_model(FORMAT_1 / f"{stem}{suffix}")
    else:
        model = build_model()
        model.load_weights(FORMAT_1 / f"{stem}{suffix}")
    with np.load(FORMAT_1 / expected_file) as expected:
        outputs = model(expected["x"])
        assert {"x", *outputs} == set(expected)
        for name, y in outputs.items():
            assert_close(y, expected[name], name=name)
