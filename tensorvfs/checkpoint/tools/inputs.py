"""Opens what a tool is given: one checkpoint, or every weights file in a checkpoint's folder."""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.checkpoint import Checkpoint, load_checkpoint, variable_names
from tensorvfs.checkpoint.finding import PIPELINE_INDEX, STEP
from tensorvfs.checkpoint.formats import registry
from tensorvfs.checkpoint.formats.contract import Index
from tensorvfs.checkpoint.formats.gguf import is_later_part
from tensorvfs.checkpoint.formats.probe import broken_link, listing, look, overtaken
from tensorvfs.checkpoint.formats.tensorflow.layout import STATE_NAME
from tensorvfs.checkpoint.formats.tensorflow.object_graph import ObjectGraph
from tensorvfs.checkpoint.formats.weight_map import is_numbered_shard
from tensorvfs.checkpoint.model.chunks import HasMetadataValues, HasPlainValues, Spec
from tensorvfs.checkpoint.model.dtypes import foreign
from tensorvfs.checkpoint.model.faults import Malformed, MissingShardError, data_loss
from tensorvfs.checkpoint.model.names import (
    OBJECT_GRAPH_KEY,
    STRUCTURE_NAME,
    TRAINED,
    Patterns,
    is_training_file,
    matching,
    natural_order,
    select,
)
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.checkpoint.tensor_sets import (
    LARGEST_WINDOW,
    FlatArrays,
    Merged,
    StoredTensors,
    TensorSet,
)
from tensorvfs.checkpoint.tools.optimizer_state import weights_in_scopes
from tensorvfs.checkpoint.tools.saved_states import SavedState
from tensorvfs.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnimplementedError,
)
from tensorvfs.files.location import Location
from tensorvfs.files.opening import anchored
from tensorvfs.filesystem_api.paths import PathLike

Readable: TypeAlias = PathLike | Checkpoint

_MODEL_CONFIG = "config.json"
"""What lies beside a model's weights. A scheduler or a tokenizer names its own otherwise."""


