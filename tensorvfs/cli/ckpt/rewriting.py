"""``tvfs ckpt convert``, ``edit``, ``average`` and ``cp``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click

from tensorvfs.base.text import counted, human_size, printable
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.cli.arguments import URI, json_option
from tensorvfs.cli.ckpt.shared import job, job_options, print_result, together
from tensorvfs.cli.output import byte_progress, print_error, print_json
from tensorvfs.filesystem_api.options import parse_size

_output_options = together(
    click.option(
        "--max-shard-size",
        type=parse_size,
        metavar="SIZE",
        help="Split the output into shards of this size, such as 500MB or 2GiB. Not for npz.",
    ),
    click.option(
        "--skip-unsupported",
        is_flag=True,
        help="Leave out the tensors that the format cannot hold.",
    ),
    click.option("--overwrite", is_flag=True, help="Replace an existing target, atomically."),
    click.option("--dry-run", is_flag=True, help="Show the plan, and write nothing."),
    job_options,
)
_conversion_options = together(
    click.argument("source", type=URI),
    click.argument("target", type=URI),
    click.option("--dtype", help="Cast floats to this type, such as float16 or bfloat16."),
    click.option(
        "--keep-dtype", multiple=True, metavar="PATTERN", help="Do not cast these tensors."
    ),
    click.option(
        "--allow-overflow", is_flag=True, help="Cast even values too large or small for the type."
    ),
    click.option(
        "--format",
        metavar="NAME",
        help="Write tensorflow, safetensors, npz or a plugin's format, whatever TARGET's suffix.",
    ),
)


@click.command()
@_conversion_options
@_output_options
def convert(**arguments: Any) -> None:
    """Convert a checkpoint to safetensors, npz or TensorFlow's V2 format.

    TARGET is a .safetensors file, an .npz file, or the prefix of a V2 checkpoint. If it ends in a
    slash, it becomes a Hugging Face folder, with the source's config and tokenizer.

    \b
    Examples:
      tvfs ckpt convert run model.safetensors --dtype bfloat16
      tvfs ckpt convert run hub/model.safetensors --max-shard-size 5GB
      tvfs ckpt convert weights.npz s3://bucket/imported/model
    """
    _run(tools.convert, **arguments)


@click.command()
@_conversion_options
@click.option(
    "--rename",
    nargs=2,
    multiple=True,
    metavar="REGEX NEW",
    help="Replace REGEX with NEW in every name. May be repeated.",
)
@click.option(
    "--mapping",
    type=URI,
    help="Rename by a file with lines such as 'old new' or 'old new (1, 0)', or by CSV or JSON.",
)
@click.option("--drop", multiple=True, metavar="PATTERN", help="Leave these tensors out.")
@click.option("--strip-optimizer", is_flag=True, help="Leave the optimizer's state out.")
@click.option(
    "--num-shards", type=click.IntRange(1), help="Spread the tensors over this many shards."
)
@_output_options
def edit(**arguments: Any) -> None:
    """Write a copy of a checkpoint with tensors renamed, dropped, cast or resharded.

    TARGET is as for convert. Patterns match the old names.

    \b
    Examples:
      tvfs ckpt edit run slim/model --strip-optimizer --dry-run
      tvfs ckpt edit old new --rename '^bert/' 'encoder/' --drop 'cls'
      tvfs ckpt edit run torch.safetensors --mapping names.csv
    """
    _run(tools.edit, **arguments)


@click.command()
@click.argument("sources", type=URI, nargs=-1, required=True)
@click.argument("target", type=URI)
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    help="Take the last N checkpoints of one training folder.",
)
@_output_options
def average(**arguments: Any) -> None:
    """Write the mean of several checkpoints.

    Only floats are averaged. Integers, step counters, lookup tables and the object graph are copied
    from the last checkpoint. NaN and quantized weights are refused.

    \b
    Examples:
      tvfs ckpt average run/ckpt-8 run/ckpt-9 mean/model
      tvfs ckpt average --last 5 run mean/model
    """
    _run(tools.average, **arguments)


@click.command()
@click.argument("source", type=URI)
@click.argument("target", type=URI)
@click.option(
    "--overwrite/--no-clobber",
    " /-n",
    default=True,
    help="Replace a checkpoint at the target (the default), or refuse to.",
)
@json_option
def cp(source: str, target: str, overwrite: bool, as_json: bool) -> None:
    """Copy a whole checkpoint to a prefix or into a folder, on any scheme.

    \b
    Examples:
      tvfs ckpt cp run s3://bucket/best/model
      tvfs ckpt cp gs://bucket/run/ckpt-7 downloads/
    """
    with byte_progress("copy") as report:
        prefix = tools.copy_checkpoint(source, target, overwrite=overwrite, progress=report)
    if as_json:
        print_json({"uri": prefix})
    else:
        click.echo(printable(prefix))


def _run(
    tool: Callable[..., tools.Rewrite], scheduler: str | None, as_json: bool, **arguments: Any
) -> None:
    with job(tool.__name__, scheduler) as running:
        result = tool(**arguments, **running)
    is_dry, saved = arguments["dry_run"], result.bytes_before - result.bytes_after
    by_reason = defaultdict(list)
    for name, reason in result.skipped.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        label = "note" if names == [OBJECT_GRAPH_KEY] else "warning"
        print_error(f"left out {name_list(names)}: {reason}", label)
    if as_json:
        print_result(result, dry_run=is_dry, bytes_saved=saved)
        return
    for source in result.sources if isinstance(result, tools.Average) else ():
        click.echo(printable(f"average {source}"))
    changes = {
        "dropped": [f"drop    {name}" for name in result.dropped],
        "renamed": [f"rename  {old} -> {new}" for old, new in result.renamed.items()],
        "permuted": [f"permute {name} by {axes}" for name, axes in result.permuted.items()],
        "retyped": [f"retype  {name} -> {dtype}" for name, dtype in result.retyped.items()],
    }
    for line in (line for lines in changes.values() for line in lines) if is_dry else ():
        click.echo(printable(line))
    facts = [f"{len(lines):,} {change}" for change, lines in changes.items() if lines]
    facts += [f"with {name_list(result.carried)}"] if result.carried else []
    facts += [counted(result.num_shards, "shard")] if result.num_shards else []
    facts += [f"saves {human_size(saved)} ({saved / result.bytes_before:.0%})"] if saved > 0 else []
    click.echo(
        f"{'would write' if is_dry else 'wrote'} {counted(result.tensors, 'tensor')}, "
        f"{human_size(result.bytes_after)}, to {printable(result.uri)}"
        + (f": {', '.join(facts)}" if facts else "")
    )
