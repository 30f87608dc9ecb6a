"""How accounts and blobs are named."""

from __future__ import annotations

import re
from urllib.parse import quote, unquote

from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.plugins.object_store.store import UNVERSIONED, Key

# Credentials go to the host that a URI names, so it has to be one of Microsoft's.
ACCOUNT_HOST = re.compile(
    r"(?P<account>[a-z0-9-]+)\.(?:dfs|blob)\.(?P<cloud>core\.windows\.net|core\.chinacloudapi\.cn"
    r"|core\.usgovcloudapi\.net|fabric\.microsoft\.com)",
    re.IGNORECASE | re.ASCII,
)
_RESPELLED = re.compile(r"\\|(^|/)\.\.?(/|$)")
_VERSION = re.compile(r"(?<=[^/])\?versionid=([^/]+)\Z")


def account_at(host: str) -> tuple[str, str]:
    """Return the name and the blob endpoint of the account that a URI names after its ``@``."""
    match = ACCOUNT_HOST.fullmatch(host.lower())
    if not match:
        raise InvalidArgumentError(
            f"{host!r} is not a storage account's host, such as account.dfs.core.windows.net; "
            "for another server, name the container alone and set the option az.endpoint"
        )
    return match["account"], f"https://{match['account']}.blob.{match['cloud']}"


def container_of(bucket: str) -> str:
    return bucket.partition("@")[0]


def split_version(key: Key) -> tuple[str, str]:
    """Return a blob's name and the version asked for, also with adlfs's ``name?versionid=ID``."""
    if key.version_id:
        return key.name, "" if key.version_id == UNVERSIONED else key.version_id
    match = _VERSION.search(key.name)
    return (key.name[: match.start()], unquote(match[1])) if match else (key.name, "")


def url_target(key: Key, query: str = "") -> str:
    """Return the path and query of a blob or container below its account's endpoint."""
    name, version = split_version(key)
    if _RESPELLED.search(name):
        raise InvalidArgumentError(
            "Azure would take this for another blob: it reads \\ as /, and resolves . and .."
        )
    if version:
        query += f"{'&' if query else '?'}versionid={quote(version, safe='')}"
    return f"/{container_of(key.bucket)}" + (f"/{quote(name)}" if name else "") + query
