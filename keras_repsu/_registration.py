"""The names under which `.keras` files refer to this package's classes and functions."""

import keras

register = keras.saving.register_keras_serializable(package="keras_repsu")
