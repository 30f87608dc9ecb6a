"""What every page is made of. Pages are built as elements, so that names stay text."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable
from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement, tostring

from tensorvfs.base.text import printable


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
