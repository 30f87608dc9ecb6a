"""From whatever people have in hand to one checkpoint.

The search runs one way: the path itself; then the folder that it is or stands for; then a pattern.
A folder gives what its state file names, a SavedModel's variables, the one TensorFlow checkpoint
in it, its model in another format, or the last finished of its step folders.
"""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from functools import cache

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.engine.handle import open_source
from tensorvfs.checkpoint.engine.validating import sound_chunks
from tensorvfs.checkpoint.formats import foreign, gguf, registry
from tensorvfs.checkpoint.formats.dcp.format import deciding_files
from tensorvfs.checkpoint.formats.orbax.format import COMMIT
from tensorvfs.checkpoint.formats.probe import (
    Probe,
    broken_link,
    files_of,
    listing,
    location_of,
    look,
    overtaken,
    probe_at,
    probe_in,
)
from tensorvfs.checkpoint.formats.registry import V2, Found
from tensorvfs.checkpoint.formats.tensorflow.layout import (
    INDEX_SUFFIX,
    STATE_NAME,
    V2_LAYOUT,
    parse_v1_shard,
)
from tensorvfs.checkpoint.formats.tensorflow.v2 import COMPANION
from tensorvfs.checkpoint.formats.weight_map import WEIGHT_MAP, is_numbered_shard
from tensorvfs.checkpoint.latest import find_latest, require_store
from tensorvfs.checkpoint.model.faults import Altered
from tensorvfs.checkpoint.model.names import CONFIG, is_training_file
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnimplementedError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics, globbing
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.uris import uri_text

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
VARIABLES = "variables"
PIPELINE_INDEX = "model_index.json"
"""A diffusers pipeline has this at its top, and its weights in folders."""
_USUAL_NAMES = [
    *(f"{stem}.safetensors" for stem in ("model", "diffusion_pytorch_model", "adapter_model")),
    *(f"{stem}.bin" for stem in ("pytorch_model", "diffusion_pytorch_model", "adapter_model")),
    "tf_model.h5",
    "model.weights.h5",
]
"""Hugging Face's in the order that its loaders prefer them, then that of an unzipped .keras."""
_EXPORT = re.compile(r"\.(?:onnx|gguf|msgpack(?:\.index\.json)?)\Z", re.IGNORECASE)
"""Such a file often lies beside the model that it was made from, which then comes first."""
STEP = re.compile(
    r"((?:(?:.*[-_.])?(?:checkpoint|ckpt|step|iter|iteration|epoch)[-_.=]?)?)([0-9]+)", re.I
)
"""Folders such as ``run1`` and ``seed42`` are no steps."""
TRAINER_STATE = "trainer_state.json"
"""Hugging Face's Trainer writes this last."""
_TRAINER_STEP, TRAINER_ARGUMENTS = "checkpoint-", "training_args.bin"
"""It writes these with the weights; so does its ``save_model``, to a folder of any name."""
_MARKS_SOUGHT = 3
_V1_FILES_SOUGHT = 4
_VARIANT = re.compile(r"\.[^.]+(?=\.(?:safetensors|bin)\Z)")


def find_checkpoint(path: PathLike | Location) -> Found:
    """Find a checkpoint by its prefix, any of its files, a state file, a folder or a pattern."""
    location = Location.of(path)
    if location.name:
        location = location.at(location.path.rstrip("/"))
    # A prefix and a folder may share a name. A trailing slash asks for the folder.
    wants_folder = ends_in_slash(path)
    probe = probe_at(location, is_likely=not wants_folder and registry.is_claimed(location.name))
    if probe.name and not (wants_folder and probe.is_folder) and (found := _detect(probe)):
        return found
    if probe.is_folder:
        return _in_folder(location)
    if probe.is_file:
        return _behind_file(probe)
    # A web server may know a folder's files and not the folder.
    may_be_folder = not location.filesystem.guarantees.real_directories
    if may_be_folder and (found := find_latest(location, STATE_NAME) or _by_known_names(location)):
        return found
    if found := _by_pattern(location):
        return found
    raise _not_found(location)


def ends_in_slash(path: PathLike | Location) -> bool:
    return not isinstance(path, Location) and uri_text(path).endswith(("/", os.sep))


def _detect(probe: Probe) -> Found | None:
    try:
        return registry.detect(probe)
    except PermissionDeniedError:
        # A policy that allows ``team/*`` denies ``team.index``, so only the folder can be meant.
        if probe.is_folder and not _may_list_beside(probe):
            return None
        raise


