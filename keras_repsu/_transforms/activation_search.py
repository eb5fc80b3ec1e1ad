"""Lists a model's activation sites, and selects the replacement for each."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from keras_repsu._compat import keras_graph
from keras_repsu._formatting import format_table
from keras_repsu._name_matching import NamePatterns, is_exact_match, select_paths, to_list
from keras_repsu._transforms import curve_fitting, fixed_activations
from keras_repsu._transforms.dataflow import Dataflow
from keras_repsu._types import Shape
from keras_repsu.layers.activation import LearnableActivation

# Values of `Site.reason`.
_GATE = "a gate"
_OUTPUT = "an output of the model"
_NO_EQUIVALENT = "no layer equals it; pass `layer=`"
_UNSELECTED = "not selected"


@dataclass(frozen=True)
class Site:
    """One call of an activation, or of an opaque layer that may contain activations.

    Attributes:
        index: Its index in the list, which is in topological order.
        path: The layer's name, prefixed with the names of the enclosing nested models.
        activation: Such as `"silu"` or `"relu(max_value=6)"`; `"?"` if it cannot be inspected.
        kind: `"layer"`, `"fused"` (into a conv or dense layer), `"op"` or `"hidden"` (opaque).
        shape: The shape of its output.
        axis: The channel axis.
        reason: Why it is skipped, or `None` if it is replaced.
        replacement: The class name of the replacement layer.
        gap: The maximum absolute error of the replacement's initial function on [-4, 4].
    """

    index: int
    path: str
    activation: str
    kind: str
    shape: Shape
    axis: int
    reason: str | None
    call: keras_graph.Call = field(repr=False, compare=False)
    fitted_layer: curve_fitting.Replacement | None = field(default=None, repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def replaceable(self) -> bool:
        return self.reason is None

    @property
    def replacement(self) -> str | None:
        return self.fitted_layer.layer_class.__name__ if self.fitted_layer else None

    @property
    def gap(self) -> float | None:
        return self.fitted_layer.max_abs_error if self.fitted_layer else None

    @property
    def is_unsupported(self) -> bool:
        """Whether the site is selected, but skipped because it is opaque or has no equivalent."""
        return self.reason == _NO_EQUIVALENT or (
            self.kind == "hidden" and self.reason != _UNSELECTED
        )


SiteSelector = NamePatterns | Callable[[Site], bool] | None


class SiteList(list[Site]):
    """A list of sites that prints as a table."""

    def __repr__(self) -> str:
        def format_replacement(site: Site) -> str:
            if site.reason:
                return f"stays: {site.reason}"
            return f"{site.replacement}" + (f", gap {site.gap:.2g}" if site.gap else "")

        rows = [
            (site.path, site.activation, site.kind, str(site.shape), format_replacement(site))
            for site in self
        ]
        return format_table(("site", "activation", "kind", "shape", "becomes"), rows)


def find_activations(model: keras.Model, layer: Any = None, where: SiteSelector = None) -> SiteList:
    """The dry run of `replace_activations`, with the same arguments. It does not modify `model`.

    Returns:
        A list with a `Site` for each call of an activation, at any depth. It prints as a table.
    """
    keras_graph.validate_graph(model)
    template = None if layer is None else curve_fitting.create_template(layer)
    dataflow, sites = Dataflow(model), SiteList()
    for path, call in dataflow.calls:
        if description := _describe_site(call, dataflow, template is not None):
            label, kind, reason = description
            y = call.outputs[0]
            shape, axis = tuple(y.shape), dataflow.get_channel_axis(y)
            sites.append(Site(len(sites), path, label, kind, shape, axis, reason, call))

    if where is None:
        selected = list(sites)
    elif callable(where):
        selected = [site for site in sites if where(site)]
    else:
        paths = select_paths([site.path for site in sites], where, "where")
        selected = [site for site in sites if site.path in paths]

    fit_replacement = functools.cache(
        functools.partial(curve_fitting.fit_replacement, template=template)
    )
    resolved_sites = SiteList(replace(site, reason=_get_unselected_reason(site)) for site in sites)
    for site in selected:
        is_selected_by_name = any(is_exact_match(site.path, pattern) for pattern in to_list(where))
        if site.replaceable or (is_selected_by_name and site.reason in (_GATE, _OUTPUT)):
            activation = fixed_activations.identify_activation(site.call.op)
            assert activation
            if template or curve_fitting.has_equivalent_layer(activation):
                site = replace(site, reason=None, fitted_layer=fit_replacement(activation))
            else:
                site = replace(site, reason=_NO_EQUIVALENT)
        resolved_sites[site.index] = site
    return resolved_sites


def _get_unselected_reason(site: Site) -> str:
    return _UNSELECTED if site.replaceable or site.is_unsupported else str(site.reason)


def _describe_site(
    call: keras_graph.Call, dataflow: Dataflow, has_template: bool
) -> tuple[str, str, Any] | None:
    """Returns the activation's label, the kind and the skip reason, or `None` if not a site."""
    op, y = call.op, call.outputs[0]
    kind = "layer" if isinstance(op, keras.Layer) else "op"
    activation_op = op
    if fixed_activations.has_fused_activation(op):
        kind, activation_op = "fused", op.activation
    if isinstance(activation_op, LearnableActivation | keras.layers.PReLU):
        return type(activation_op).__name__, kind, "already learnable"
    if isinstance(op, keras.layers.RNN | keras.layers.Bidirectional):
        return type(op).__name__, kind, "recurrent"
    activation = fixed_activations.identify_activation(op)
    if activation is None:
        reason = fixed_activations.get_opaque_reason(op)
        return ("?", "hidden", reason) if reason else None
    if activation.name == "custom":
        return "?", "hidden", "its custom function cannot be inspected"

    uses = dataflow.get_uses(y)
    reasons = (
        (_OUTPUT, "output" in uses and activation.name in fixed_activations.RECTIFIERS),
        ("not a rectifier", activation.name not in fixed_activations.RECTIFIERS),
        ("not floats with a channel axis", len(y.shape) < 2 or "float" not in y.dtype),
        (_GATE, uses == {"gate"}),
        (_NO_EQUIVALENT, not (has_template or curve_fitting.has_equivalent_layer(activation))),
    )
    return str(activation), kind, next((reason for reason, applies in reasons if applies), None)
