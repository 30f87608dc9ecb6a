"""Port a TensorFlow image classifier's weights to PyTorch. TensorFlow need not be installed.

    python examples/port_to_pytorch.py s3://bucket/run classifier.pt

The checkpoint is one that ``tf.train.Checkpoint(model=model)`` wrote for a ``tf.Module`` with the
layers ``conv``, ``norm`` and ``head``. ``tvfs ckpt ls`` shows the names in your own.
"""

import argparse

import torch
from torch import nn

import tensorvfs.runtime.torch


class Classifier(nn.Module):
    """Takes images as TensorFlow does: batch, 8 rows, 8 columns, 3 channels."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, kernel_size=3, padding="same")
        self.norm = nn.BatchNorm2d(16, eps=1e-3)  # TensorFlow's usual epsilon, not PyTorch's.
        self.head = nn.Linear(8 * 8 * 16, 10)

    def forward(self, images):
        features = self.norm(self.conv(images.permute(0, 3, 1, 2))).relu()
        # The head's weights expect channels last, as TensorFlow flattened them.
        return self.head(features.permute(0, 2, 3, 1).flatten(1))


# PyTorch's name: TensorFlow's name, and the order in which to take its axes.
WEIGHTS = {
    "conv.weight": ("conv/kernel", (3, 2, 0, 1)),
    "conv.bias": ("conv/bias", (0,)),
    "norm.weight": ("norm/gamma", (0,)),
    "norm.bias": ("norm/beta", (0,)),
    "norm.running_mean": ("norm/moving_mean", (0,)),
    "norm.running_var": ("norm/moving_variance", (0,)),
    "head.weight": ("head/kernel", (1, 0)),
    "head.bias": ("head/bias", (0,)),
}


def port(checkpoint):
    """Give the PyTorch model. Only its weights are read, and none of the optimizer's state."""
    keys = {name: f"model/{path}/.ATTRIBUTES/VARIABLE_VALUE" for name, (path, _) in WEIGHTS.items()}
    tensors = tensorvfs.runtime.torch.read(checkpoint, keys.values())
    model = Classifier()
    model.load_state_dict(
        {name: tensors[keys[name]].permute(axes) for name, (_, axes) in WEIGHTS.items()}
    )
    return model.eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", help="a checkpoint or training folder, on any filesystem")
    parser.add_argument("output", help="where to save the state dict, on any filesystem")
    arguments = parser.parse_args()
    state = port(arguments.checkpoint).state_dict()
    with tensorvfs.open(arguments.output, "wb", atomic=True) as file:
        torch.save(state, file)
