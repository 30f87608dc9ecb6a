"""Which formats there are, and the order in which they are asked."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from tensorvfs.checkpoint.formats import ENTRY_POINT_GROUP
from tensorvfs.checkpoint.formats.contract import Format, Match
from tensorvfs.checkpoint.formats.dcp.format import DcpFormat
from tensorvfs.checkpoint.formats.gguf import GgufFormat
from tensorvfs.checkpoint.formats.keras.format import KerasFormat
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.npz import NpzFormat
from tensorvfs.checkpoint.formats.onnx import OnnxFormat
from tensorvfs.checkpoint.formats.orbax.flax import FlaxFormat
from tensorvfs.checkpoint.formats.orbax.format import OrbaxFormat
from tensorvfs.checkpoint.formats.probe import Probe, files_of, location_of
from tensorvfs.checkpoint.formats.safetensors import SafetensorsFormat
from tensorvfs.checkpoint.formats.tensorflow.v1 import V1Format
from tensorvfs.checkpoint.formats.tensorflow.v2 import V2Format
from tensorvfs.checkpoint.formats.torch.format import TorchFormat
from tensorvfs.errors import AlreadyExistsError, InvalidArgumentError
from tensorvfs.files.location import Location
from tensorvfs.loader.registry import loading

V1, V2 = V1Format(), V2Format()

_BY_CONTENT = (
    *(DcpFormat(), SafetensorsFormat(), TorchFormat(), KerasFormat(), NpzFormat(), V1),
    *(OrbaxFormat(), GgufFormat(), OnnxFormat(), FlaxFormat()),
)
_registered: dict[str, Format] = {}
_from_plugins: set[str] = set()


class Found(NamedTuple):
    """A checkpoint whose format is known. Looking for it may have opened files."""

    format: Format
    match: Match

    @property
    def location(self) -> Location:
        return location_of(self.match.probe)

    def close(self) -> None:
        files_of(self.match.probe).close()


def register_format(format: Format | type[Format], *, replace: bool = False) -> None:
    """Let ``load_checkpoint`` and every tool read a format. See ``tensorvfs.format_api``."""
    format = _validated(format)
    if format.name in {each.name for each in _BY_CONTENT}:
        raise AlreadyExistsError(f"the format {format.name!r} is built in; choose another name")
    running = loading.get()
    is_rerun = running and format.name in _from_plugins
    if format.name in _registered and not (replace or is_rerun):
        raise AlreadyExistsError(f"the format {format.name!r} is taken; pass replace=True")
    _registered[format.name] = format
    if running:
        loader, plugin = running
        loader.keep(plugin)
        _from_plugins.add(format.name)
    else:
        _from_plugins.discard(format.name)


def registrations() -> dict[str, Format]:
    """Return the formats that a worker has to be sent. It runs the plugin files itself."""
    return {name: each for name, each in _registered.items() if name not in _from_plugins}


def adopt(formats: Mapping[str, Format]) -> None:
    """Take on another process's registrations."""
    _registered.update(formats)


def is_claimed(name: str) -> bool:
    """Tell whether a name ends as the files of some format do."""
    return any(name.lower().endswith(each.suffixes) for each in _at_hand())


def may_be_checkpoint(name: str) -> bool:
    """As ``is_claimed``, but with the endings that PyTorch's files share with other things."""
    return is_claimed(name) or name.endswith((".ckpt", ".pt.tar", ".pth.tar"))


def writable() -> dict[str, Format]:
    """Return the formats that can be written, by name. Entry points are not loaded for this."""
    return {each.name: each for each in (V2, *_at_hand()) if type(each).writer is not Format.writer}


def writable_named(name: str) -> Format:
    formats = writable()
    if name not in formats:
        formats |= {each.name: each for each in _installed() if each.writer()}
    if name not in formats:
        raise InvalidArgumentError(f"the format is one of {', '.join(formats)}, not {name!r}")
    return formats[name]


def writable_for(name: str) -> Format | None:
    """Return the format that a name's suffix asks for, if that can be written."""
    others = _installed() if "." in name and not is_claimed(name) else []
    for format in (*_at_hand(), *others):
        if name.lower().endswith(format.suffixes) and format.writer():
            return format
    return None


def layouts(*, installed: bool = True) -> list[Layout]:
    """Return the layouts of all formats. The first that knows a file is the one that counts."""
    formats = (*_registered.values(), V2, *_BY_CONTENT, *(_installed() if installed else ()))
    return list(dict.fromkeys(each.layout for each in formats if each.layout))


def commit_marks() -> dict[str, Format]:
    """Return the patterns for files that mark a folder as finished, in the order to write them."""
    return {pattern: each for each in _at_hand() for pattern in each.commit_marks}


def detect(probe: Probe, format_name: str | None = None) -> Found | None:
    """Ask the formats, or just those of one name, until one knows the path."""
    for format in _likeliest_first(probe):
        if format_name in (None, format.name):
            with probe.naming_faults():
                match = format.detect(probe)
            if match:
                return Found(format, match)
    return None


def _likeliest_first(probe: Probe) -> Iterator[Format]:
    known = _at_hand()
    claiming = [each for each in known if probe.name.lower().endswith(each.suffixes)]
    yield from claiming
    yield V2  # Its prefix is no file, so asking the others first would cost a request.
    if not (probe.name and probe.is_folder):  # A folder is asked about later, by the empty name.
        yield from (each for each in known if each not in claiming)
        yield from _installed()


def _at_hand() -> list[Format]:
    return [*_registered.values(), *_BY_CONTENT]


@cache
def _installed() -> list[Format]:
    from importlib.metadata import entry_points

    formats = []
    for point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            formats.append(_validated(point.load()))
        except Exception as error:  # One broken package must not take the other formats with it.
            warnings.warn(f"cannot load the format {point.value}: {error}", stacklevel=2)
    return formats


def _validated(format: Format | type[Format]) -> Format:
    try:
        instance = format() if isinstance(format, type) else format
    except TypeError as error:
        raise InvalidArgumentError(f"{format!r} is not a usable format: {error}") from error
    if not isinstance(instance, Format):
        raise InvalidArgumentError(f"{format!r} does not derive from tensorvfs.format_api.Format")
    if not isinstance(getattr(instance, "name", None), str):
        raise InvalidArgumentError(f"the format {type(instance).__name__} needs a name")
    if not isinstance(instance.suffixes, tuple):
        raise InvalidArgumentError(f"the suffixes of the format {instance.name!r} must be a tuple")
    return instance
