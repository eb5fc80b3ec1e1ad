"""Pretrained backbones that map pixels in [0, 255] to a feature map."""

import inspect
from argparse import ArgumentParser
from collections.abc import Callable

import keras
import numpy as np

from examples.common.options import parse_positive_int

HELP = (
    "a name in keras.applications; hf://timm/NAME, which needs KerasHub; "
    "or a .keras file that maps pixels from 0 to 255 to a feature map"
)
FeatureSelector = Callable[[keras.Model], keras.KerasTensor]
# The RePSU paper's feature maps. The name of Xception's Add layer depends on build order.
FEATURE_SELECTORS: dict[str, FeatureSelector] = {
    "EfficientNetB0": lambda backbone: backbone.get_layer("top_activation").output,
    "NASNetMobile": lambda backbone: backbone.get_layer("normal_concat_12").output,
    "Xception": lambda backbone: backbone.get_layer("block14_sepconv1").input,
}
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--backbones", nargs="+", default=list(FEATURE_SELECTORS), help=f"backbones; each is {HELP}"
    )
    parser.add_argument(
        "--size",
        dest="image_size",
        type=parse_positive_int,
        default=299,
        help="height and width of the backbones' inputs",
    )
    parser.add_argument(
        "--load-size",
        type=parse_positive_int,
        default=32,
        help="height and width of the images in memory",
    )


def apply_backbone(
    name: str,
    x: keras.KerasTensor,
    pretrained: bool = True,
    select_features: FeatureSelector | None = None,
) -> keras.KerasTensor:
    """Applies a backbone, up to `select_features` if it is one of Keras Applications."""
    if name.endswith(".keras"):
        backbone = keras.saving.load_model(name, compile=False)
        backbone = backbone if pretrained else keras.models.clone_model(backbone, recursive=True)
        backbone.name = f"backbone_{keras.backend.get_uid('backbone')}"  # must be unique
        return backbone(x)
    if name.startswith("hf://timm/"):
        import keras_hub

        x = keras.layers.Normalization(-1, 255 * _IMAGENET_MEAN, (255 * _IMAGENET_STD) ** 2)(x)
        return keras_hub.models.Backbone.from_preset(name, load_weights=pretrained)(x)
    if not inspect.isfunction(application := getattr(keras.applications, name, None)):
        raise SystemExit(f"A backbone must be {HELP}. Received: {name}")
    try:
        weights = "imagenet" if pretrained else None
        backbone = application(include_top=False, weights=weights, input_shape=x.shape[1:])
    except Exception as error:  # Keras raises a bare `Exception` when a download fails.
        raise SystemExit(f"{name} with weights={weights!r} could not be built: {error}") from error
    if select_features:
        backbone = keras.Model(backbone.input, select_features(backbone), name=backbone.name)
    return backbone(inspect.getmodule(application).preprocess_input(x))
