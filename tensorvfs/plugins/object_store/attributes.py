"""What a store keeps with an object besides its bytes, and the options that set it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import Any, Self

from tensorvfs.filesystem_api import CopyDetails, Option, Options
from tensorvfs.filesystem_api.errors import InvalidArgumentError

HEADERS = "cache-control", "content-disposition", "content-encoding", "content-language", "expires"
"""What a store repeats to whoever downloads the object."""

_TEXT_OPTIONS = "content_type", "server_side_encryption", "kms_key_id", "storage_class", "acl"
_OFFLINE = "GLACIER", "DEEP_ARCHIVE"
_METADATA_NAME = re.compile(r"[\w.-]+", re.ASCII)
_PORTABLE_NAME = re.compile(r"[a-z_][a-z0-9_]*")
"""What every store takes as a name in metadata."""

MTIME = "mtime"
GSUTIL_MTIME = "goog-reserved-file-mtime"

_SECOND = 10**9
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS = re.compile(r"-?[0-9]{1,10}(\.[0-9]{1,20})?")
_FRACTION = re.compile(r"\.([0-9]+)")


@dataclass(frozen=True, kw_only=True)
class Attributes:
    """Values are in the service's own words. None leaves the choice to the bucket."""

    content_type: str | None = None
    server_side_encryption: str | None = None
    kms_key_id: str | None = None
    storage_class: str | None = None
    acl: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    """Those of ``HEADERS`` that the object has."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    original_mtime_nsec: int | None = None
    """A file's own time, for the backend to add to the metadata as ``MTIME``."""

    @classmethod
    def from_options(cls, options: Options) -> Self:
        texts = {name: _header_text(name, options.get(name) or "") for name in _TEXT_OPTIONS}
        metadata = {}
        for name, value in (options.get("metadata") or {}).items():
            if not (isinstance(name, str) and _METADATA_NAME.fullmatch(name)):
                raise InvalidArgumentError(
                    f"a name in option 'metadata' has only letters, digits and . _ -, not {name!r}"
                )
            metadata[name.lower()] = _header_text("metadata", value)
        given: dict[str, Any] = {name: text for name, text in texts.items() if text}
        return cls(metadata=metadata, **given)

    @classmethod
    def of_copy(cls, details: CopyDetails) -> Attributes:
        """Return what a copy keeps. From another service, that is what any store can hold."""
        source = details.attributes
        kept = cls(
            content_type=source.get("content_type"),
            headers={n: text for n in HEADERS if (text := source.get(n.replace("-", "_")))},
            metadata=source.get("metadata", {}),
            original_mtime_nsec=details.original_mtime_nsec,
        )
        if details.is_same_service:
            return replace(kept, tags=source.get("tags", {}))
        portable = {
            name.lower(): text
            for name, text in kept.without_file_time().metadata.items()
            if _PORTABLE_NAME.fullmatch(name.lower()) and _fits_header(text)
        }
        return replace(kept, metadata=portable)

    @property
    def fit_headers(self) -> bool:
        """Whether they can travel in headers. GCS holds any text as metadata."""
        return all(
            _METADATA_NAME.fullmatch(k) and _fits_header(v) for k, v in self.metadata.items()
        )

    def over(self, kept: Attributes, name: str) -> Attributes:
        """Return an object's attributes: these where they are set, else those that it keeps."""
        chosen = {each: value for each in _TEXT_OPTIONS if (value := getattr(self, each))}
        if self.server_side_encryption not in (None, kept.server_side_encryption):
            chosen.setdefault("kms_key_id", None)  # It belongs to the other kind of encryption.
        elif self.kms_key_id and not kept.kms_key_id:
            chosen.setdefault("server_side_encryption", None)  # That kind takes no key.
        chosen.setdefault("content_type", kept.content_type or guess_type(name))
        return replace(kept, metadata={**kept.metadata, **self.metadata}, **chosen)

    def in_another_bucket(self) -> Attributes:
        """Return what a copy keeps there. Keys and classes are each bucket's own choice."""
        return replace(self, server_side_encryption=None, kms_key_id=None, storage_class=None)

    def unarchived(self) -> Attributes:
        """Return what is kept of an object that was restored, and must not need that again."""
        return replace(self, storage_class=None) if self.storage_class in _OFFLINE else self

    def without_file_time(self) -> Attributes:
        """Return what an object keeps when it is appended to, which makes that time wrong."""
        metadata = {k: v for k, v in self.metadata.items() if k not in (MTIME, GSUTIL_MTIME)}
        return replace(self, metadata=metadata)

    def shown(self) -> dict[str, Any]:
        """Return those that are set, as ``Filesystem.get_attributes`` does."""
        fields = asdict(self)
        fields |= {name.replace("-", "_"): text for name, text in fields.pop("headers").items()}
        return {name: value for name, value in fields.items() if value}


def attribute_options(**descriptions: str) -> tuple[Option, ...]:
    """Return the options for what every store keeps, and for the other attributes of one."""
    return (
        *(Option(name, str, None, description) for name, description in descriptions.items()),
        Option("content_type", str, None, "The type of new objects, instead of a guess by name."),
        Option("metadata", dict, None, "Names and texts to store with new objects."),
    )


def guess_type(name: str) -> str:
    """Go by the last suffix alone, since ``a.json.gz`` holds no JSON until it is inflated."""
    suffix = posixpath.splitext(name)[1].lower()
    return (suffix and _types().get(suffix)) or "application/octet-stream"


@cache
def _types() -> dict[str, str]:
    import mimetypes

    return mimetypes.MimeTypes().types_map[True]  # Python's own table, which no machine alters.


def _fits_header(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _header_text(option: str, value: object) -> str:
    if isinstance(value, int | float):
        value = str(value).lower()
    if not (isinstance(value, str) and _fits_header(value.strip())):
        raise InvalidArgumentError(
            f"option {option!r} travels in a header, so it takes one line of ASCII, not {value!r}"
        )
    return value.strip()


# A file's own time in an object's metadata, under the name and in the forms that rclone uses


def format_seconds(nanoseconds: int) -> str:
    """Return the form for S3, as in ``1700000000.25``."""
    return f"{Decimal(nanoseconds).scaleb(-9).normalize():f}"


def parse_seconds(text: str) -> int | None:
    return int(Decimal(text).scaleb(9)) if _SECONDS.fullmatch(text) else None


def format_rfc3339(nanoseconds: int) -> str:
    """Return the form for GCS and Azure, as in ``2023-11-14T22:13:20.250000000Z``."""
    seconds, fraction = divmod(nanoseconds, _SECOND)
    return f"{_EPOCH + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S}.{fraction:09d}Z"


def parse_rfc3339(text: str) -> int | None:
    try:
        seconds = (datetime.fromisoformat(text) - _EPOCH) // timedelta(seconds=1)
    except (ValueError, TypeError):  # The latter has no time zone.
        return None
    fraction = _FRACTION.search(text)
    return seconds * _SECOND + (int(fraction[1][:9].ljust(9, "0")) if fraction else 0)
