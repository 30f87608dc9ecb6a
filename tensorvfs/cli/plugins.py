"""``tvfs plugins``: list, start and check filesystem plugins."""

from __future__ import annotations

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

import tensorvfs
from tensorvfs.cli.arguments import json_option
from tensorvfs.cli.output import (
    counted,
    print_error,
    print_json,
    print_table,
    printable,
    step_progress,
)
from tensorvfs.loader import survey
from tensorvfs.loader.registry import default_registry

if TYPE_CHECKING:
    from tensorvfs.testing import Report
    from tensorvfs.testing.conformance import Result


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def plugins(context: click.Context, as_json: bool) -> None:
    """List the available schemes, or create or test a filesystem plugin.

    With no command, it shows where each scheme comes from, its version and what it guarantees, or
    why it failed to load. Every protocol that fsspec knows, such as zip or sftp, works as a scheme
    too, though it is not listed.
    """
    if context.invoked_subcommand:
        return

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


def _row(summary: survey.SchemeSummary) -> tuple[str, ...]:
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
    """Create a Python package with a working plugin for NAME://, as a starting point."""
    from tensorvfs.testing.scaffold import write_package

    folder = printable(shlex.quote(str(write_package(name, into))))
    click.echo(f"Created {folder}. To try it:\n")
    click.echo(
        f'  cd {folder}\n  pip install -e ".[test]"\n  pytest\n  tvfs plugins check {name}://'
    )


@plugins.command()
@click.argument("uri")
@click.option(
    "--read-only", is_flag=True, help="Write nothing, and test with the files that are at URI."
)
@click.option(
    "--rule",
    "rules",
    multiple=True,
    metavar="NAME",
    help="Test only this rule, topic or operation. `tvfs plugins rules` lists them.",
)
@click.option("-v", "--verbose", is_flag=True, help="Print each rule's name as it starts.")
@json_option
@click.pass_context
def check(
    context: click.Context,
    uri: str,
    read_only: bool,
    rules: tuple[str, ...],
    verbose: bool,
    as_json: bool,
) -> None:
    """Test whether the plugin that serves URI follows the rules for filesystems.

    It works in a scratch folder that it creates under URI and then removes. A plugin that cannot
    write is checked against the files that are there. The exit status is 1 if a rule is broken.
    """
    from tensorvfs.testing import check_filesystem

    with step_progress(verbose) as progress:
        report = check_filesystem(uri, read_only=read_only, rules=rules or None, progress=progress)
    if as_json:
        print_json(
            {
                "uri": report.uri,
                "read_only": report.read_only,
                "operations": report.operations,
                "failures": [_as_json(each) for each in report.failures],
                "warnings": [_as_json(each) for each in report.warnings],
            }
        )
    else:
        _print_report(report, explain_skips=bool(rules))
    if report.failures:
        context.exit(1)


def _as_json(result: Result) -> dict[str, object]:
    return {key: getattr(result, key) for key in ("name", "operations", "rule", "detail")}


def _print_report(report: Report, *, explain_skips: bool) -> None:
    broken = {name: each.rule for each in report.failures[::-1] for name in each.operations}
    rows = ((name, status, broken.get(name, "")) for name, status in report.operations.items())
    print_table(("OPERATION", "STATUS", "BROKEN RULE" if broken else ""), rows)
    untried = [each for each in report.results if each.outcome in ("skipped", "unsupported")]
    for results, colour in (
        (untried if explain_skips else [], None),
        (report.warnings, "yellow"),
        (report.failures, "red"),
    ):
        for result in results:
            again = f" (--rule {result.name})" if result.name else ""
            click.secho(f"\n{', '.join(result.operations)}: {result.rule}{again}", fg=colour)
            click.echo(f"  {printable(result.detail)}")
    kept = sum(each.outcome == "passed" for each in report.results)
    manner = " in a read-only run" if report.read_only else ""
    doubts = f", with {counted(len(report.warnings), 'warning')}" if report.warnings else ""
    click.echo(f"\n{counted(kept, 'rule')} kept and {len(report.failures)} broken{manner}{doubts}.")


@plugins.command(name="rules")
def list_rules() -> None:
    """List the rules that `tvfs plugins check` tries."""
    from tensorvfs.testing.checks import TOPICS

    rows = ((check.name, topic, check.rule) for topic in TOPICS for check in TOPICS[topic])
    print_table(("NAME", "TOPIC", "RULE"), rows)
