"""The public API as a set of facts, and the list of those that have been released.

``python -m tests.support.public_api`` adds what is new to the list. It never takes anything out.

A line of the list is a name, `` : `` and the traits that callers may rely on. Gaining a trait, as
when an argument becomes ``optional``, breaks nobody; losing one does.
"""

import ast
import inspect
import runpy
import sys
import tomllib
from collections.abc import Iterable
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import click

from tests.support import isolation

LIST = Path(__file__).parents[1] / "public_api.txt"
MODULES = (
    "tensorvfs",
    "tensorvfs.checkpoint.tools",
    "tensorvfs.errors",
    "tensorvfs.filesystem_api",
    "tensorvfs.format_api",
    "tensorvfs.gfile",
    "tensorvfs.metrics",
    "tensorvfs.records",
    "tensorvfs.runtime.dask",
    "tensorvfs.runtime.fsspec",
    "tensorvfs.runtime.huggingface",
    "tensorvfs.runtime.jax",
    "tensorvfs.runtime.tensorflow",
    "tensorvfs.runtime.torch",
    "tensorvfs.testing",
    "tensorvfs.transfer",
)
UNEXPORTED = (
    "tensorvfs.checkpoint.model.dtypes:DType",
    "tensorvfs.checkpoint.formats.tensorflow.state:CheckpointState",
    "tensorvfs.checkpoint.formats.tensorflow.object_graph:Node",
    "tensorvfs.checkpoint.formats.tensorflow.object_graph:ObjectGraph",
    "tensorvfs.checkpoint.formats.tensorflow.object_graph:Slot",
    "tensorvfs.checkpoint.writing.streaming:ShardWriter",
    "tensorvfs.files.streams:BinaryWriter",
    "tensorvfs.files.streams:TextWriter",
    "tensorvfs.files.transaction:FileTransaction",
    "tensorvfs.testing.conformance:Result",
)
"""Classes of what public calls return. Their members are public; where they live is not."""
RETURNED_ONLY = {
    "Probe",
    "Checkpoint",
    "Installation",
    "OptionValue",
    "Report",
    "Tensor",
    "Transaction",
}
"""Exported classes that users do not construct. Nor do they construct the tools' results."""

_DISTRIBUTED = [f"torch.distributed{each}" for each in ("", ".checkpoint", ".checkpoint.planner")]
_FRAMEWORKS = {
    "huggingface": ("transformers",),
    "jax": ("jax", "jax.sharding"),
    "torch": ("torch", "torch.utils.data", "torch.futures", *_DISTRIBUTED),
}
_PROTOCOLS = "array contains dlpack dlpack_device enter exit getitem iter len next"
_SPECIAL_METHODS = {f"__{name}__" for name in _PROTOCOLS.split()}


