"""A user's own activation: `LearnableActivation` and `Parameter`."""

import inspect

import keras
import numpy as np
import pytest

import keras_repsu as kr
from examples import custom_activation
from examples.custom_activation import Snake
from tests.paths import require_path
from tests.utils import (
    assert_close,
    backpropagate,
    build_layer,
    random_normal,
    require_backend,
    to_numpy,
)

X, UPSTREAM = random_normal((6, 5, 3)), random_normal((6, 5, 3), 1)


def define_layer(function, *parameters):
    members = {"PARAMETERS": parameters, "compute_activation": staticmethod(function)}
    return type("Custom", (kr.LearnableActivation,), members)


def compute_snake(x, frequency):
    return x + np.sin(frequency * np.float64(x)) ** 2 / frequency


def test_constructor_is_derived():
    assert str(inspect.signature(Snake)) == (
        "(frequency=1.0, learn=('frequency',), axis=-1, per_channel=True, *, regularizer=None, "
        "fused=True, **kwargs)"
    )
    assert_close(Snake([1, 2, 3, 4, 5], axis=1)(X), compute_snake(X, np.arange(1, 6)[:, None]))
    with pytest.raises(ValueError, match=r"`frequency` must be positive.*frequency=0"):
        Snake(frequency=0)


@pytest.mark.parametrize("path", ["compiled", "portable"])
def test_gradients_equal_closed_form(path):
    with require_path(path):
        _, gradients = backpropagate(Snake(frequency=2.0), X, UPSTREAM)
    x = np.float64(X)
    assert_close(gradients["x"], UPSTREAM * (1 + np.sin(4 * x)))
    # The weight is the logarithm of the frequency, at first.
    terms = UPSTREAM * (x * np.sin(4 * x) - np.sin(2 * x) ** 2 / 2)
    assert_close(gradients["frequency"], terms.sum((0, 1)))


def test_saves_and_reloads(tmp_path):
    layer = build_layer(Snake, X.shape, frequency=2.0, regularizer="l2")
    keras.Sequential([keras.Input(X.shape[1:]), layer]).save(tmp_path / "a.keras")
    (loaded,) = keras.saving.load_model(tmp_path / "a.keras").layers
    assert loaded.get_config() == layer.get_config()
    assert_close(loaded(X), compute_snake(X, layer.get_parameters()["frequency"]))


@pytest.mark.filterwarnings("ignore::UserWarning")  # The fit is regularized, so it is inexact.
def test_replacement_fits_the_parameters_and_plots():
    leaky = define_layer(
        lambda ops, x, slope: ops.where(x < 0, slope * x, x), kr.Parameter("slope")
    )
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.LeakyReLU(0.3), keras.layers.Dense(2)]
    )
    replaced = kr.replace_activations(model, leaky)
    assert_close(replaced.layers[0].get_parameters()["slope"], np.full(3, 0.3), 1e-3)
    (axes,) = kr.plot_activations(replaced).axes
    points, values = axes.lines[0].get_data()
    assert_close(values, np.maximum(points, 0.3 * points), 1e-3)


@pytest.mark.parametrize(
    "suffix",
    [
        pytest.param(".tflite", marks=require_backend("jax", "tensorflow")),
        pytest.param(".onnx", marks=require_backend("torch")),
    ],
)
def test_export_uses_exact_ops_for_a_custom_formula(suffix, tmp_path):
    """The built-in layers' TFLite equivalent of `reciprocal` is NaN for a negative input."""

    def compute_activation(ops, x, frequency):
        return Snake.compute_activation(ops, x, frequency) + ops.reciprocal(-1 - ops.softplus(x))

    layer = build_layer(define_layer(compute_activation, *Snake.PARAMETERS), X.shape)
    model = keras.Sequential([keras.Input(X.shape[1:]), layer])
    assert kr.export(model, tmp_path / f"a{suffix}", 50 * X).max_error < 1e-4


# Each case has a formula, the same function in NumPy, and the fastest path that supports it.
FORMULAS = {
    "powers": (
        lambda ops, x, a: x**2 * a**-0.5 + 2**x,
        lambda x, a: x**2 * a**-0.5 + 2**x,
        "compiled",
    ),
    "boolean factor": (
        lambda ops, x, a: a * x * (x > 0) + np.float32(2) * ((x > 0) + (x > 1)),
        lambda x, a: a * x * (x > 0) + 2.0 * (x > 0) + 2.0 * (x > 1),
        "kernel",
    ),
    "casts": (
        lambda ops, x, a: (
            ops.cast((x > 0) & ~(x > a), x.dtype) * a * x + ops.cast(x > 0, "float32")
        ),
        lambda x, a: (x > 0) * (x <= a) * a * x + (x > 0),
        "kernel",
    ),
    "parameter as condition": (
        lambda ops, x, a: ops.where(a > 1.5, x, -x) * a * ops.where(x > 0, 1, 2),
        lambda x, a: np.where(a > 1.5, x, -x) * a * np.where(x > 0, 1, 2),
        "kernel",
    ),
    "parameter as option": (
        lambda ops, x, a: ops.clip(x, -a, a) + ops.leaky_relu(x, a),
        lambda x, a: np.clip(x, -a, a) + np.where(x < 0, a * x, x),
        "kernel",
    ),
    "small values": (
        lambda ops, x, a: ops.log(ops.softplus(x - 20 * a)) + 1e4 * ops.expm1(1e-4 * x),
        lambda x, a: np.log(np.logaddexp(0, x - 20 * a)) + 1e4 * np.expm1(1e-4 * x),
        "kernel",
    ),
    "identity": (lambda ops, x, a: x, lambda x, a: x + 0 * a, "kernel"),
    "no input": (lambda ops, x, a: 2 * a, lambda x, a: 2 * a + 0 * x, "kernel"),
    "reduction": (
        lambda ops, x, a: a * (x - ops.mean(x)),
        lambda x, a: a * (x - x.mean()),
        "portable",
    ),
    "array": (
        lambda ops, x, a: ops.multiply(x * a, np.float32([1, 2, 3])),
        lambda x, a: x * a * [1, 2, 3],
        "portable",
    ),
    "dtype": (
        lambda ops, x, a: x * a * (2 if "float32" in str(x.dtype) else 3),
        lambda x, a: x * a * 2,
        "portable",
    ),
}