def _may_list_beside(probe: Probe) -> bool:
    try:
        probe.siblings(probe.name)
    except PermissionDeniedError:
        return False
    return True


def _behind_file(file: Probe) -> Found:
    """Follow a file that is no checkpoint itself, but may stand for its folder."""
    location = location_of(file)
    if file.name in SAVED_MODEL_FILES:
        return _in_folder(location.parent.child(VARIABLES))
    is_state = file.name == STATE_NAME or b"checkpoint_path" in file.head
    if COMPANION.fullmatch(file.name) and not file.name.endswith(INDEX_SUFFIX):
        raise _not_found(location)
    if is_state and (found := find_latest(location.parent, file.name)):
        return found
    with file.naming_faults():
        raise foreign.refusal(file)


def _by_known_names(folder: Location, listed: Collection[str] | None = None) -> Found | None:
    variables = probe_at(folder.child(VARIABLES).child(VARIABLES))
    if (listed is None or VARIABLES in listed) and (match := V2.at_prefix(variables)):
        return Found(V2, match)
    return registry.detect(probe_in(folder, listed))


def _in_folder(folder: Location, may_be_run: bool = True) -> Found:
    # A training folder may be long to list, so its state file comes first.
    if found := find_latest(folder, STATE_NAME):
        return found
    try:
        entries = listing(folder)
    except PermissionDeniedError:
        if found := _by_known_names(folder):
            return found
        raise
    if found := _by_known_names(folder, entries or None):
        return found
    if VARIABLES in entries and any(name in entries for name in SAVED_MODEL_FILES):
        return _in_folder(folder.child(VARIABLES))
    # Any file might be a V1 checkpoint, but probing a model's shards would cost a request each.
    unclaimed = {name: each for name, each in entries.items() if not is_numbered_shard(name)}
    if _usual_models(entries) and not _v2_indexes(entries):  # Such as a search index beside it.
        unclaimed = {n: each for n, each in unclaimed.items() if not n.endswith(INDEX_SUFFIX)}
    if found := _only_one(folder, unclaimed, folder) or _model_in(folder, entries):
        return found
    may_be_run &= PIPELINE_INDEX not in entries
    if may_be_run and (step := next(finished_steps(folder, entries), None)):
        return _in_folder(step, may_be_run=False)
    if not entries and not look(folder):
        raise _error(folder, "the SavedModel has no such folder, so it stores no variables")
    if kind := foreign.identify_folder(entries):
        raise _error(folder, f"not a format that tensorvfs reads: the folder is {kind}")
    links = (name for name, each in sorted(entries.items()) if each.is_symlink)
    for name in (name for name in links if V2_LAYOUT.is_manifest(name)):
        if error := broken_link(folder.child(name)):
            raise error
    if shard := next(filter(is_numbered_shard, sorted(entries)), None):
        if listing(folder).keys() != entries.keys():
            raise overtaken(folder)
        raise _error(folder, f"it holds shards such as {shard}, but their JSON index is missing")
    held = prefixes.name_list(sorted(entries)) or "nothing"
    raise _error(folder, f"the folder has no TensorFlow checkpoint or other model; it holds {held}")


def finished_steps(run: Location, entries: Mapping[str, FileStatistics]) -> Iterator[Location]:
    """Yield a run's step folders, the last first, and warn of those that are passed over."""
    folders = (name for name, each in entries.items() if each.is_directory)
    steps = sorted(filter(None, map(STEP.fullmatch, folders)), key=lambda step: -int(step[2]))
    if len({step[1] for step in steps}) > 1:
        raise prefixes.several(run, [step[0] for step in steps])
    places = [run.child(step[0]) for step in steps]
    is_marked = cache(lambda step: bool(look(step.child(TRAINER_STATE))))
    passed: list[str] = []
    for number, step in enumerate(places, 1):
        if is_marked(step):
            flaw = None
        elif any(map(is_marked, places[number : number + _MARKS_SOUGHT])) or _is_trainers(step):
            flaw = f"it has no {TRAINER_STATE}"
        else:
            flaw = flaw_of_step(step)
        if flaw:
            passed.append(f"{step.name} ({flaw})")
        if passed and (not flaw or number == len(places)):
            message = f"{run}: passed over what is unfinished: {prefixes.name_list(passed)}"
            warnings.warn(message, stacklevel=3)
            passed.clear()
        if not flaw:
            yield step


def _is_trainers(step: Location) -> bool:
    return step.name.startswith(_TRAINER_STEP) and bool(look(step.child(TRAINER_ARGUMENTS)))


