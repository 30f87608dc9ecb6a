"""Tensors' names: the reserved ones, the customary ones, and the patterns that choose among them.

A TensorFlow 2 tensor has two names. Its key is the shortest path to the variable. In Keras 3 that
often ends in a place in a list, as in ``optimizer/_trainable_variables/0``, and only the variable's
name in the object graph says what the tensor is.
"""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TypeAlias

from tensorvfs.checkpoint.model.boxes import Shape
from tensorvfs.errors import InvalidArgumentError

UNLISTED_SUFFIX = ".unlisted"
"""Marks a training folder's save from just before its commit until the state file lists it."""
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
"""The entry in which TensorFlow 2 keeps its object graph."""
STRUCTURE_NAME = "_TENSORVFS_STATE"
"""The entry in which ``save_state`` keeps a tree's containers and scalars."""
DESCRIPTIONS = (OBJECT_GRAPH_KEY, STRUCTURE_NAME)
"""The entries that describe the others. They keep their names, and their size may vary."""
VariableNames: TypeAlias = Callable[[], Mapping[str, str]]
"""Gives the names by key. That costs a read, so it is called only if the keys will not do."""

VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_ENDS_IN_A_NUMBER = re.compile(r"(?:^|/)\d+\Z")
KERAS_STATE = re.compile(
    r"optimizer_weights/.+"
    # A model may have several, as a GAN has, and then each goes by its attribute.
    r"|(?:\w+_)?optimizers?(?:_\w+)?[/\\](?:.*/)?vars/\d+"
    r"|.*[/\\]optimizer[/\\](?:inner_optimizer[/\\])?vars/\d+"
)
TORCH_STATE = re.compile(
    r"(?:.*/)?state/\d+/(?:step|momentum_buffer|(?:max_)?exp_avg(?:_sq|_var)?|exp_inf|square_avg"
    r"|grad_avg|acc_delta|sum|mu_product|row_var|col_var|variance)"
)
TRAINED = "_trainable_variables"
"""Where a Keras 3 optimizer refers to the weights that it trains."""
_TRAINED_WEIGHT = re.compile(rf"(.*/)?([^/]+)/({TRAINED}/.*)", re.DOTALL)
_ITERATIONS = re.compile(r"(.*)/_?iterations/")
_COUNTER = re.compile(
    r"(?:^|[/.])_?(?:(?:global_|num_)?(?:steps?|updates)|(?:step_)?count|iter|iterations?|epochs?"
    r"|save_counter|num_batches_tracked|n_averaged|beta[12]_power|mu_product)(?:_\d+)?"
    rf"(?:{re.escape(VALUE_SUFFIX)})?\Z"
)
WEIGHTS_FILE = re.compile(
    r"\.(?:safetensors|pt|pth|bin|ckpt|keras|h5|hdf5|npz|index|index\.json|weights\.json)\Z", re.I
)
_TRAINING_FILE = re.compile(
    r"(?:.*[/._])?(?:optimizer|scheduler|scaler|rng_state|training_args)(?:_\d+)?\.\w+\Z"
)
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
BESIDE_MODEL = re.compile(
    r"(?:generation|tokenizer|(?:video_)?preprocessor|processor|quantize)_config\.json"
    r"|(?:tokenizer|tekken|special_tokens_map|added_tokens|normalizer)\.json"
    r"|[\w-]*vocab[\w-]*\.(?:json|txt)|merges\.txt|bpe\.codes|chat_template\.(?:jinja|json)"
    r"|additional_chat_templates/[^/]+\.jinja"
    r"|(?:tokenizer|tiktoken|spiece|spm|sentencepiece(?:\.bpe)?)\.model|[\w.-]+\.(?:spm|tiktoken)"
)
"""Only known names go along, since a model may lie among files that are nobody else's business."""
Patterns: TypeAlias = str | Iterable[str]
"""Each is a name, a scope such as ``encoder``, or a shell pattern whose ``*`` crosses ``/``."""

_DOT = r"(?<=[^/.])\.(?=[^/]+\Z)"
"""A dot divides scopes after the last slash: in ``model/fc.weight``, not in ``scale_0.5/bias``."""
_SCOPE_END = re.compile(f"(/|{_DOT})")


def is_numbered(key: str) -> bool:
    """Return whether a key gives only a variable's place in a list."""
    return key.endswith(VALUE_SUFFIX) and bool(_ENDS_IN_A_NUMBER.search(key[: -len(VALUE_SUFFIX)]))


