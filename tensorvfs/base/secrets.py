"""Keeps what grants access out of text that people read."""

from __future__ import annotations

import re

HIDDEN = "<hidden>"

# A URL that went through pathlib has one slash left after its scheme.
_PASSWORD = re.compile(
    r"""(://?[^/\s:]*:)  # A login may be an e-mail address.
    (?!:|\d*/)  # Digits before a slash are a port.
    (?: [^\s@]*+  # People paste passwords with a raw / or @ in them,
      | (?!\s|\d+[:,]\s) (?: \\. | (?!:/)[^\\"@\n] )*+  # or a space, within a line or JSON text.
    ) (?=@)
    (?: @ (?: [^/\s@]*+(?=@) | [^/:"@\n]*+(?=@) ) )*+""",
    re.VERBOSE,
)
# A lone name before the @ is a token on the web, and a login or a container elsewhere.
_WEB_TOKEN = re.compile(r"(\bhttps?://?)[^/\s:@]+(?=@)", re.IGNORECASE)
# An escaped character stays whole, so that JSON is still JSON with its secrets hidden.
_QUERY = re.compile(r"""(:/[^\s?]*\?)((?:\\\S|[^\s'":]|:(?![:\s]|\Z))+)""")
_PARAMETER = re.compile(r"(?<![^&])([\w.%-]+)=[^&]+")
_SECRET_NAME = re.compile(r"sig|token|secret|pass|pwd|key|cred|auth|jwt|hmac", re.IGNORECASE)
_HARMLESS_ON_THE_WEB = {
    *("alt", "blockid", "comp", "delimiter", "download", "encoding-type", "fields", "generation"),
    *("ifGenerationMatch", "list-type", "max-keys", "maxResults", "maxresults", "name"),
    *("partNumber", "prefix", "restype", "uploadType", "versionId"),
}


def hide_secrets(text: str) -> str:
    """Hide the passwords of the URIs in a text, and the signatures and tokens in their queries.

    A web server may call its token anything, so there only well-known parameters are shown.
    """
    if ":/" not in text or not ("@" in text or "?" in text):
        return text
    for pattern in (_PASSWORD, _WEB_TOKEN):
        text = pattern.sub(lambda match: match[1] + HIDDEN, text)  # A template fails at exit.
    return _QUERY.sub(_hide_in_query, text)


def _hide_in_query(url: re.Match[str]) -> str:
    is_web = re.search(r"https?:/", url.string[max(0, url.start() - 5) : url.end(1)], re.IGNORECASE)

    def hide(parameter: re.Match[str]) -> str:
        name = parameter[1]
        is_secret = name not in _HARMLESS_ON_THE_WEB if is_web else _SECRET_NAME.search(name)
        return f"{name}={HIDDEN}" if is_secret else parameter[0]

    return url[1] + _PARAMETER.sub(hide, url[2])