def flaw_of_step(step: Location) -> str | None:
    """Say what a folder's checkpoint lacks. One that is altered or ambiguous still counts."""
    return error.message if (error := _failure_in(step)) else None


def _failure_in(folder: Location) -> OpError | None:
    try:
        source = open_source(_in_folder(folder, may_be_run=False))
        with closing(source.files):
            sound_chunks(source)
    except (NotFoundError, DataLossError) as error:
        return None if isinstance(error.__cause__, Altered) else error
    except (InvalidArgumentError, UnimplementedError):
        pass
    return None


def flaw_of_model(folder: Location) -> str | None:
    """As ``flaw_of_step``, but it names the file, and a SavedModel needs its graph too."""
    if error := _failure_in(folder):
        return f"{error.uri}: {error.message}"
    return flaw_of_graph(folder) if look(folder.child(SAVED_MODEL_FILES[0])) else None


def flaw_of_graph(folder: Location) -> str | None:
    """Say whether a SavedModel's graph is missing or cut short. Its content is not examined."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError

    binary, text = map(folder.child, SAVED_MODEL_FILES)
    if not look(binary):
        return None if look(text) else f"it has no {binary.name}"
    with suppress(DecodeError):
        if Empty().ParseFromString(binary.read_bytes()):
            return None
    return f"its {binary.name} is damaged"


def deciding_file(names: Collection[str]) -> str | None:
    """Tell by names alone which of a folder's files it opens as, if one plainly comes first."""
    for name in (STATE_NAME, *SAVED_MODEL_FILES):
        if name in names:
            return name
    found = _v2_indexes(names) or _usual_models(names)
    return found[0] if len(found) == 1 else None


def sole_model(names: Collection[str]) -> str | None:
    """Return the only safetensors file beside a config, which is its model whatever its name."""
    files = [name for name in names if name.endswith(".safetensors") and not is_training_file(name)]
    is_sole = CONFIG in names and len(files) == 1 and not is_numbered_shard(files[0])
    return files[0] if is_sole else None


def first_models(files: Mapping[str, Location]) -> list[str]:
    """Return a file for each model that would come first in a folder with these files.

    This follows ``_in_folder`` for a folder that does not exist yet. Each name has the place where
    its bytes are now.
    """
    for name in (STATE_NAME, *SAVED_MODEL_FILES):
        if name in files:
            return [name]
    if ranks := set(deciding_files(files)):  # Any rank's file stands for them all.
        return [next(name for name in files if name in ranks)]
    for name, format in registry.commit_marks().items():
        if name in files and not format.suffixes and name != COMMIT:
            return [name]
    if found := _v2_indexes(files) or _v1_files(files) or _usual_models(files):
        return found
    manifests = {
        shard: name
        for layout in registry.layouts()
        if layout is not V2_LAYOUT
        for name in filter(layout.is_manifest, files)
        if (manifest := read_manifest(files[name], layout))
        for shard in manifest.files
    }
    return _other_models([name for name in files if not name.endswith(".distcp")], manifests)


def hiding_file(old: Mapping[str, Location], new: Mapping[str, Location]) -> str | None:
    """Return the old file whose model a folder would open as, once the new files are in it."""
    first = first_models({**new, **{name: old[name] for name in old.keys() - new.keys()}})
    is_hidden = len(first) == 1 and first[0] not in new and is_model(old[first[0]])
    return first[0] if is_hidden else None


def is_model(file: Location) -> bool:
    """Tell whether one of ``first_models`` is one. A suffix such as .bin is not proof enough."""
    if file.name in _USUAL_NAMES or not registry.is_claimed(file.name):
        return True
    probe = probe_at(file, is_likely=True)
    with closing(files_of(probe)), suppress(DataLossError, NotFoundError):
        return bool(registry.detect(probe))
    return True


def _v2_indexes(names: Collection[str]) -> list[str]:
    with_data = {owner.checkpoint + INDEX_SUFFIX for n in names if (owner := V2_LAYOUT.owner(n))}
    return list(with_data.intersection(names))


def _v1_files(files: Mapping[str, Location]) -> list[str]:
    """Only its last bytes tell a V1 file, so this reads a few whose names are likely."""

    def is_likely(name: str) -> bool:
        if shard := parse_v1_shard(name):
            return name.startswith(f"{shard.prefix}-00000-")
        return not COMPANION.fullmatch(name) and ("ckpt" in name or name.lower() == "model")

    return [
        name
        for name in sorted(filter(is_likely, files))[:_V1_FILES_SOUGHT]
        if (found := look(files[name]))
        and prefixes.checkpoints_among(files[name].parent, {name: found})
    ]


