"""The ensemble that predicts, its review rule, and the model directory that stores it."""

MODEL_FILE = "model.json"  # defined here so that a model can be located without importing torch
