"""What lies beside a model's weights, and has to go on fitting them.

A Hugging Face model has a config and a tokenizer, which go along. A SavedModel has a graph, which
we cannot change, and which depends on its variables.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.checkpoint import load_checkpoint
from tensorvfs.checkpoint.commit.slots import Slot, make_folder
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.finding import SAVED_MODEL_FILES, VARIABLES, deciding_file
from tensorvfs.checkpoint.formats.probe import broken_link
from tensorvfs.checkpoint.formats.tensorflow.object_graph import ObjectGraph, parse_graph
from tensorvfs.checkpoint.model.names import (
    ADAPTER_CONFIG,
    BESIDE_MODEL,
    CONFIG,
    OBJECT_GRAPH_KEY,
    is_training_file,
)
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.checkpoint.tensor_sets import TensorSet
from tensorvfs.checkpoint.writing.inputs import as_tensor_set
from tensorvfs.errors import (
    AlreadyExistsError,
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
)
from tensorvfs.files import signatures
from tensorvfs.files.location import Location
from tensorvfs.files.opening import anchored

NEEDS_OVERWRITE = "it exists; replacing it needs --overwrite (overwrite=True)"
_CONFIG_KEYS = {"model_type", "architectures", "_class_name", "peft_type"}
_TEMPLATES = "additional_chat_templates"
_TYPE_KEYS = ("dtype", "torch_dtype")
_MODEL_TYPES = ("float16", "bfloat16", "float32", "float64")
_USUAL = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "generation_config.json", "chat_template.jinja"),
)
_CODE = re.compile(r"(?:configuration|modeling|tokenization|\w*processing)_\w+\.py")


def weights_name(source: Source) -> str:
    """Return the name under which ``from_pretrained`` looks for such a model's weights."""
    stems = ("adapter_model", "diffusion_pytorch_model")
    return next((each for each in stems if source.name.startswith(each)), "model") + ".safetensors"


def main_float_type(tensors: TensorSet) -> str | None:
    """Return the type that most weights have, among those that a model can be built in."""
    sizes = Counter[str]()
    for name, (dtype, _) in tensors.specs.items():
        if dtype.name in _MODEL_TYPES:
            sizes[dtype.name] += tensors.nbytes(name) // dtype.size
    return max(sizes, key=sizes.__getitem__, default=None)


class ModelFiles:
    """What goes along with a model's weights. Making one reads it all, and checks the target."""

    def __init__(
        self, source: Source, folder: Location, overwrite: bool, dtype: str | None = None
    ) -> None:
        self._writes: list[tuple[Slot, bytes]] = []
        self.names: list[str] = []
        home = source.files.folder
        config_name = ADAPTER_CONFIG if source.name.startswith("adapter_model") else CONFIG
        if is_training_file(source.name) or not (config := _config(source, config_name)):
            return
        ours, theirs = _survey(home), _survey(folder)
        ours.among(_USUAL)  # A web server may not list its files.
        patterns = [BESIDE_MODEL, _CODE] if "auto_map" in config else [BESIDE_MODEL]
        self.names = sorted(n for n in ours.files if any(p.fullmatch(n) for p in patterns))
        self.names.append(config_name)  # It comes last, since nothing loads without it.
        for name in self.names:
            content = _read(home.child(name))
            if name == config_name and dtype and _set_type(config, dtype):
                content = json.dumps(config, indent=2).encode() + b"\n"
            old = theirs.get(name)
            if old and folder.child(name).read_bytes() == content:
                continue
            if old and not overwrite:
                raise AlreadyExistsError(NEEDS_OVERWRITE, uri=folder.child(name).uri)
            like = tuple(filter(None, (ours.get(name), old)))
            self._writes.append((Slot(folder.child(name), old, like), content))
        has_other_config = any(slot.replaces for slot, _ in self._writes)
        if (has_other_config or deciding_file(theirs.files)) and self.names[1:]:
            self._require_no_leftovers(theirs)

    def write(self) -> None:
        for slot, content in self._writes:
            make_folder(slot.location.parent)
            slot.write(content)

    def _require_no_leftovers(self, target: Survey) -> None:
        if left := sorted(filter(BESIDE_MODEL.fullmatch, target.files.keys() - self.names)):
            raise FailedPreconditionError(
                f"it holds {prefixes.name_list(left)} of another model, which would be loaded "
                "with this one; delete that, or choose another folder",
                uri=target.folder.uri,
            )