def is_addition(name: str) -> bool:
    """Tell whether a model is a variant or an adapter, which loaders find beside the main one."""
    model = WEIGHT_MAP.checkpoint_name(name)
    is_variant = model not in _USUAL_NAMES and _VARIANT.sub("", model) in _USUAL_NAMES
    return is_variant or model.startswith("adapter_model.")


def _usual_models(files: Collection[str]) -> list[str]:
    """Return the file of the first usual name that is there; failing that, its variants."""
    models = {
        WEIGHT_MAP.checkpoint_name(name): name for name in files if WEIGHT_MAP.is_manifest(name)
    }
    models |= {name: name for name in files if not name.endswith(".json")}
    if usual := next((name for name in _USUAL_NAMES if name in models), None):
        return [models[usual]]
    variants: dict[str, list[str]] = {}
    for name, file in sorted(models.items()):
        if not is_numbered_shard(name):
            variants.setdefault(_VARIANT.sub("", name), []).append(file)
    return next((variants[name] for name in _USUAL_NAMES if name in variants), [])


def _other_models(files: Collection[str], manifests: Mapping[str, str]) -> list[str]:
    """Return a file for each model of any name, given the manifest that lists each shard."""
    singles = (
        name
        for name in files
        if registry.is_claimed(name) and not (name.startswith(".") or is_numbered_shard(name))
        if not (name in manifests or is_training_file(name))
    )
    models = {WEIGHT_MAP.checkpoint_name(name): name for name in manifests.values()}
    names = sorted({*(models | {name: name for name in singles}).values()})
    names = [name for name in names if not gguf.is_later_part(name)]
    return [name for name in names if not _EXPORT.search(name)] or names


def _model_in(folder: Location, entries: Mapping[str, FileStatistics]) -> Found | None:
    """Find the model under its usual name, or else the only one."""
    survey = Survey(folder, entries=entries)
    names = usual = _usual_models(survey.files)
    if not usual:
        if foreign.identify_folder(entries):
            return None
        manifests = {
            shard: manifest
            for layout in registry.layouts()
            if layout is not V2_LAYOUT
            for shard, manifest in survey.listed_by_manifests(layout, but="").items()
        }
        names = _other_models(survey.files, manifests)
    if len(names) > 1:
        raise prefixes.several(folder, names)
    if not names:
        return None
    probe = probe_at(folder.child(names[0]), is_likely=True)
    found = registry.detect(probe)
    if not (found or probe.is_file):
        raise broken_link(location_of(probe)) or overtaken(folder)
    if usual and not found:  # Such as the pointer that a clone without Git LFS leaves.
        with probe.naming_faults():
            raise foreign.refusal(probe)
    return found


def _by_pattern(location: Location) -> Found | None:
    pattern = globbing.NamePattern(location.name)
    if pattern.is_literal:
        return None
    entries = listing(location.parent, pattern.prefix)
    matches = {name: each for name, each in entries.items() if pattern.matches(name)}
    return _only_one(location.parent, matches, location)


def _only_one(
    folder: Location, entries: Mapping[str, FileStatistics], asked: Location
) -> Found | None:
    names = prefixes.checkpoints_among(folder, entries)
    if len(names) > 1:
        raise prefixes.several(asked, names)
    return prefixes.find_at_prefix(folder.child(names[0])) if names else None


def _not_found(location: Location) -> OpError:
    require_store(location)
    folder, companion = location.parent, COMPANION.fullmatch(location.name)
    prefix, entries = companion[1] if companion else location.name, listing(folder)
    manifests = WEIGHT_MAP.manifest_names(prefix)
    for name in filter(entries.__contains__, (location.name, prefix + INDEX_SUFFIX, *manifests)):
        if error := broken_link(folder.child(name)):
            return error
    # A model that goes from shards to one file, or back, can slip between the looks for the two.
    forms = filter(None, map(entries.get, (prefix, *manifests)))
    if registry.is_claimed(prefix) and any(not form.is_directory for form in forms):
        return overtaken(location)
    if any(name.startswith(f"{prefix}.data-") for name in entries):
        return _error(
            folder.child(prefix), f"its data is there, but {prefix}{INDEX_SUFFIX} is missing"
        )
    beside = prefixes.name_list(prefixes.checkpoints_among(folder, entries))
    hint = f"; that folder has {beside}" if beside else ""
    return _error(
        folder.child(prefix) if companion else location, f"no such checkpoint, file or folder{hint}"
    )


def _error(location: Location, message: str) -> NotFoundError:
    return NotFoundError(message, operation="load_checkpoint", uri=location.uri)
