"""The ``checkpoint`` file of a training folder, in protobuf's text format."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from tensorvfs.checkpoint.formats.tensorflow.messages import Messages, decode_name
from tensorvfs.checkpoint.model.faults import Malformed

MAX_STATE_BYTES = 16 << 20
KEEPS, SETS_ASIDE, PRUNES = "keeps", "sets-aside", "prunes"
ROLLED_BACK, RUN_BEFORE = "rolled-back", "run-before"
"""The verbs of our notes, which ``training/roster.py`` explains."""

_NOTE = re.compile(r"# tensorvfs (\S+) (\S+)((?: \S+)+)")

# Paths are bytes here, since a file from another locale need not hold UTF-8 in its escapes.
_MESSAGES = Messages(
    "tensorvfs.state",
    {
        "CheckpointState": """bytes model_checkpoint_path = 1;
            repeated bytes all_model_checkpoint_paths = 2;
            repeated double all_model_checkpoint_timestamps = 3;
            double last_preserved_timestamp = 4"""
    },
)


@dataclass
class CheckpointState:
    """The fields of TensorFlow's message of this name."""

    model_checkpoint_path: str
    all_model_checkpoint_paths: list[str] = field(default_factory=list)
    all_model_checkpoint_timestamps: list[float] = field(default_factory=list)
    last_preserved_timestamp: float = 0.0
    _notes: dict[str, dict[str, list[str]]] = field(default_factory=dict, repr=False, compare=False)
    """The words of tensorvfs's own comments, by their verb and then their subject."""


def parse_state(content: bytes) -> CheckpointState:
    from google.protobuf import text_format

    if len(content) > MAX_STATE_BYTES:
        raise Malformed(f"it is larger than {MAX_STATE_BYTES >> 20} MiB, the limit")
    try:
        lines = content.decode("utf-8-sig").splitlines()
        message = text_format.MergeLines(lines, _MESSAGES["CheckpointState"]())
    except UnicodeDecodeError as error:
        raise Malformed(f"it is not UTF-8 text (offset {error.start}); save it as that") from error
    except text_format.ParseError as error:
        raise Malformed(f"line {str(error)[:300]}") from error
    if not message.model_checkpoint_path:
        raise Malformed("it has no model_checkpoint_path")
    notes: dict[str, dict[str, list[str]]] = {}
    for note in filter(None, map(_NOTE.fullmatch, map(str.strip, lines))):
        name, *words = (unquote(w, errors="surrogateescape") for w in [note[2], *note[3].split()])
        notes.setdefault(note[1], {})[name] = words
    return CheckpointState(
        _path(message.model_checkpoint_path),
        [_path(each) for each in message.all_model_checkpoint_paths],
        list(message.all_model_checkpoint_timestamps),
        message.last_preserved_timestamp,
        notes,
    )


def encode_state(state: CheckpointState) -> bytes:
    from google.protobuf import text_format

    message = _MESSAGES["CheckpointState"](
        model_checkpoint_path=os.fsencode(state.model_checkpoint_path),
        all_model_checkpoint_paths=map(os.fsencode, state.all_model_checkpoint_paths),
        all_model_checkpoint_timestamps=state.all_model_checkpoint_timestamps,
        last_preserved_timestamp=state.last_preserved_timestamp or None,
    )
    notes = (
        " ".join(quote(word, "/:", errors="surrogateescape") for word in (verb, name, *words))
        for verb, by_name in state._notes.items()
        for name, words in by_name.items()
    )
    comments = "".join(f"# tensorvfs {note}\n" for note in notes)
    return (text_format.MessageToString(message) + comments).encode()


def _path(stored: bytes) -> str:
    if b"\0" in stored:
        raise Malformed(f"the path {stored!r} holds a null character; is a backslash not doubled?")
    return decode_name(stored)
