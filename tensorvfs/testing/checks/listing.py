"""Listings and patterns."""

from __future__ import annotations

from itertools import islice

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.globbing import escape
from tensorvfs.testing.trial import Topic, Trial, require, same

topic = Topic()

_MOST_SCANNED = 200
_GLOB_TREE = ("a1", "a2", "b1", ".h", "a*", "d/a1", "d/e/a1", "f/a1")
_MATCHES = {
    "*": ".h a* a1 a2 b1 d f",
    "a?": "a* a1 a2",
    "a": "",
    "?": "d f",
    "[a-b]1": "a1 b1",
    "[^a]1": "b1",
    r"a\*": "a*",
    "*/a1": "d/a1 f/a1",
    "d?a1": "",
    "d/*/a*": "d/e/a1",
    "d/e": "d/e",
    "missing/*": "",
    "a1/*": "",
}


@topic.check("get_children")
def lists_bare_names(trial: Trial) -> None:
    """It gives each file and directory directly inside, once, as a bare name."""
    sample = trial.sample
    for directory in dict.fromkeys([sample.directory, *list(sample.listings)[:3]]):
        names = trial.filesystem.get_children(directory)
        require(isinstance(names, list), f"it gave a {type(names).__name__}, not a list")
        for name in names:
            require(name not in ("", ".", "..") and "/" not in name, f"it gave {name!r}")
        same(len(names), len(set(names)), "the number of names, with repeats,")
        same(sorted(names), sample.listings[directory], f"the listing of {directory}")


@topic.check("scan")
def scans_like_stat(trial: Trial) -> None:
    """It gives the names of get_children, each with the length, kind and version of stat."""
    directory = trial.sample.directory
    entries = list(trial.filesystem.scan(directory))
    same(sorted(name for name, _ in entries), trial.sample.listings[directory], "the listing")
    for name, listed in entries[:8]:
        found = trial.filesystem.stat(paths.join(directory, name))
        same(listed.is_directory, found.is_directory, f"is_directory of {name}")
        if not found.is_directory:
            same(listed.length, found.length, f"the length of {name}")
            same(listed.version or found.version, found.version, f"the version of {name}")


@topic.check("scan")
def scans_by_prefix(trial: Trial) -> None:
    """It gives just the names that start with the prefix, which may be none."""
    directory = trial.sample.directory
    names = trial.sample.listings[directory]
    for prefix in (names[-1][:2], "tvfs-no-such"):
        found = sorted(name for name, _ in trial.filesystem.scan(directory, prefix=prefix))
        same(found, [name for name in names if name.startswith(prefix)], f"the scan for {prefix}")


@topic.check("scan", guarantee="ordered_scans", writes=True)
def scans_in_order(trial: Trial) -> None:
    """A scan's names come sorted, with a directory's counted as ending in a slash."""
    top = trial.folder(dict.fromkeys(["b/y", "b/x/1", "b0", "c", "a"], b""))
    found = [name for name, _ in trial.filesystem.scan(top, recursive=True)]
    same(found, ["a", "b", "b/x", "b/x/1", "b/y", "b0", "c"], "the recursive scan")
    same([name for name, _ in trial.filesystem.scan(top)], ["a", "b", "b0", "c"], "the scan")


@topic.check("scan")
def scans_trees(trial: Trial) -> None:
    """A recursive scan gives relative names, once each, and a directory before its content."""
    sample = trial.sample
    top = sample.directory
    directories, found = {""}, []
    for name, statistics in islice(trial.filesystem.scan(top, recursive=True), _MOST_SCANNED):
        require(paths.split(name)[0] in directories, f"{name} came before its directory")
        found.append(paths.join(top, name))
        if statistics.is_directory:
            directories.add(name)
    if sample.is_complete and top == sample.top and len(found) < _MOST_SCANNED:
        known = (
            paths.join(path, name) for path, names in sample.listings.items() for name in names
        )
        same(sorted(found), sorted(known), "the tree")


@topic.check("get_matching_paths")
def matches_what_is_there(trial: Trial) -> None:
    """A star matches every name in a directory, and an escaped path matches itself."""
    sample, match = trial.sample, trial.filesystem.get_matching_paths
    children = [paths.join(sample.directory, name) for name in sample.listings[sample.directory]]
    same(match(paths.join(escape(sample.directory), "*")), children, "the match of *")
    same(match(escape(children[0])), children[:1], "the match of a path")
    same(match(escape(sample.missing) + "*"), [], "the match of a free name")


@topic.check("get_matching_paths", writes=True)
def speaks_the_dialect(trial: Trial) -> None:
    """* and ? stop at a slash, [a-z] and [^a] are classes, a backslash escapes, all must match."""
    top = trial.folder()
    for directory in ("d", "d/e", "f"):
        trial.make_dir(paths.join(top, directory))
    stored = {name for name in _GLOB_TREE if trial.write_if_legal(paths.join(top, name), b"x")}
    for pattern, names in _MATCHES.items():
        expected = [name for name in names.split() if name in stored or name not in _GLOB_TREE]
        found = trial.filesystem.get_matching_paths(paths.join(escape(top), pattern))
        same([path.removeprefix(f"{top}/") for path in found], expected, f"the match of {pattern}")
