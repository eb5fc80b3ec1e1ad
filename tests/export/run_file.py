"""Runs an exported file without keras_repsu: run_file.py FILE IN.npz OUT.npz"""

import sys

import numpy as np

sys.modules["keras_repsu"] = None
path, input_path, output_path = sys.argv[1:]

if path.endswith(".onnx"):
    import onnx
    import onnxruntime

    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path)

    def run_model(x):
        return session.run(None, {session.get_inputs()[0].name: x})

elif path.endswith(".tflite"):
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(path).get_signature_runner("serving_default")

    def run_model(x):
        (name,) = runner.get_input_details()
        return [y for _, y in sorted(runner(**{name: x}).items())]

else:
    import tensorflow as tf

    loaded = tf.saved_model.load(path)

    def run_model(x):
        return tf.nest.flatten(loaded.serve(x))


with np.load(input_path) as inputs:
    np.savez(output_path, *(np.stack(run_model(x)) for x in inputs.values()))
