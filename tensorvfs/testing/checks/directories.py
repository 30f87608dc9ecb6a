"""Creating, deleting and moving directories."""

from __future__ import annotations

from tensorvfs.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensorvfs.filesystem_api import paths
from tensorvfs.testing.trial import Topic, Trial, raises, same

topic = Topic(writes=True)


@topic.check("create_dir")
def creates_directories(trial: Trial) -> None:
    """A new directory exists, is empty, and is listed in its parent as a directory."""
    top = trial.folder()
    path = paths.join(top, "new")
    trial.filesystem.create_dir(path)
    same(trial.filesystem.is_directory(path), True, "is_directory")
    same(trial.filesystem.get_children(path), [], "its listing")
    listed = [
        (name, each.is_directory) for name, each in trial.filesystem.scan(top, recursive=True)
    ]
    same(listed, [("new", True)], "its parent's scan")


@topic.check("recursively_create_dir")
def creates_parents(trial: Trial) -> None:
    """It creates every missing level, and is content with a directory that exists."""
    top = trial.folder({"kept": b"1"})
    for relative in ("a/b/c", "a/b/c", "a"):
        trial.filesystem.recursively_create_dir(paths.join(top, relative))
    trial.filesystem.recursively_create_dir(top)
    found = sorted(name for name, _ in trial.filesystem.scan(top, recursive=True))
    same(found, ["a", "a/b", "a/b/c", "kept"], "the tree")


@topic.check("delete_dir")
def deletes_directories(trial: Trial) -> None:
    """A directory outlives its last file, and can then be deleted."""
    path = paths.join(trial.folder(), "new")
    trial.filesystem.create_dir(path)
    trial.write(paths.join(path, "file"), b"1")
    trial.filesystem.delete_file(paths.join(path, "file"))
    trial.filesystem.delete_dir(path)
    same(trial.filesystem.path_exists(path), False, "path_exists after the delete")


@topic.check("delete_recursively")
def deletes_trees(trial: Trial) -> None:
    """It deletes a tree or a file, and spares names that only start the same."""
    top = trial.folder({"a/1": b"1", "a/b/2": b"2", "ab/3": b"3", "a.txt": b"4", "f": b"5"})
    if trial.filesystem.implements("create_dir"):
        trial.filesystem.create_dir(paths.join(top, "a/empty"))
    for name in ("a", "f"):
        trial.filesystem.delete_recursively(paths.join(top, name))
        same(trial.filesystem.path_exists(paths.join(top, name)), False, f"path_exists of {name}")
    same(trial.tree(top), {"ab/3": b"3", "a.txt": b"4"}, "what is left")


@topic.check("delete_recursively")
def counts_what_is_left(trial: Trial) -> None:
    """If it cannot start, its error counts 0 undeleted files and 1 directory."""
    with raises(NotFoundError, "deleting a missing tree") as caught:
        trial.filesystem.delete_recursively(trial.new_file())
    same((caught[0].undeleted_files, caught[0].undeleted_dirs), (0, 1), "the count")


@topic.check("rename_dir")
def moves_trees(trial: Trial) -> None:
    """It moves a whole tree onto a free name or an empty directory, and nothing beside it."""
    top = trial.folder({"a/1": b"1", "a/sub/2": b"2", "ab": b"3"})
    a, b, c = (paths.join(top, name) for name in "abc")
    trial.filesystem.rename_dir(a, b)
    if trial.filesystem.implements("create_dir"):
        trial.filesystem.create_dir(c)
    trial.filesystem.rename_dir(b, c)
    same(trial.tree(top), {"c/1": b"1", "c/sub/2": b"2", "ab": b"3"}, "the tree")
    same(trial.filesystem.paths_exist([a, b]), [False, False], "whether the old names exist")


@topic.check("rename_dir")
def moves_safely(trial: Trial) -> None:
    """It refuses a target inside the source, or one that holds something, and changes nothing."""
    content = {"a/1": b"1", "b/2": b"2"}
    top = trial.folder(content)
    source = paths.join(top, "a")
    with raises(InvalidArgumentError, "a move into itself"):
        trial.filesystem.rename_dir(source, paths.join(source, "inside"))
    for target in ("b", "b/2"):
        with raises(FailedPreconditionError, f"a move onto {target}"):
            trial.filesystem.rename_dir(source, paths.join(top, target))
    same(trial.tree(top), content, "the tree")
