"""Runs a network that TensorFlow trained to multiply, with numpy and no TensorFlow."""

from pathlib import Path

import numpy as np

import tensorvfs as tv

with tv.load_checkpoint(Path(__file__).with_name("checkpoint")) as checkpoint:
    names = checkpoint.object_graph.variable_names
    weights = {names[key]: array for key, array in checkpoint.read().items()}

hidden = np.tanh([0.5, -0.8] @ weights["hidden/kernel"] + weights["hidden/bias"])
(product,) = hidden @ weights["output/kernel"] + weights["output/bias"]
print(f"The network says that 0.5 x -0.8 = {product:.2f}")