def find_key(name: str, keys: Container[str], variable_names: VariableNames) -> str | None:
    """Return the key that a name stands for: itself, less its ``:0`` or suffix, or a variable's."""
    bare = name.removesuffix(":0")
    for key in (name, bare, bare + VALUE_SUFFIX):
        if key in keys:
            return key
    found = [key for key, variable in variable_names().items() if variable == bare and key in keys]
    if len(found) > 1:
        raise InvalidArgumentError(f"{name!r} names several variables: {', '.join(found)}")
    return found[0] if found else None


def numbering(taken: Container[str]) -> Callable[[str], str]:
    """Return a function that gives a name or, if that is taken, ``name~2``, ``name~3`` and on."""
    repeats: dict[str, int] = {}

    def unused(name: str) -> str:
        unique = name
        while unique in taken:
            repeats[name] = repeats.get(name, 1) + 1
            unique = f"{name}~{repeats[name]}"
        return unique

    return unused


def scopes_of(name: str, most: int) -> list[tuple[str, str]]:
    """Cut a name at most so many times. Return each step with the divider before it."""
    parts = ["", *_SCOPE_END.split(name, most)]
    return list(zip(parts[::2], parts[1::2], strict=True))


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def natural_order(name: str) -> list[tuple[int, str]]:
    """Put ``layer_2`` before ``layer_10``."""
    return [(len(run) * (n % 2), run) for n, run in enumerate(re.split(r"([0-9]+)", name))]


def _matcher(pattern: str) -> Callable[[str], object]:
    scope = pattern.rstrip("/")
    scopes = [fnmatch.translate(scope)[: -len(r"\Z")], re.escape(scope)]
    inside = "/" if pattern.endswith("/") else rf"(?:/|{_DOT})"
    spellings = [fnmatch.translate(pattern), rf"{re.escape(scope)}\Z"]
    return re.compile("|".join([*spellings, *(each + inside for each in scopes)])).match


def matching(
    names: Iterable[str], patterns: Patterns, variables: VariableNames = dict, *, required: bool
) -> set[str]:
    """Return the names that any pattern matches. If required, each pattern has to match one.

    A pattern is tried on variables' names too: on all if it matches no key, and otherwise on those
    whose keys are only numbered.
    """
    names = list(names)
    matched: set[str] = set()
    for pattern in as_list(patterns):
        matches = _matcher(pattern)
        found = set(filter(matches, names))
        if others := list(filter(is_numbered, names)) if found else names:
            known = variables()
            found.update(key for key in others if key in known and matches(known[key]))
        if required and not found:
            hint = f"; '*{pattern}*' would" if any(pattern in name for name in names) else ""
            raise InvalidArgumentError(f"the pattern {pattern!r} matches no tensor{hint}")
        matched |= found
    return matched


def excluded(
    names: Iterable[str], patterns: Patterns, variables: VariableNames = dict, *, required: bool
) -> set[str]:
    """As ``matching``, for names to leave out. An optimizer does not take a model's weights along.

    Keras 3 stores those under the optimizer that trains them. They match only a pattern that would
    match without the optimizer's name, or that names their list or their variable.
    """
    names, patterns = list(names), as_list(patterns)
    matched = matching(names, patterns, variables, required=required)
    if not (listed := [found for key in matched if (found := _TRAINED_WEIGHT.match(key))]):
        return matched
    optimizers = {found[1] for name in names if (found := _ITERATIONS.match(name))}
    matchers = [(_matcher(pattern), TRAINED in pattern) for pattern in patterns]
    known = variables()
    for found in listed:
        key, (parent, owner, rest) = found[0], found.groups("")
        if "optimizer" in owner or parent + owner in optimizers:
            other_names = (parent + rest, known.get(key, rest))
            if not any(
                any(map(matches, other_names)) or (names_list and matches(key))
                for matches, names_list in matchers
            ):
                matched.remove(key)
    return matched


def select(
    names: Iterable[str],
    include: Patterns = (),
    exclude: Patterns = (),
    variables: VariableNames = dict,
    also_included: Iterable[str] = (),
) -> list[str]:
    """Keep the included names, or all if none are, less the excluded ones."""
    names, include = list(names), as_list(include)
    wanted = matching(names, include, variables, required=True) if include else set(names)
    wanted.update(also_included)
    wanted -= excluded(names, exclude, variables, required=False)
    return [name for name in names if name in wanted]


def is_training_file(name: str) -> bool:
    """Return whether a file is named as trainers name those that they save beside a model."""
    return bool(_TRAINING_FILE.match(name))


def describes_model(name: str) -> bool:
    """Return whether a file is named as a Hugging Face model's config or tokenizer is."""
    return name in (CONFIG, ADAPTER_CONFIG) or bool(BESIDE_MODEL.fullmatch(name))


def is_counter(name: str, shape: Shape) -> bool:
    """Return whether a tensor counts steps. Some optimizers do that in a float."""
    return math.prod(shape) == 1 and bool(_COUNTER.search(name))