def python_objects():
    """Give ``(name, object)`` for all that is exported or returned, and for its members."""
    found = {f"<{name.partition(':')[2]}>": resolve_name(name) for name in UNEXPORTED}
    for module_name in MODULES:
        module = found[module_name] = _load(module_name)
        found |= {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    classes = [each for each in found.values() if inspect.isclass(each)]
    for name, value in found.items():
        yield name, value
        if inspect.isclass(value):
            for member in _members(value, classes):
                yield f"{name}.{member}", getattr(value, member, None)


def needs_docstring(name, value):
    kinds = (type, property, cached_property, type(sys))
    return (inspect.isfunction(value) or isinstance(value, kinds)) and not name.endswith("__")


def current():
    """Give the traits of each name."""
    from tensorvfs.cli.main import tvfs

    facts = [*_python_facts(), *_option_facts(), *_command_facts("tvfs", tvfs), *_extras()]
    return {name: set(traits) for name, traits in facts}


def released():
    """A line stays as it is, so a name that gains a trait has several."""
    facts = {}
    for name, _, traits in (line.partition(" : ") for line in _listed_lines()):
        facts.setdefault(name, set()).update(traits.split())
    return facts


def _listed_lines():
    return [line for line in LIST.read_text("utf-8").splitlines() if not line.startswith("#")]


def breaks(old, new):
    """Say how code that was written for the ``old`` facts would fail with the ``new``."""
    found = []
    for name, traits in old.items():
        if name not in new:
            found.append(f"{name} is gone")
        elif lost := traits - new[name]:
            found.append(f"{name} is no longer {' '.join(sorted(lost))}")
    for name in new.keys() - old.keys():
        owner, is_argument, _ = name.partition("(")
        if is_argument and owner in old and "optional" not in new[name]:
            found.append(f"{name} is new and required")
    return sorted(found)


def _load(name):
    """A module that imports a framework is run beside a stand-in, and then dropped."""
    stand_ins = _FRAMEWORKS.get(name.rpartition(".")[2])
    if not stand_ins:
        return import_module(name)
    import_module("tensorvfs.runtime.choosing")  # Else the patch would unload it, and numpy.
    import_module("tensorvfs.records.sharding")
    import_module("tensorvfs.checkpoint.formats.dcp.index")
    import_module("tensorvfs.transfer.local_copies.fetching")
    import_module("tensorvfs.checkpoint.training.ranks")
    stand_in = mock.MagicMock(IterableDataset=Iterable, TrainerCallback=object)
    stand_in.distributed.checkpoint.StorageReader = object
    with mock.patch.dict(sys.modules, dict.fromkeys(stand_ins, stand_in)):
        for each in (name, f"{name}_distributed"):
            sys.modules.pop(each, None)
        found = runpy.run_module(name)
        lazy = {each: found["__getattr__"](each) for each in found["__all__"] if each not in found}
        return SimpleNamespace(**found, **lazy)


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "tensorvfs"


def _members(kind, public_classes):
    """Leaves out overrides, which come and go: the base class answers for those."""
    own, inherited = set(), set()
    for base in kind.__mro__:
        if not _is_ours(base):
            inherited.update(dir(base))
        elif base is not kind and base in public_classes:
            inherited.update(_defined_in(base))
        else:
            own.update(_defined_in(base))
    return sorted(name for name in own - inherited if name[0] != "_" or name in _SPECIAL_METHODS)


def _defined_in(kind):
    fields = getattr(kind, "__dataclass_fields__", ())
    unrun = module_from_spec(find_spec(kind.__module__))  # The real one may have been dropped.
    with mock.patch.dict(sys.modules, {kind.__module__: unrun}):
        source = inspect.getsource(kind)
    assigned = [
        node.attr
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    ]
    return {*vars(kind), *fields, *assigned}


def _python_facts():
    for name, value in python_objects():
        if inspect.isclass(value):
            yield name, _bases(value)
            if _is_constructed(name, value):
                yield from _argument_facts(name, value)
        elif inspect.isfunction(value):
            yield name, ["callable"]
            if not name.endswith("__"):
                yield from _argument_facts(name, value)
        else:
            yield name, []


def _bases(kind):
    return [
        f"is={base.__name__}"
        for base in kind.__mro__[1:]
        if base.__name__ in ("OpError", "Filesystem", "FilesystemWrapper", "Mapping")
        or (not _is_ours(base) and issubclass(base, BaseException))
        or base.__module__ in ("_io", "fsspec.spec")
        if base.__name__[0] != "_"
    ]


def _is_constructed(name, kind):
    if name.startswith(("<", "tensorvfs.checkpoint.tools.")) or kind.__name__ in RETURNED_ONLY:
        return False
    return any(_is_ours(b) and {"__init__", "__new__"} & vars(b).keys() for b in kind.__mro__)


def _argument_facts(owner, function):
    parameters = inspect.signature(function).parameters.values()
    for position, each in enumerate(p for p in parameters if p.name != "self"):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{owner}({'*' if each.kind is each.VAR_POSITIONAL else '**'})", ["optional"]
            continue
        traits = {
            f"position={position}": each.kind is not each.KEYWORD_ONLY,
            "keyword": each.kind is not each.POSITIONAL_ONLY,
            "optional": each.default is not each.empty,
        }
        yield f"{owner}({each.name})", [trait for trait, holds in traits.items() if holds]


def _option_facts():
    from tensorvfs.loader import discovery, layered
    from tensorvfs.plugins.fsspec.filesystem import FsspecFilesystem

    sources = discovery.built_in() | discovery.replaceable()
    sources |= {alias: sources[name] for alias, name in discovery.ALIASES.items() if alias}
    owners = {f"scheme {name}": source.load() for name, source in sources.items()}
    owners |= {f"layer {name}": resolve_name(home) for name, home in layered._BUILT_IN.items()}
    owners["fsspec backends"] = FsspecFilesystem
    for name, owner in owners.items():
        yield name, []
        for option in owner.declared_options:
            variables = [f"variable={getattr(each, 'name', each)}" for each in option.environment]
            choices = [f"choice={each}" for each in option.choices]
            traits = ["optional", f"type={option.type.__name__}", *variables, *choices]
            yield f"{name}({option.name})", traits


def _command_facts(name, command):
    yield name, []
    position = 0
    for each in command.params:
        traits = [f"choice={choice}" for choice in getattr(each.type, "choices", ())]
        traits += ["optional"] * (not each.required)
        traits += ["repeats"] * (each.multiple or each.nargs == -1)
        if isinstance(each, click.Argument):
            yield f"{name}({position})", traits
            position += 1
        else:
            traits.append("flag" if each.is_flag else f"values={each.nargs}")
            yield from ((f"{name}({flag})", traits) for flag in each.opts + each.secondary_opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from _command_facts(f"{name} {child}", command.get_command(context, child))


def _extras():
    project = tomllib.loads((LIST.parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    for name in project["optional-dependencies"].keys() - {"dev", "fuzz"}:
        yield f"extra {name}", []


def main():
    isolation.isolate()
    old, new = released(), current()
    if found := breaks(old, new):
        return "\n".join(["The list is unchanged, since this would break users:", *found])
    added = [name for name in sorted(new) if old.get(name) != new[name]]
    lines = [" : ".join(filter(None, (name, " ".join(sorted(new[name]))))) for name in added]
    lines = sorted([*_listed_lines(), *lines], key=lambda line: line.partition(" : ")[0])
    heading = "# What users may rely on. To add to it: python -m tests.support.public_api"
    LIST.write_text("\n".join([heading, *lines, ""]), "utf-8")
    for name in added:
        print("added", name)


if __name__ == "__main__":
    sys.exit(main())
