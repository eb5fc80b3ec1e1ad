"""The released positional order and default of every constructor argument."""

import inspect

import pytest

import keras_repsu as kr

CHANNEL_DEFAULTS = {"axis": -1, "per_channel": True}
GATE_DEFAULTS = {"threshold": 0.0, "shift": 0.0, "scale": 1.0, "power": 1.0}
GATE_OPTIONS = {"learn": ("threshold", "shift", "scale"), **CHANNEL_DEFAULTS, "max_value": None}
SMOOTH_DEFAULTS = {"sharpness": 1.0, "learn": ("sharpness",), **CHANNEL_DEFAULTS}
PASA_DEFAULTS = {
    "alpha0": 1.0,
    "alpha1": 0.5,
    "kappa": 0.1,
    "temperature": 1.0,
    "tau": 5.0,
    "beta": 1.0,
    "lambda1": 0.5,
    "mu1": 0.0,
    "tau_lin": 2.0,
}
PASA_OPTIONS = {
    "momentum": 0.99,
    "learn": ("alpha0", "alpha1", "kappa", "temperature"),
    **CHANNEL_DEFAULTS,
}
RELEASED_DEFAULTS = {
    kr.RePSU: {
        **GATE_DEFAULTS,
        "mix": 0.5,
        **GATE_OPTIONS,
        "learn": ("threshold", "shift", "scale", "mix"),
    },
    kr.RePSKU: {**GATE_DEFAULTS, "shift": 0.5, "scale": 0.25, **GATE_OPTIONS},
    kr.RePSHU: GATE_DEFAULTS | GATE_OPTIONS,
    kr.PSwish: SMOOTH_DEFAULTS,
    kr.PMish: SMOOTH_DEFAULTS,
    kr.BayesianPASA: {**PASA_DEFAULTS, "lambda3": 0.1, **PASA_OPTIONS},
    kr.GatedPASA: {**PASA_DEFAULTS, "lambda3": 0.1, **PASA_OPTIONS},
    kr.PASA: PASA_DEFAULTS | PASA_OPTIONS,
    kr.BayesianRLayerNorm: {
        "sensitivity": 0.01,
        "epsilon": 1e-5,
        "axis": -1,
        "gamma": 1.0,
        "beta": 0.0,
        "learn": ("gamma", "beta", "sensitivity"),
    },
}


@pytest.mark.parametrize("cls", RELEASED_DEFAULTS)
def test_signature_begins_with_released_arguments(cls):
    expected = list(RELEASED_DEFAULTS[cls].items())
    actual = [(p.name, p.default) for p in inspect.signature(cls).parameters.values()]
    assert actual[: len(expected)] == expected


@pytest.mark.parametrize("cls", RELEASED_DEFAULTS)
def test_default_config_has_released_values(cls):
    config = cls().get_config()
    config["learn"] = tuple(config["learn"])
    expected = {"per_channel": True, "regularizer": None, "fused": True} | RELEASED_DEFAULTS[cls]
    assert {name: config[name] for name in expected} == expected


@pytest.mark.parametrize("cls", RELEASED_DEFAULTS)
def test_positional_arguments_bind_in_released_order(cls):
    names = list(RELEASED_DEFAULTS[cls])
    non_numeric_values = {"learn": names[:1], "axis": 1, "per_channel": False}
    expected = {
        name: non_numeric_values.get(name, (index + 1) / 16) for index, name in enumerate(names)
    }
    config = cls(*expected.values()).get_config()
    assert {name: config[name] for name in names} == expected