@pytest.mark.parametrize("case", FORMULAS)
def test_formula_equals_reference_on_every_path(case):
    function, reference, fastest_path = FORMULAS[case]
    a, x = np.array([0.5, 1.0, 2.0]), np.float64(X)
    cls = define_layer(function, kr.Parameter("a"))
    model = keras.Sequential([keras.Input(X.shape[1:]), cls(a)])
    assert_close(model.predict(X, verbose=0), reference(x, a))

    direction = np.float64(random_normal(X.shape, 2))
    x_terms = UPSTREAM * (reference(x + 1e-6 * direction, a) - reference(x - 1e-6 * direction, a))
    a_terms = UPSTREAM * (reference(x, a + 1e-6) - reference(x, a - 1e-6))
    # A backend's own differentiation gives no gradient for an unused argument.
    for path in ["kernel"] if case in ("identity", "no input") else ["kernel", "portable"]:
        with kr.force_path(path), kr.record_paths() as records:
            y, gradients = backpropagate(cls(a), X, UPSTREAM)
        # Small inputs are interpreted instead of compiled.
        recorded_path = records[0].path.replace("interpreted", "compiled")
        assert recorded_path == (fastest_path if path == "kernel" else path)
        assert_close(y, reference(x, a))
        assert (gradients["x"] * direction).sum() == pytest.approx(x_terms.sum() / 2e-6, abs=1e-4)
        assert_close(gradients["a"], a_terms.sum((0, 1)) / 2e-6, 2e-5)


def test_parameter_at_a_tie_of_maximum_has_a_gradient():
    layer = define_layer(lambda ops, x, a: ops.maximum(x, a * x), kr.Parameter("a", 1.0))()
    with require_path("kernel"):
        _, gradients = backpropagate(layer, X, UPSTREAM)
    assert_close(gradients["a"], (UPSTREAM * X / 2).sum((0, 1)))
    assert_close(gradients["x"], UPSTREAM)


def test_limits_clip_the_parameter():
    cls = define_layer(lambda ops, x, a: a * x, kr.Parameter("a", 0.5, limits=(0.0, 1.0)))
    layer = cls()
    layer.build(X.shape)
    layer.trainable_weights[0].assign([-1.0, 0.25, 1.0])
    assert layer.get_parameters()["a"].tolist() == [0, 0.75, 1]
    assert_close(layer(X), X * np.array([0, 0.75, 1]))


def test_layer_without_parameters():
    layer = define_layer(lambda ops, x: ops.tanh(x))()
    y, gradients = backpropagate(layer, X, UPSTREAM)
    assert_close(gradients["x"], UPSTREAM * (1 - to_numpy(y) ** 2))
    assert_close(layer.curves([0.5]), np.tanh([[0.5]]))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: kr.Parameter("two words"), "`name` must be a Python identifier"),
        (lambda: kr.Parameter("a", is_positive=1), "`is_positive` must be True or False"),
        (lambda: kr.Parameter("a", limits=(1, 0)), r"`limits` must be `\(low, high\)`"),
        (lambda: kr.Parameter("a", max_scale_factor=1), "`max_scale_factor` must be"),
        (lambda: define_layer(abs, kr.Parameter("axis")), "not among.*Received: 'axis'"),
        (lambda: define_layer(abs, kr.Parameter("a"), kr.Parameter("a_start")), "must be unique"),
        (lambda: type("A", (Snake,), {"PARAMETERS": kr.Parameter("a")}), "trailing comma"),
        (lambda: define_layer(abs, kr.Parameter("a", is_positive=True))(), "`a` must be positive"),
        (lambda: kr.LearnableActivation()(X), r"must define.*compute_activation\(ops, x\)"),
        (
            lambda: define_layer(lambda self, ops, x, a: x, kr.Parameter("a"))()(X),
            r"static method `compute_activation\(ops, x, a\)`.*\(self, ops, x, a\)",
        ),
        (
            lambda: type("A", (kr.RePSU,), {"compute_activation": Snake.compute_activation})()(X),
            "must derive from `LearnableActivation`",
        ),
        (lambda: define_layer(lambda ops, x: ops.sine(x))()(X), "sine"),
    ],
)
def test_invalid_definition_raises(create, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        create()


def test_example_beats_relu_and_reloads(tmp_path, capsys):
    custom_activation.main(["--output-directory", str(tmp_path)])
    lines = [line for line in capsys.readouterr().out.splitlines() if "squared error" in line]
    relu_error, snake_error, reloaded_error = (float(line.split()[-1]) for line in lines)
    assert reloaded_error == snake_error < relu_error / 2
