"""Exports a model to ONNX, with a script that runs it without torch or tumorboard."""
