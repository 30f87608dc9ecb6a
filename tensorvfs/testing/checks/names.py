"""URIs and paths, and names that other systems take for patterns, queries or escapes."""

from __future__ import annotations

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.globbing import escape
from tensorvfs.testing.trial import Topic, Trial, require, same

topic = Topic()

# Each odd name has a plain neighbour here, which it would be taken for if it were interpreted.
_PLAIN = ("ab", "a b", "a")
_ODD = ("a?", "a#b", "a%62", "a[b]", "a*", "a+b", "é 名 🙂", "100%")
_ODD_DIRECTORY = "d [0] #%41+é"


@topic.check("translate_name", "format_uri")
def round_trips(trial: Trial) -> None:
    """translate_name undoes format_uri, whatever characters the path has."""
    for name in (*_ODD, f"{_ODD_DIRECTORY}/a"):
        child = trial.root.canonical().child(name)
        same(trial.filesystem.translate_name(child.uri), child.path, f"the path of {child.uri}")


@topic.check("canonical_path")
def is_canonical(trial: Trial) -> None:
    """The canonical path leads to the same file, and is its own canonical path."""
    file = trial.sample.file
    canonical = trial.filesystem.canonical_path(file.path)
    same(trial.filesystem.canonical_path(canonical), canonical, "its canonical path")
    same(trial.read(canonical), file.head, "the content there")
    other = trial.filesystem.canonical_path(trial.sample.missing)
    require(other != canonical, f"two names share {other}")


@topic.check("is_root")
def knows_the_root(trial: Trial) -> None:
    """A name within a directory is not a root."""
    same(trial.filesystem.is_root(trial.sample.missing), False, "the answer")


@topic.check("new_writable_file", "new_random_access_file", writes=True)
def stores_odd_names(trial: Trial) -> None:
    """? # % [ * +, spaces and Unicode are ordinary characters in a name."""
    top, stored = _odd_folder(trial)
    for name, content in stored.items():
        same(trial.read(paths.join(top, name)), content, f"the content of {name!r}")
    same(sorted(trial.filesystem.get_children(top)), sorted(stored), "the listing")
    for name in ("a[b]", "a%62"):
        found = [each for each, _ in trial.filesystem.scan(top, prefix=name[:2])]
        same(found, [name], f"the scan for {name[:2]!r}")
        path = paths.join(top, name)
        same(trial.filesystem.get_matching_paths(escape(path)), [path], "its escaped match")


@topic.check("copy_file", "rename_file", "delete_file", "delete_recursively", writes=True)
def changes_only_odd_names(trial: Trial) -> None:
    """An operation on a name with ? # % [ * + touches that name alone."""
    top, stored = _odd_folder(trial)
    filesystem = trial.filesystem
    for number, name in enumerate(name for name in _ODD if name in stored):
        path, content = paths.join(top, name), stored.pop(name)
        if number % 2:
            filesystem.copy_file(path, f"{path}+")
            filesystem.delete_file(path)
        else:
            filesystem.rename_file(path, f"{path}+")
        stored[f"{name}+"] = content
    same(trial.tree(top), stored, "the folder")
    filesystem.delete_recursively(top)
    same(filesystem.path_exists(top), False, "path_exists of the deleted folder")


def _odd_folder(trial: Trial) -> tuple[str, dict[str, bytes]]:
    top = paths.join(trial.folder(), _ODD_DIRECTORY)
    trial.make_dir(top)
    return top, {
        name: name.encode()
        for name in (*_PLAIN, *_ODD)
        if trial.write_if_legal(paths.join(top, name), name.encode())
    }
