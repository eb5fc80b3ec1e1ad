"""One model of each family in Keras Applications, with random weights."""

import warnings

import keras
import numpy as np
import pytest

import keras_repsu as kr
from tests.utils import (
    calibrate_batch_norm,
    flatten_layers,
    random_normal,
    require_backend,
    to_numpy,
)

# The counts of replaceable sites and of unsupported sites.
DEFAULT_CASES = {
    "ResNet50": (49, 0),
    "MobileNetV2": (35, 0),
    "VGG16": (15, 0),
    "EfficientNetB0": (49, 0),
    "MobileNetV3Small": (14, 19),
}
SLOW_CASES = {
    "ConvNeXtTiny": (0, 18),
    "DenseNet121": (121, 0),
    "EfficientNetV2B0": (55, 0),
    "InceptionResNetV2": (243, 0),
    "InceptionV3": (94, 0),
    "MobileNet": (27, 0),
    "MobileNetV3Large": (19, 21),
    "NASNetMobile": (192, 0),
    "ResNet50V2": (49, 0),
    "Xception": (35, 0),
}


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *(pytest.param(*case, marks=require_backend("torch")) for case in DEFAULT_CASES.items()),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (DEFAULT_CASES | SLOW_CASES).items()
        ),
    ],
)
def test_replacement_preserves_outputs(name, counts):
    replaceable_count, unsupported_count = counts
    # Batch norm over fewer elements would amplify rounding errors.
    image_size = 75 if "ception" in name else 64
    original = getattr(keras.applications, name)(
        weights=None, input_shape=(image_size, image_size, 3), classes=7
    )
    sites, x = (
        kr.find_activations(original),
        127 + 60 * random_normal((16, image_size, image_size, 3)),
    )
    assert sum(site.replaceable for site in sites) == replaceable_count
    assert sum(site.is_unsupported for site in sites) == unsupported_count
    assert sites[-1].activation == "softmax"
    if not replaceable_count:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            adapted = kr.replace_activations(original, kr.PSwish)
        assert "outputs have changed" in str(caught[-1].message)
        assert (
            sum(isinstance(layer, kr.PSwish) for layer in flatten_layers(adapted))
            == unsupported_count
        )
        return

    calibrate_batch_norm(original, x)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        adapted = kr.replace_activations(original)
    assert len(caught) == bool(unsupported_count)
    learnable_layers = [
        layer for layer in flatten_layers(adapted) if isinstance(layer, kr.RePSU | kr.PSwish)
    ]
    assert len(learnable_layers) == replaceable_count
    expected = to_numpy(original(x))
    assert expected.std(0).max() > 1e-4  # The output depends on the input.
    np.testing.assert_allclose(to_numpy(adapted(x)), expected, atol=expected.std(0).max() / 1000)
