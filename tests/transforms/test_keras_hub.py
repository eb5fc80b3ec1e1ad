"""KerasHub models with random weights. No preset is downloaded."""

import importlib

import keras
import pytest

import keras_repsu as kr
from tests.utils import assert_close, calibrate_batch_norm, random_normal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
IMAGES = random_normal((4, 32, 32, 3))


@pytest.fixture(scope="module")
def keras_hub():
    return importlib.import_module("keras_hub")


def build_resnet(keras_hub):
    stacks = ([64], [3], [64, 16], [1, 1], [1, 2], "basic_block")
    return calibrate_batch_norm(keras_hub.models.ResNetBackbone(*stacks), IMAGES)


def test_backbone_preserves_pyramid_outputs(keras_hub):
    original = build_resnet(keras_hub)
    adapted = kr.replace_activations(original)
    assert sum(isinstance(layer, kr.RePSU) for layer in adapted.layers) == 4
    assert list(adapted.pyramid_outputs) == ["P2", "P3"]
    for level in adapted.pyramid_outputs:
        expected, actual = (
            keras.Model(model.input, model.pyramid_outputs[level])(IMAGES)
            for model in (original, adapted)
        )
        assert_close(actual, expected)


def test_task_raises_but_its_graph_is_supported(keras_hub):
    task = keras_hub.models.ResNetImageClassifier(build_resnet(keras_hub), num_classes=3)
    with pytest.raises(ValueError, match="Pass its backbone"):
        kr.replace_activations(task)
    adapted = kr.replace_activations(keras.Model(task.input, task.output))
    backbone = adapted.get_layer(task.backbone.name)
    # One more than in the backbone alone, where the last ReLU is an output.
    assert sum(isinstance(layer, kr.RePSU) for layer in backbone.layers) == 5
    assert_close(adapted(IMAGES), task(IMAGES))


def test_transformer_block_is_reported_as_opaque(keras_hub):
    bert = keras_hub.models.BertBackbone(
        20, num_layers=1, num_heads=2, hidden_dim=8, intermediate_dim=8
    )
    opaque_names = [site.name for site in kr.find_activations(bert) if site.kind == "hidden"]
    assert "transformer_layer_0" in opaque_names