class Input:
    """One open checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.handle = checkpoint, checkpoint._handle
        self.uri = self.handle.uri
        self.tensors = StoredTensors(self.handle)

    @property
    def index(self) -> Index:
        return self.handle.source.index

    @cached_property
    def state(self) -> SavedState | None:
        """The tree, if ``save_state`` wrote the checkpoint."""
        return SavedState(self.tensors, self.uri) if STRUCTURE_NAME in self.tensors.specs else None

    @cached_property
    def untied(self) -> TensorSet:
        """The listed tensors, with every name of an array that a saved state ties to another."""
        if self.state:
            return self.state.tensors
        return self.tensors.only(self.index.listed())

    def object_graph(self) -> ObjectGraph | None:
        return self._checkpoint.object_graph

    def variable_names(self) -> Mapping[str, str]:
        return variable_names(self._checkpoint)

    def weights_in(self, include: Patterns) -> set[str]:
        """Return the weights that lie in the included scopes, though their keys do not."""
        has_any = include and any(TRAINED in name for name in self.tensors.specs)
        graph = self.object_graph() if has_any and self.variable_names() else None
        return weights_in_scopes(graph, include) if graph else set()

    def to_copy(self, include: Patterns, exclude: Patterns) -> list[str]:
        """Choose tensors to copy. The graph comes along unless it is excluded."""
        names = self.untied.specs
        graph = select([OBJECT_GRAPH_KEY] if OBJECT_GRAPH_KEY in names else [], exclude=exclude)
        chosen = select(names, include, exclude, self.variable_names, self.weights_in(include))
        return list(dict.fromkeys(chosen + graph))

    def plain_values(self) -> Mapping[str, Any] | None:
        """Return the numbers and text beside the tensors; None if the format can hold none."""
        if not isinstance(self.index, HasPlainValues):
            return None
        with self._naming_faults():
            return self.index.plain_values(self.handle.source.read_ranges)

    def metadata_values(self) -> Mapping[str, Any]:
        """Return what of the metadata is part of the model or its state, and not free text."""
        with self._naming_faults():
            return self.index.metadata_values() if isinstance(self.index, HasMetadataValues) else {}

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except Malformed as fault:
            raise data_loss(str(fault), fault, "read", self.uri) from fault
        except UnimplementedError as error:
            raise self.handle.source.unreadable(error.message) from error


def open_input(source: Readable) -> Input:
    return Input(source if isinstance(source, Checkpoint) else load_checkpoint(source))


def warn_of_unmatched(inputs: Sequence[Input], exclude: Sequence[str]) -> None:
    """A script may give one pattern for many checkpoints, so only ``drop`` has to match."""
    names = [name for each in inputs for name in each.untied.specs]

    def variables() -> dict[str, str]:
        return {key: name for each in inputs for key, name in each.variable_names().items()}

    for pattern in exclude:
        if not matching(names, pattern, variables, required=False):
            with suppress(UnimplementedError):  # The values are too many to be listed.
                values = (inputs[-1].state or inputs[-1]).plain_values() or ()
                if not matching([*names, *values], pattern, required=False):
                    warnings.warn(f"--exclude {pattern!r} matches nothing", stacklevel=3)


class Part(NamedTuple):
    """One of the checkpoints in a folder."""

    scope: str
    """Its path in the folder, under which its tensors are named. The model has none."""
    uri: str
    opened: Input | None
    error: OpError | None = None

    def named(self, name: str) -> str:
        return f"{self.scope}/{name}" if self.scope else name


class Contents:
    """The tensors of several parts as one set. One that is not open stands as one unreadable."""

    def __init__(self, uri: str, parts: Sequence[Part]) -> None:
        self.uri, self.parts = uri, parts
        self._sets = sets = [
            part.opened.tensors if part.opened and not part.scope else _Scoped(part)
            for part in parts
        ]
        self.tensors = sets[0] if len(sets) == 1 else Merged(*sets)
        self.model = None if parts[0].scope else parts[0].opened

    def select(self, include: Patterns, exclude: Patterns) -> list[str]:
        if not (model := self.model):
            return select(self.tensors.specs, include, exclude)
        weights = model.weights_in(include)
        return select(self.tensors.specs, include, exclude, model.variable_names, weights)

    def covered(self, names: Collection[str], *, is_everything: bool) -> list[Part]:
        """Return the parts that hold any of these names; for everything, also those with none."""
        return [
            part
            for part, tensors in zip(self.parts, self._sets, strict=True)
            if is_everything or any(name in names for name in tensors.specs)
        ]

    def report(self, names: Collection[str], *, is_everything: bool) -> list[str]:
        """Return the URIs of the covered parts that are open, and warn of the others."""
        parts = self.covered(names, is_everything=is_everything)
        for part in parts:
            if part.error:
                warnings.warn(f"not examined: {part.scope}: {part.error.message}", stacklevel=3)
        return [part.uri for part in parts if part.opened]


class _Scoped(TensorSet):
    """A part's tensors under its scope. A folder may have more files than can stay open."""

    def __init__(self, part: Part) -> None:
        self._stored = part.opened.tensors if part.opened else None
        self._start = len(part.named(""))
        self._specs = {part.scope: Spec(foreign("file"), ())}
        if self._stored:
            self._specs = {part.named(name): spec for name, spec in self._stored.specs.items()}

    def nbytes(self, name: str) -> int:
        return self._stored.nbytes(name[self._start :]) if self._stored else 0

    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        assert self._stored
        stream = self._stored.stream([name[self._start :] for name in names], window)
        try:
            for number, arrays in enumerate(stream, 1):
                if number == len(names):  # Nobody may ask for more, to end this generator.
                    self._stored.handle.close()
                yield arrays
        finally:
            self._stored.handle.close()


def open_model(source: Readable) -> Contents:
    """Open just what ``load_checkpoint`` would."""
    opened = open_input(source)
    return Contents(opened.uri, [Part("", opened.uri, opened)])


def open_contents(source: Readable, *, may_be_damaged: bool = False) -> Contents:
    """Open a checkpoint and, if it is given by its folder, the other weights files there.

    With ``may_be_damaged``, damage to the model too becomes the error of its part.
    """
    folder, failure = folder_of(source), None
    parts: list[Part] = []
    try:
        parts += open_model(source).parts
    except (DataLossError, MissingShardError) as error:
        if not may_be_damaged:
            raise
        uri = error.uri and anchored(Location.of(error.uri)).uri  # As the other parts are named.
        parts.append(Part("", uri or "", None, error))
    except (InvalidArgumentError, NotFoundError) as error:
        failure = error
    if folder and not (parts and parts[0].uri == folder.uri):  # A prefix may share its name.
        path = parts[0].uri.removeprefix(folder.uri).lstrip("/") if parts else ""
        if "/" in path and STEP.fullmatch(step := path.partition("/")[0]):
            folder = folder.child(step)  # A run stands for its latest step.
        parts += _other_parts(folder, parts, failure)
        names = [part.scope or Location.of(part.uri).name for part in parts]
        if names and all(map(is_training_file, names)):
            message = f"the folder holds no model, only {name_list(names)}"
            raise NotFoundError(message, uri=folder.uri)
    if failure and not parts:
        raise failure
    return Contents(folder.uri if folder and failure else parts[0].uri, parts)


