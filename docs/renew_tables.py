"""Writes the tables of docs/commands.md and docs/options.md from the code."""

import re
from pathlib import Path

import click

from tensorvfs.cli.main import tvfs
from tensorvfs.cli.options import as_typed
from tensorvfs.loader.configuration import PROCESS_OPTIONS
from tensorvfs.loader.registry import Registry
from tensorvfs.plugins.layers.cache import CacheLayer
from tensorvfs.plugins.native.options import HOST_OPTIONS

DOCS = Path(__file__).parent
MARK = "<!-- The rest of this page is generated from the code by `python -m docs.renew_tables`. -->"


def prose(text):
    """Return a help text as one line of Markdown, in which its signs stay as they are."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = (re.sub(r"[*<\[]|(?<!\w)_", r"\\\g<0>", part) for part in parts[::2])
    return "`".join(parts)


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def table(header, rows):
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [header, *rows]]
    return "\n".join(
        [f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {x} |" for x in lines[1:])]
    )


def flag_rows(context, skipped=()):
    for flag in context.command.params:
        if isinstance(flag, click.Option) and not flag.hidden and flag.name not in skipped:
            names, meaning = flag.get_help_record(context)
            yield code([names]), prose(re.sub(r"\s+\[[^]]*x[<>][^]]*]$", "", meaning))


def command_sections(parent, global_flags):
    for name in parent.command.list_commands(parent):
        command = parent.command.get_command(parent, name)
        context = click.Context(command, parent, name)
        yield f"## {context.command_path}"
        if not isinstance(command, click.Group):
            yield code([" ".join([context.command_path, *command.collect_usage_pieces(context)])])
        yield prose(command.help.partition("\b")[0])  # The examples follow the \b.
        if rows := list(flag_rows(context, global_flags)):
            yield table(["Flag", "Meaning"], rows)
        if isinstance(command, click.Group):
            yield from command_sections(context, global_flags)


def commands():
    root = click.Context(tvfs, info_name="tvfs")
    yield "## Flags of every command"
    yield "These go before or after the command's name."
    yield table(["Flag", "Meaning"], flag_rows(root, {"version"}))
    yield from command_sections(root, {flag.name for flag in tvfs.params})


def described(options):
    """Map each option's name, default and meaning to the other tools' variables that set it."""
    rows = {}
    for option in options:
        default = [] if option.default is None else [as_typed(option.type, option.default)]
        choices = f" One of {code(option.choices)}." if option.choices else ""
        row = code([option.name]), code(default), prose(option.description) + choices
        rows[row] = [getattr(variable, "name", variable) for variable in option.environment]
    return rows


def with_common_first(title, schemes):
    """Yield the options that all the schemes share, and then each scheme's own."""
    factory = Registry().factory
    groups = {name: described(factory(each).declared_options) for name, each in schemes.items()}
    first, *_ = tables = groups.values()
    common = [row for row in first if all(row in rows for rows in tables)]
    yield title, {row: [variable for rows in tables for variable in rows[row]] for row in common}
    for name, rows in groups.items():
        yield name, {row: variables for row, variables in rows.items() if row not in common}


def options():
    for title, rows in [
        ("The whole process", described(PROCESS_OPTIONS)),
        *with_common_first("Every object store", {"S3": "s3", "GCS": "gs", "Azure": "az"}),
        *with_common_first("Web servers and `hf://`", {"HTTP": "http", "HTTPS": "https"}),
        *with_common_first("Every fsspec backend", {"Zip": "zip", "SFTP": "sftp", "FTP": "ftp"}),
        ("The cache layer", described(CacheLayer.declared_options)),
        ("Native plugins", described(HOST_OPTIONS)),
    ]:
        if rows:
            yield f"## {title}"
            cells = [(*row, code(variables)) for row, variables in rows.items()]
            yield table(["Option", "Default", "Meaning", "Variables"], cells)


GENERATED = {DOCS / "commands.md": commands, DOCS / "options.md": options}


def renewed(page):
    """Return the page's own introduction, followed by its tables as the code gives them now."""
    introduction = page.read_text("utf-8").partition(MARK)[0]
    return introduction + "\n\n".join([MARK, *GENERATED[page]()]) + "\n"


if __name__ == "__main__":
    for page in GENERATED:
        page.write_text(renewed(page), "utf-8")
