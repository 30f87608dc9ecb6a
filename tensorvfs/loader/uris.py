"""URIs as programs really pass them: as text, as a ``UPath``, or mangled by ``pathlib``."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.errors import InvalidArgumentError

# One letter is a drive on Windows.
_SCHEME_AS_FOLDER = re.compile(r"(?:^|[/\\])([A-Za-z][A-Za-z0-9+._-]+):(?=[/\\]|\Z)")
_LOGIN = {"host", "port", "username", "password"}


def uri_text(uri: paths.PathLike | Any) -> str:
    """Return a URI or local path as text. It may also be bytes, a ``Path`` or a ``UPath``."""
    if isinstance(uri, str | bytes | os.PathLike) or not hasattr(uri, "storage_options"):
        return os.fsdecode(uri)
    text, options = str(uri), dict(uri.storage_options)
    if "host" in options and options.keys() <= _LOGIN:  # Its text lacks the server.
        login = ":".join(options[name] for name in ("username", "password") if name in options)
        server = ":".join(str(options[name]) for name in ("host", "port") if name in options)
        return f"{uri.protocol}://{login}{'@' * bool(login)}{server}{uri.path}"
    if options and options != dict(type(uri)(text).storage_options):
        raise InvalidArgumentError(
            f"this UPath has storage options ({', '.join(options)}), which tensorvfs would not "
            "use; give it none, and set them with tensorvfs.configure",
            uri=text,
        )
    if uri.protocol == "tvfs":
        scheme, _, rest = text.removeprefix("tvfs://").partition("/")
        return f"{scheme}://{'/' * (scheme == 'file')}{rest}"
    return text


def refuse_mangled_uri(path: str, is_scheme: Callable[[str], bool]) -> None:
    """Refuse a local path that was a URI until ``pathlib`` or ``os.path`` tidied it.

    A folder that really has such a name can be reached by a path that starts above it.
    """
    for match in _SCHEME_AS_FOLDER.finditer(path) if ":" in path else ():
        is_first = match.start(1) == 0
        if is_scheme(match[1]) and (is_first or not os.path.isdir(path[: match.end()])):
            raise InvalidArgumentError(
                f"this is a local path through a folder named '{match[1]}:', but was probably "
                f"meant to start with {match[1]}://. pathlib.Path and os.path drop a URI's second "
                "slash, so keep it as text or use a UPath. For a local folder of that name, create "
                "it and give its absolute path",
                uri=path,
            )
