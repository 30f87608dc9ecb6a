"""``tvfs rm`` and ``mkdir``."""

from __future__ import annotations

import click

from tensorvfs.cli.arguments import URI, exclude_option, include_option, recursive_option
from tensorvfs.cli.reporting import changing, looking, reporting_options
from tensorvfs.files.location import Location
from tensorvfs.transfer.removal import remove


@click.command()
@click.argument("uris", nargs=-1, required=True, type=URI)
@recursive_option("Delete folders and everything in them.")
@click.option("-f", "--force", is_flag=True, help="Do not fail if a path does not exist.")
@click.option(
    "--no-preserve-root", is_flag=True, help="Allow -r on a whole bucket, or on the root of a disk."
)
@include_option
@exclude_option
@reporting_options
def rm(
    uris: tuple[str, ...],
    recursive: bool,
    force: bool,
    no_preserve_root: bool,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    **reporting: bool,
) -> None:
    """Delete files and folders.

    With --include or --exclude, only the files that the filters let through are deleted. Deleting
    a link leaves what it points to. A bucket itself is never deleted.

    \b
    Examples:
      tvfs rm s3://bucket/notes.txt
      tvfs rm 's3://bucket/runs/**/*.tmp' --dry-run
      tvfs rm -r gs://bucket/runs/7
      tvfs rm -r gs://bucket/runs --include '*.log' --exclude 'best/'
    """
    with changing(uris[0], **reporting) as journal:
        remove(
            uris,
            journal,
            recursive=recursive,
            missing_ok=force,
            preserve_root=not no_preserve_root,
            exclude=exclude,
            include=include,
            itemize=not reporting["quiet"] or reporting["as_json"],
        )


@click.command()
@click.argument("uris", nargs=-1, required=True, type=URI)
@click.option(
    "-p",
    "--parents",
    is_flag=True,
    help="Create missing parent folders too, and do not fail if the folder exists.",
)
def mkdir(uris: tuple[str, ...], parents: bool) -> None:
    """Create folders.

    On an object store, this writes an empty object that stands for the folder. It never creates a
    bucket.

    \b
    Example:
      tvfs mkdir -p s3://bucket/runs/8/logs
    """
    with looking() as journal:
        for uri in uris:
            with journal.attempt(uri):
                location = Location.of(uri)
                filesystem = location.filesystem
                create = filesystem.recursively_create_dir if parents else filesystem.create_dir
                create(location.path)
