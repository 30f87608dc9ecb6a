"""``tvfs ckpt``."""

import click

from tensorvfs.cli.global_options import LazyGroup

_HOMES = {
    "viewing": "ls show",
    "runs": "latest log gc",
    "checking": "verify stats diff",
    "rewriting": "convert edit average cp",
}


@click.group(
    cls=LazyGroup,
    lazy={
        name: f"{__name__}.{module}:{name}"
        for module, names in _HOMES.items()
        for name in names.split()
    },
)
def ckpt() -> None:
    """List, check, compare, convert and edit checkpoints of any format.

    A checkpoint can be a file, a model's folder, or a training folder, which stands for its latest
    checkpoint. For TensorFlow it can also be a prefix or a SavedModel.

    \b
    Examples:
      tvfs ckpt ls s3://bucket/run
      tvfs ckpt verify run/ckpt-7
      tvfs ckpt convert run model.safetensors
    """