def _survey(folder: Location) -> Survey:
    survey = Survey(folder)
    if _TEMPLATES in survey.folders:
        below = Survey(folder.child(_TEMPLATES)).files
        survey.files |= {f"{_TEMPLATES}/{name}": each for name, each in below.items()}
    return survey


def _read(file: Location) -> bytes:
    try:
        return file.read_bytes()
    except NotFoundError as error:
        raise broken_link(file) or error from None


def _config(source: Source, name: str) -> dict[str, Any] | None:
    """Return a model's config, and not any file of that name.

    Weights of a usual name need theirs, so beside those a file that cannot be read is a fault.
    """
    file, is_needed = source.files.folder.child(name), deciding_file([source.name])
    try:
        config = json.loads(content := file.read_bytes())
    except prefixes.ABSENT:
        if is_needed and (error := broken_link(file)):
            raise error from None
        return None
    except ValueError as fault:
        if not is_needed:
            return None
        raise DataLossError(
            f"it is no sound JSON ({signatures.identify(content) or fault}); mend it, or name the "
            "output file to write only the weights",
            uri=file.uri,
        ) from None
    return config if isinstance(config, dict) and not _CONFIG_KEYS.isdisjoint(config) else None


def _set_type(config: dict[str, Any], dtype: str) -> bool:
    """Correct a config and those of the model's parts, and tell whether that changed any."""
    stale = [key for key in _TYPE_KEYS if config.get(key) in _MODEL_TYPES and config[key] != dtype]
    config.update(dict.fromkeys(stale, dtype))
    parts = [part for key, part in config.items() if isinstance(part, dict) and "quant" not in key]
    return any([*stale, *(_set_type(part, dtype) for part in parts)])


def _graph_file(prefix: Location) -> Location | None:
    """Return the ``saved_model.pb`` whose variables lie at a prefix, if there is one."""
    if prefix.name != VARIABLES:
        return None
    for folder in dict.fromkeys([prefix.parent, anchored(prefix).parent]):
        for name in SAVED_MODEL_FILES if folder.name == VARIABLES else ():
            if prefixes.look(file := folder.parent.child(name)):
                return file
    return None


def left_behind(source: Location, target: Location) -> dict[str, str]:
    """Return the file that writing a SavedModel's variables elsewhere leaves out, and a remark."""
    if not (file := _graph_file(source)) or _graph_file(target):
        return {}
    return {file.name: "the output holds only the variables, and is not a SavedModel"}


def require_loadable(target: Location, tensors: TensorSet, source: TensorSet) -> None:
    """Refuse to give a SavedModel tensors that its graph could not restore.

    It needs what it has now or, if its variables are missing or damaged, what the source has.
    """
    if not _graph_file(target):
        return
    try:
        with load_checkpoint(target.uri) as old:
            problems = list(_misfits(as_tensor_set(old), tensors))
    except (NotFoundError, DataLossError):
        problems = list(_misfits(source, tensors))
    if problems:
        raise FailedPreconditionError(
            "these are a SavedModel's variables, and it would not load any more: its graph needs "
            f"{prefixes.name_list(problems)}. Nothing was written. Write to another prefix, or "
            "change the model in TensorFlow and export it again",
            uri=target.uri,
        )


def _misfits(needed: TensorSet, given: TensorSet) -> Iterator[str]:
    changed = [name for name, spec in needed.specs.items() if given.specs.get(name) != spec]
    for name in changed:
        dtype, shape = needed.specs[name]
        yield f"{name!r} as {dtype} {list(shape)}"
    if not changed and OBJECT_GRAPH_KEY in needed.specs:
        for key in _out_of_place(_graph(needed), _graph(given)):
            yield f"{key!r} at its old place in the object graph"


def _graph(tensors: TensorSet) -> ObjectGraph:
    return parse_graph(tensors.whole(OBJECT_GRAPH_KEY)[()], OBJECT_GRAPH_KEY)


def _out_of_place(old: ObjectGraph, new: ObjectGraph) -> list[str]:
    """Return the keys that TensorFlow would miss, as it walks both graphs in step."""
    pairs = {0: 0} if old.nodes and new.nodes else {}
    pending = list(pairs.items())
    for ours, theirs in pending:
        children = new.nodes[theirs].children
        for name, child in old.nodes[ours].children.items():
            if name in children and child not in pairs:
                pairs[child] = children[name]
                pending.append((child, children[name]))
    slots = {slot.key for slot in new.slots}  # They hang on their variables, not on a path.
    return [
        key
        for number, node in enumerate(old.nodes)
        for key in node.keys
        if key not in slots and not (number in pairs and key in new.nodes[pairs[number]].keys)
    ]