def folder_of(source: object) -> Location | None:
    """Return the folder that a tool's argument names, if it names one."""
    if isinstance(source, Mapping):
        return None
    location = Location.of(source)  # type: ignore[arg-type]
    with suppress(PermissionDeniedError):
        if (found := look(location)) and found.is_directory:
            return location.canonical()
    return None


def _other_parts(folder: Location, model: list[Part], failure: OpError | None) -> list[Part]:
    """Open the weights files in a folder, and in those right below it, but for the model's."""
    try:
        entries = listing(folder)
    except PermissionDeniedError:
        return []
    is_tensorflows = any(name.endswith(".index") or name == "variables" for name in entries)
    # With several models or a pipeline's, none is the folder's own. Other failures are faults.
    has_several = isinstance(failure, InvalidArgumentError) and not is_tensorflows
    files: dict[str, Location] = {}
    is_only_parts = bool(failure) and not _is_for_a_model(entries)
    for name, entry in entries.items():
        if not entry.is_directory:
            files[name] = folder.child(name)
        elif is_tensorflows or STEP.fullmatch(name):
            is_only_parts = False
        elif not name.startswith("."):
            inner = listing(below := folder.child(name)).items()
            files |= {f"{name}/{n}": below.child(n) for n, each in inner if not each.is_directory}
            is_only_parts &= any(_is_weights(n) or n.endswith(_MODEL_CONFIG) for n, _ in inner)
    is_pipeline = PIPELINE_INDEX in entries or is_only_parts
    if failure and not (has_several or is_pipeline):
        return []

    def open_part(path: str) -> Part:
        file = files[path]
        try:
            opened = open_input(file.uri)
        except (DataLossError, NotFoundError, UnimplementedError) as error:
            if not (look(file) or broken_link(file)):
                raise overtaken(folder) from None
            return Part(path, file.uri, None, error)
        opened.handle.close()
        return Part(path, file.uri, opened)

    weights = sorted(
        (path for path, file in files.items() if _is_weights(file.name)), key=natural_order
    )
    parts = _missing_parts(folder, files) if is_pipeline else []
    missing = {part.scope for part in parts}
    weights = [path for path in weights if path.rpartition("/")[0] not in missing]
    for are_leading in (True, False):  # An index, or a first part, takes its shards with it.
        taken = {uri for part in (*model, *parts) for uri in _files_of(part)}
        paths = [p for p in weights if _leads(p) == are_leading and files[p].uri not in taken]
        found = map_all(open_part, paths, folder.filesystem.read_hints.parallelism)
        parts += [part for part in found if not (part.error and part.error.uri in taken)]
    return parts


def _leads(path: str) -> bool:
    return path.endswith(".json") or (path.endswith(".gguf") and not is_later_part(path))


def _missing_parts(folder: Location, files: Mapping[str, Location]) -> list[Part]:
    """Return the parts of a pipeline that have no folder, or a model's folder without the model."""
    held: dict[str, list[str]] = {}
    if index := files.get(PIPELINE_INDEX):
        try:
            named = json.loads(index.read_bytes()).items()
        except (ValueError, AttributeError, RecursionError) as fault:
            error = DataLossError(f"it is no sound JSON object: {fault}", uri=index.uri)
            return [Part(index.name, index.uri, None, error)]
        # A part is [library, class], or [null, null] if the pipeline goes without it.
        held = {name: [] for name, kind in named if _is_class(kind) and not name.startswith("_")}
    for path, file in files.items():
        if (name := path.rpartition("/")[0]) and (name in held or not index):
            held.setdefault(name, []).append(file.name)
    parts = []
    for name, names in held.items():
        has_model = any(_is_weights(each) and not is_numbered_shard(each) for each in names)
        if not names or (_is_for_a_model(names) and not has_model):
            message = f"this part of the pipeline holds {name_list(names) or 'nothing'}"
            uri = folder.child(name).uri
            parts.append(Part(name, uri, None, NotFoundError(f"no model; {message}", uri=uri)))
    return parts


def _is_class(entry: object) -> bool:
    return isinstance(entry, list) and [*map(type, entry[:2])] == [str, str]


def _is_for_a_model(names: Collection[str]) -> bool:
    """Return whether a folder with these entries is meant to hold a model of its own."""
    return _MODEL_CONFIG in names or STATE_NAME in names or any(map(_is_weights, names))


def _is_weights(name: str) -> bool:
    return registry.may_be_checkpoint(name) and not name.startswith(".")


def _files_of(part: Part) -> list[str]:
    if not part.opened:
        return [part.uri, part.error.uri or ""] if part.error else []
    source = part.opened.handle.source
    return [source.files.locate(name).uri for name in source.index.files]
