"""``tvfs plugins``: list, start and check filesystem plugins."""

from __future__ import annotations

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

import tensorvfs
from tensorvfs.cli.output import counted, print_error, print_json, print_table, printable

if TYPE_CHECKING:
    from tensorvfs.loader.survey import SchemeSummary
    from tensorvfs.testing import Report

_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


@click.group(invoke_without_command=True)
@_json_option
@click.pass_context
def plugins(context: click.Context, as_json: bool) -> None:
    """List the schemes, start a plugin, or check one.

    With no command, show each scheme's source, version and guarantees, or why it failed to load.
    Any other protocol that fsspec knows, such as zip or sftp, is a scheme too.
    """
    if context.invoked_subcommand:
        return
    from tensorvfs.loader import survey
    from tensorvfs.loader.registry import default_registry

    summaries = [survey.summarize(default_registry, each) for each in default_registry.schemes()]
    summaries = [
        replace(each, version=tensorvfs.__version__) if each.source == "built-in" else each
        for each in summaries
    ]
    problems = survey.problems(default_registry)
    if as_json:
        print_json({"schemes": [asdict(each) for each in summaries], "problems": problems})
        return
    print_table(("SCHEME", "SOURCE", "VERSION", "GUARANTEES"), map(_row, summaries))
    for problem in [*(each.error for each in summaries if each.error), *problems]:
        print_error(problem, "warning")


def _row(summary: SchemeSummary) -> tuple[str, ...]:
    traits = summary.guarantees if summary.writable else ["read-only", *summary.guarantees]
    last = "failed to load" if summary.error else ", ".join(traits) or "none"
    return summary.scheme, summary.source, summary.version or "-", last


@plugins.command()
@click.argument("name")
@click.option(
    "--into",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="The folder to create the package in.",
)
def new(name: str, into: Path) -> None:
    """Write an installable package with a working plugin for NAME://."""
    from tensorvfs.testing.scaffold import write_package

    folder = printable(shlex.quote(str(write_package(name, into))))
    click.echo(f"Created {folder}. To try it:\n")
    click.echo(
        f'  cd {folder}\n  pip install -e ".[test]"\n  pytest\n  tvfs plugins check {name}://'
    )


@plugins.command()
@click.argument("uri")
@click.option("--read-only", is_flag=True, help="Change nothing; check against what is there.")
@_json_option
@click.pass_context
def check(context: click.Context, uri: str, read_only: bool, as_json: bool) -> None:
    """Run the conformance suite on the filesystem that serves URI.

    It works in a scratch folder that it creates under URI and then removes. A plugin that cannot
    write is checked against the files that are there. The exit status is 1 if a rule is broken.
    """
    from tensorvfs.testing import check_filesystem

    report = check_filesystem(uri, read_only=read_only)
    if as_json:
        failures = [
            {"operations": each.operations, "rule": each.rule, "detail": each.detail}
            for each in report.failures
        ]
        document = {"uri": report.uri, "read_only": report.read_only}
        print_json(document | {"operations": report.operations, "failures": failures})
    else:
        _print_report(report)
    if report.failures:
        context.exit(1)


def _print_report(report: Report) -> None:
    broken = {name: each.rule for each in report.failures[::-1] for name in each.operations}
    rows = ((name, status, broken.get(name, "")) for name, status in report.operations.items())
    print_table(("OPERATION", "STATUS", "BROKEN RULE" if broken else ""), rows)
    for failure in report.failures:
        click.secho(f"\n{', '.join(failure.operations)}: {failure.rule}", fg="red")
        click.echo(f"  {printable(failure.detail)}")
    kept = sum(each.outcome == "passed" for each in report.results)
    manner = " in a read-only run" if report.read_only else ""
    click.echo(f"\n{counted(kept, 'rule')} kept and {len(report.failures)} broken{manner}.")
