"""Exports a model as a SavedModel, TFLite or ONNX file, and verifies the file's outputs."""
