"""Writes api.md from the docstrings, and draws curves.png: `python -m docs.generate`."""

import inspect
import re
import textwrap
from pathlib import Path

import keras
import numpy as np

import keras_repsu as kr
from keras_repsu._export.verification import ExportReport
from keras_repsu._inspection.figures import create_subplots
from keras_repsu._transforms.activation_search import Site
from keras_repsu.layers.activation import LearnableActivation
from keras_repsu.layers.base import LearnableLayer

DOCS_DIRECTORY = Path(__file__).parent
METHODS = (
    *(LearnableLayer.get_parameters, LearnableLayer.set_parameters, LearnableActivation.curves),
    *(kr.GatedPASA.mixing_weights, kr.GatedPASA.mixing_curves, kr.GatedPASA.get_statistics),
    *(kr.BayesianRLayerNorm.precision, kr.ActivationHistory.plot),
    *(kr.ActivationComparison.load, kr.ActivationComparison.plot),
    kr.ActivationComparison.save_report,
)
EXTENSION_NAMES = ("LearnableActivation", "Parameter")
# Sections list these first, and then any other export in alphabetical order.
_PREFERRED_ORDER = (
    *("RePSU", "RePSKU", "RePSHU", "PSwish", "PMish"),
    *("BayesianPASA", "PASA", "GatedPASA", "BayesianRLayerNorm"),
    *("find_activations", "replace_activations", "train_only_activations"),
    *("summary", "plot_activations", "ActivationHistory", "uncertainty_model", "export"),
    *EXTENSION_NAMES,
)
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.MULTILINE)


def _format_section(section: re.Match) -> str:
    body = re.sub(r"^([*\w]+): ", r"- `\1`: ", textwrap.dedent(section[2]), flags=re.MULTILINE)
    return f"**{section[1]}**\n\n{body}"


def format_entry(name: str, obj: object, include_signature: bool = True) -> str:
    text = f"### {name}\n\n"
    if include_signature:
        # PASA forwards its arguments to its base class.
        parameters = inspect.signature(kr.BayesianPASA if obj is kr.PASA else obj).parameters
        omitted_names = ("self", "lambda3") if obj is kr.PASA else ("self",)
        arguments = (
            str(parameter.replace(annotation=parameter.empty))
            for parameter in parameters.values()
            if parameter.name not in omitted_names
        )
        text += textwrap.fill(f"`{name}({', '.join(arguments)})`", 100) + "\n\n"
    return text + _SECTION.sub(_format_section, inspect.getdoc(obj)) + "\n"


def _get_sort_key(name: str) -> tuple[int, str]:
    index = _PREFERRED_ORDER.index(name) if name in _PREFERRED_ORDER else len(_PREFERRED_ORDER)
    return index, name


def _get_section_title(name: str, obj: object) -> str:
    if name in EXTENSION_NAMES:
        return "Custom activations"
    return "Layers" if inspect.isclass(obj) and issubclass(obj, keras.Layer) else "Tools"


def _get_method_title(method: object) -> str:
    """Includes the class unless it is a layer, since two classes have a `plot`."""
    class_name = method.__qualname__.partition(".")[0]
    is_qualified = class_name in kr.__all__ and not issubclass(
        getattr(kr, class_name), LearnableLayer
    )
    return method.__qualname__ if is_qualified else method.__name__


def format_api_page() -> str:
    sections: dict[str, list[str]] = {"Layers": [], "Tools": [], "Custom activations": []}
    for name in sorted(kr.__all__, key=_get_sort_key):
        if not inspect.ismodule(obj := getattr(kr, name)):
            sections[_get_section_title(name, obj)].append(format_entry(name, obj))
    parts = [
        "# API reference\n\nBuilt from the docstrings. Import every name from `keras_repsu`.\n",
        *("\n".join([f"## {title}\n", *entries]) for title, entries in sections.items()),
        "## Methods\n",
        *(format_entry(_get_method_title(method), method) for method in METHODS),
        "## Results\n",
        *(format_entry(cls.__name__, cls, include_signature=False) for cls in (Site, ExportReport)),
        "## Functional API\n",
        *(format_entry(f"ops.{name}", getattr(kr.ops, name)) for name in kr.ops.__all__),
    ]
    return "\n".join(parts)


def plot_curves() -> None:
    groups = {
        "RePSU": {f"mix={mix}": kr.RePSU(mix=mix) for mix in (0, 0.5, 1)},
        "RePSU(mix=0.1, ...)": {
            f"{name}={value}": kr.RePSU(mix=0.1, **{name: value})
            for name, value in (("threshold", -1), ("shift", 2), ("scale", 0.2))
        },
        "PSwish and PMish": {
            f"{cls.__name__}({sharpness})": cls(sharpness)
            for cls in (kr.PSwish, kr.PMish)
            for sharpness in (1, 0.5)
        },
        "The PASA family": {
            cls.__name__: cls() for cls in (kr.GatedPASA, kr.BayesianPASA, kr.PASA)
        },
    }
    x = np.linspace(-3, 3, 601, dtype="float32")
    figure, axes = create_subplots(list(groups))
    for subplot, layers in zip(axes, groups.values(), strict=True):
        for label, layer in layers.items():
            layer.build((None, 1))
            subplot.plot(x, layer.curves(x), label=label)
        subplot.plot(x, np.maximum(x, 0), "k:", lw=1, label="ReLU")
        subplot.legend(frameon=False, fontsize="small")
    figure.savefig(DOCS_DIRECTORY / "curves.png", dpi=80)


if __name__ == "__main__":
    (DOCS_DIRECTORY / "api.md").write_text(format_api_page(), "utf-8")
    plot_curves()
