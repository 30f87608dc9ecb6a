"""``tvfs ckpt ls`` and ``show``."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from tensorvfs.base.text import counted, human_size, printable
from tensorvfs.checkpoint.checkpoint import (
    Checkpoint,
    entries,
    entry,
    format_label,
    listed_metadata,
    load_checkpoint,
    variable_names,
)
from tensorvfs.checkpoint.model.names import DESCRIPTIONS, STRUCTURE_NAME, is_numbered, select
from tensorvfs.cli.arguments import URI, json_option
from tensorvfs.cli.ckpt.shared import plain, selection_options
from tensorvfs.cli.output import print_json, print_table, prints_unicode
from tensorvfs.errors import DataLossError, NotFoundError, UnimplementedError

if TYPE_CHECKING:
    from tensorvfs.checkpoint.tensor import Tensor
    from tensorvfs.checkpoint.tools import Scope

_LARGEST_READ = 16 << 20
_EDGE = 3
_LONGEST_CELL = 60


@click.command()
@click.argument("path", type=URI)
@click.option("--tree", is_flag=True, help="Roll sizes up by scope, optimizer state apart.")
@click.option("--depth", type=click.IntRange(0), help="Show only so many levels; implies --tree.")
@selection_options
@json_option
def ls(path: str, tree: bool, depth: int | None, as_json: bool, **selection: Any) -> None:
    """List a checkpoint's tensors, and a saved state's plain values, reading no weights.

    Where keys only number the variables, as Keras 3's do, their names are read and shown too.

    \b
    Examples:
      tvfs ckpt ls run/ckpt-7
      tvfs ckpt ls --tree --depth 2 gs://bucket/run
      tvfs ckpt ls --include '*/kernel' --json saved_model
    """
    with load_checkpoint(path) as checkpoint:
        if tree or depth is not None:
            _list_tree(checkpoint, depth, as_json, selection)
        else:
            _list_flat(checkpoint, as_json, selection)


def _list_flat(checkpoint: Checkpoint, as_json: bool, selection: dict[str, Any]) -> None:
    everything = entries(checkpoint)
    named = partial(variable_names, checkpoint)
    values: Mapping[str, Any] = {}
    if STRUCTURE_NAME in everything:
        try:
            values = _plain_values(checkpoint)
            if STRUCTURE_NAME not in selection["include"]:
                del everything[STRUCTURE_NAME]
        except (NotFoundError, DataLossError, UnimplementedError) as error:
            warnings.warn(f"the state's plain values cannot be read: {error}", stacklevel=1)
    chosen = select({**everything, **values}, variables=named, **selection)
    tensors = [everything[name] for name in chosen if name in everything]
    values = {name: values[name] for name in chosen if name in values}
    variables = named() if any(map(is_numbered, everything)) else {}
    rows = [_describe(tensor) for tensor in tensors]
    for row in rows if variables else ():
        row["variable_name"] = variables.get(row["name"])
    parameters = sum(t.size for t in tensors if t.dtype.size and t.name not in DESCRIPTIONS)
    nbytes = sum(row["nbytes"] for row in rows)
    if as_json:
        shown = ("uri", "format", "format_version", "num_shards", "metadata")
        facts = {name: getattr(checkpoint, name) for name in shown}
        facts |= {"parameters": parameters, "nbytes": nbytes, "tensors": rows}
        print_json(facts | ({"values": plain(values)} if values else {}))
        return
    print_table(
        ("NAME", "DTYPE", "SHAPE", "SIZE", *(["VARIABLE"] if variables else [])),
        map(_cells, rows),
        right={3},
    )
    if values:
        click.echo()
        print_table(("NAME", "VALUE"), ((n, _cut(_spelt(value))) for n, value in values.items()))
    if notes := listed_metadata(checkpoint).items():
        click.echo()
        print_table(("METADATA", "VALUE"), ((key, _cut(value)) for key, value in notes))
    click.echo(
        f"\n{counted(len(rows), 'tensor')}, {counted(parameters, 'parameter')}, "
        f"{human_size(nbytes)} in {printable(checkpoint.uri)} "
        f"({format_label(checkpoint)}, {counted(checkpoint.num_shards, 'shard')})"
    )


def _plain_values(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the numbers and text beside the tensors, in any format that has a place for them."""
    if STRUCTURE_NAME in checkpoint:
        from tensorvfs.checkpoint.training.nested import structure

        with structure.reading_structure(
            checkpoint[STRUCTURE_NAME].numpy(), checkpoint.uri
        ) as tree:
            return dict(structure.plain_values_in(tree))
    from tensorvfs.checkpoint.tools.inputs import open_input

    return dict(open_input(checkpoint).plain_values() or {})


def _spelt(value: Any) -> str:
    try:
        return repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits in decimal.
        return hex(value) if isinstance(value, int) else f"[{', '.join(map(_spelt, value))}]"


def _cut(text: str) -> str:
    return text[:_LONGEST_CELL] + "..." * (len(text) > _LONGEST_CELL)


def _cells(row: dict[str, Any]) -> list[str]:
    variable = [row["variable_name"] or ""] if "variable_name" in row else []
    dtype = row["dtype"] + (f" ({row['quantization']})" if "quantization" in row else "")
    return [row["name"], dtype, str(row["shape"]), human_size(row["nbytes"]), *variable]


def _describe(tensor: Tensor) -> dict[str, Any]:
    shape = list(tensor.shape)
    return {
        "name": tensor.name,
        "dtype": tensor.dtype.name,
        "shape": shape,
        "nbytes": tensor.nbytes,
        **({"quantization": scheme} if (scheme := tensor.quantization) else {}),
    }


