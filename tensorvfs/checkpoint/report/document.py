"""What every report is made of: words that suit a page and a terminal, and a page's elements.

Pages are built as elements, so that names stay text.
"""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Iterable
from importlib.resources import files
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, tostring

from tensorvfs.base.text import printable
from tensorvfs.checkpoint.model.names import STRUCTURE_NAME, VALUE_SUFFIX

if TYPE_CHECKING:
    from tensorvfs.checkpoint.tools.comparing import Difference


def number(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Drop the ending that every TensorFlow 2 variable has, unless two names would be the same."""
    short = {name: name.removesuffix(VALUE_SUFFIX) for name in names}
    return {name: brief if brief and brief not in short else name for name, brief in short.items()}


def describe_difference(difference: Difference) -> str:
    (first_type, second_type), (first_shape, second_shape) = difference.dtypes, difference.shapes
    if first_shape is None or second_shape is None:
        return difference.status
    if difference.name == STRUCTURE_NAME and difference.status != "same":
        return "the containers, or the types of their items"
    if difference.status == "not examined":
        return f"not examined: {first_type} cannot be read"
    if first_shape != second_shape:
        return f"shape {first_shape} vs {second_shape}"
    facts = [f"dtype {first_type} vs {second_type}"] if difference.status == "dtype" else []
    if difference.differing:
        facts.append(f"{difference.differing:,} of {math.prod(first_shape):,} values")
    return ", ".join(facts) or ("within tolerance" if difference.max_error else "same")


def new_page(title: str, uris: Iterable[str], script: str = "") -> tuple[Element, Element]:
    """Return a page that may load nothing and run only this script, and its body."""
    page = Element("html", lang="en")
    head = add(page, "head")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    policy += f"; script-src 'sha256-{digest}'" if script else ""
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": policy})
    add(head, "title", title)
    SubElement(head, "style").text = resource("page.css")
    body = add(page, "body")
    add(body, "h1", title)
    for uri in uris:
        add(body, "p", uri, "uri")
    return page, body


def add(parent: Element, tag: str, text: str = "", kind: str = "", **attributes: str) -> Element:
    shown = {name: printable(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, shown | ({"class": kind} if kind else {}))
    element.text = printable(text)
    return element


def resource(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")


def as_html(page: Element) -> str:
    return "<!doctype html>\n" + tostring(page, "unicode", method="html")
