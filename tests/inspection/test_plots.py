"""`summary`, `plot_activations` and `ActivationHistory`."""

import keras
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import keras_repsu as kr
from tests import reference
from tests.utils import (
    ACTIVATIONS,
    assert_close,
    build_layer,
    perturb_weights,
    random_normal,
    to_numpy,
)

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def build_nested_model():
    inner = keras.Sequential([kr.RePSU(name="unit"), kr.GatedPASA(name="gated")], name="inner")
    return keras.Sequential([keras.Input((2,)), inner, keras.layers.Dense(2)])


@pytest.mark.parametrize("cls", ACTIVATIONS)
def test_curves_match_layer_outputs(cls):
    layer, points = build_layer(cls, (None, 3)), np.linspace(-3, 3, 7)
    layer(3 * random_normal((4, 3)), training=True)
    assert_close(layer.curves(points), layer(np.repeat(points[:, None], 3, 1)))


def test_summary_prints_parameter_statistics():
    model, printed = build_nested_model(), []
    mix = next(w for w in model.trainable_weights if w.name == "mix")
    mix.assign(np.array([0.3, -0.4]) / kr.RePSU.PARAMETERS[-1].offset_multiplier)
    kr.summary(model, print_fn=printed.append)
    rows = [line.split() for line in printed[0].splitlines()]
    assert [row[:2] for row in rows[2::4]] == [
        ["inner/unit", "RePSU"],
        ["inner/gated", "GatedPASA"],
    ]
    assert rows[5] == ["mix", "0.500", "0.450", "0.100", "0.800", "0.354"]


def test_plot_draws_curves_over_input_range(tmp_path):
    model, x = perturb_weights(build_nested_model()), 5 + random_normal((70, 2))
    original_weights = model.get_weights()
    figure = kr.plot_activations(model, x)
    unit, _, mixing = figure.axes
    points, median = unit.lines[0].get_data()
    assert points[-1] == pytest.approx(np.percentile(x, 99.9))
    parameters = model.layers[0].layers[0].get_parameters()
    assert_close(median, reference.repsu(points[:, None], **parameters).mean(1))
    assert_close(unit.lines[1].get_ydata(), np.maximum(points, 0))
    pasa, pasa_points = model.layers[0].layers[1], mixing.lines[0].get_xdata()
    pasa_state = pasa.get_parameters() | pasa.get_statistics()
    weights, _ = reference.pasa_parts(pasa_points[:, None], "gated", **pasa_state)
    assert_close(np.transpose([line.get_ydata() for line in mixing.lines]), weights.mean(1))
    np.testing.assert_equal(model.get_weights(), original_weights)
    assert "call" not in vars(model.layers[0].layers[0])
    figure.savefig(tmp_path / "a.png")


def test_plot_supports_subclassed_model_and_mathtext_names():
    class SubclassedModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.unit = kr.PSwish(name="unit")

        def call(self, x):
            return self.unit(x["pixels"] * 100)

    model, sample = SubclassedModel(), {"pixels": random_normal((5, 2))}
    model(sample)
    model.unit.name = r"$\oops$"
    figure = kr.plot_activations(model, sample)
    figure.draw_without_rendering()
    assert figure.axes[0].get_xlim()[1] > 50


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_history_records_and_logs_each_epoch(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    unit = kr.RePSU(name="unit")
    model, recorder = keras.Sequential([unit]), kr.ActivationHistory(tmp_path)
    model.compile("adam", "mse")
    for epochs in (2, 1):
        model.fit(
            random_normal((8, 2)),
            random_normal((8, 2), 1),
            epochs=epochs,
            callbacks=[recorder],
            verbose=0,
        )
    mixes = np.array(recorder.history["unit"]["mix"])
    assert mixes[0].tolist() == [0.5, 0.5]
    assert len(np.unique(mixes[:, 0])) == len(mixes) == 4
    assert_close(mixes[-1], to_numpy(unit.get_parameters()["mix"]), 0)
    assert_close(recorder.plot().axes[0].lines[-1].get_ydata(), mixes.mean(1))
    events = EventAccumulator(str(tmp_path)).Reload().Tensors("unit/mix/max")
    logged = {event.step: make_ndarray(event.tensor_proto) for event in events}
    assert_close(np.array([logged[step] for step in range(4)]), mixes.max(1))


@pytest.mark.parametrize("function", [kr.summary, kr.plot_activations])
def test_missing_layers_and_unmatched_where_raise(function):
    with pytest.raises(ValueError, match="must contain a built keras_repsu layer"):
        function(keras.Sequential([keras.Input((2,)), keras.layers.ReLU()]))
    with pytest.raises(ValueError, match="`where` must match"):
        function(build_nested_model(), where="typo")