def _list_tree(
    checkpoint: Checkpoint, depth: int | None, as_json: bool, selection: dict[str, Any]
) -> None:
    from tensorvfs.checkpoint.tools.scopes import tree

    roots = tree(checkpoint, **selection)
    if as_json:
        print_json({"uri": checkpoint.uri, "scopes": plain(roots)})
        return
    fork, last, bar = ("├─ ", "└─ ", "│  ") if prints_unicode() else ("|- ", "`- ", "|  ")

    def lines(scope: Scope, lead: str, indent: str, level: int) -> Iterator[tuple[str, ...]]:
        kind = f"{scope.dtype} {scope.shape}" if scope.key else ""
        sizes = f"{scope.parameters:,}", human_size(scope.nbytes)
        yield lead + scope.name, *sizes, kind, scope.variable_name or ""
        for child in scope.children if depth is None or level < depth else ():
            branch, below = (last, "   ") if child is scope.children[-1] else (fork, bar)
            yield from lines(child, indent + branch, indent + below, level + 1)

    rows = [row for root in roots for row in lines(root, "", "", 0)]
    titles = ("SCOPE", "PARAMETERS", "SIZE", "TYPE", "VARIABLE")
    header = [title if any(row[n] for row in rows) else "" for n, title in enumerate(titles)]
    print_table(header, rows, right={1, 2})


@click.command()
@click.argument("path", type=URI)
@click.argument("name")
@click.option("--slice", "index", metavar="INDEX", help="Only this part, such as '0:4' or '2,:8'.")
@click.option("--all", "in_full", is_flag=True, help="Print every value, however many.")
@json_option
def show(path: str, name: str, index: str | None, in_full: bool, as_json: bool) -> None:
    """Print a tensor, named by its key or its variable's name, or a plain value such as a step.

    The name of a dict of plain values prints them all.

    \b
    Examples:
      tvfs ckpt show run dense/kernel
      tvfs ckpt show run optimizer/param_groups
      tvfs ckpt show s3://bucket/gpt2 wte --slice 100:102,:5
    """
    import numpy as np

    with load_checkpoint(path) as checkpoint:
        try:
            tensor = entry(checkpoint, name)
        except NotFoundError:
            scope = name.removesuffix("/") + "/"
            found = _plain_values(checkpoint).items()
            if not (below := {n: value for n, value in found if f"{n}/".startswith(scope)}):
                raise
            return _show_values(name, below, index, as_json)
        if name == STRUCTURE_NAME and index is None:
            return _show_values(name, _plain_values(checkpoint), None, as_json)
        is_summary = index is None and not (in_full or as_json) and tensor.nbytes > _LARGEST_READ
        is_summary &= bool(tensor.dtype.size)
        try:
            if index is None:
                values = _edges(tensor) if is_summary else tensor.numpy()
            else:
                values = tensor[_parse_index(index)]
        except (IndexError, ValueError) as error:
            raise click.BadParameter(str(error), param_hint="--slice") from error
        values = np.asarray(values, tensor.dtype.dtype)
        if as_json:
            print_json({**_describe(tensor), "values": plain(values.tolist())})
            return
        click.echo(f"{printable(tensor.name)}  {tensor.dtype}  {list(tensor.shape)}")
        if values.dtype.isbuiltin == 2:  # numpy lays out only its own types well.
            values = values.astype(np.float32 if tensor.dtype.is_floating else np.int8)
        threshold = sys.maxsize if in_full else 0 if is_summary else None
        click.echo(np.array2string(values, threshold=threshold, edgeitems=_EDGE))


def _show_values(name: str, values: dict[str, Any], index: str | None, as_json: bool) -> None:
    if index is not None:
        if not isinstance(values.get(name), list):
            raise click.BadParameter(f"{name} is no tensor or list", param_hint="--slice")
        try:
            (part,) = _parse_index(index)
            values = {name: values[name][part]}
        except (IndexError, ValueError, TypeError) as error:
            message = f"{index!r} is no index of a list of {len(values[name]):,}"
            raise click.BadParameter(message, param_hint="--slice") from error
    if name not in values and as_json:
        print_json({"name": name, "values": plain(values)})
    elif name not in values:
        print_table(("NAME", "VALUE"), ((n, _spelt(value)) for n, value in values.items()))
    elif as_json:
        print_json({"name": name, "value": plain(values[name])})
    else:
        click.echo(printable(_spelt(values[name])))


def _edges(tensor: Tensor) -> Any:
    """Return what numpy prints of a large tensor. All of it is read and checked, but not held."""
    import numpy as np

    from tensorvfs.checkpoint.tensor_sets import StoredTensors

    # One more in the middle, which numpy then leaves out in favour of its dots.
    axes = [[*range(min(_EDGE + 1, n)), *range(max(_EDGE + 1, n - _EDGE), n)] for n in tensor.shape]
    places = np.ravel_multi_index(np.ix_(*axes), tensor.shape).reshape(-1)
    picked, start = [], 0
    for array in next(StoredTensors(tensor._handle).stream([tensor.name])):
        low, high = np.searchsorted(places, (start, start + len(array)))
        picked.append(array[places[low:high] - start])
        start += len(array)
    return np.concatenate(picked).reshape([len(axis) for axis in axes])


def _parse_index(text: str) -> tuple[Any, ...]:
    def item(word: str) -> Any:
        bounds = [int(each) if each.strip() else None for each in word.split(":")]
        if len(bounds) > 3 or bounds == [None]:
            raise ValueError(f"{text!r} is not an index such as '0:4' or '2,:8'")
        return slice(*bounds) if ":" in word else bounds[0]

    words = text.strip().removeprefix("[").removesuffix("]").split(",")
    return tuple(... if word.strip() == "..." else item(word) for word in words)
