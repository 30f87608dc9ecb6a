"""URIs that start with a host or a bucket. No check reaches any host but the one under test."""

from __future__ import annotations

from tensorvfs.errors import OpError, PermissionDeniedError, UnimplementedError
from tensorvfs.filesystem_api import paths
from tensorvfs.testing.trial import NotApplicable, Topic, Trial, require

topic = Topic()

_ADVICE = "if it is a host, subclass RemoteFilesystem"


def _first_name(trial: Trial) -> str:
    name = trial.root.path.partition("/")[0]
    if not trial.root.scheme or name in ("", ".", ".."):
        raise NotApplicable("the URI has no host")
    return name


@topic.check("is_root")
def takes_a_host_for_a_root(trial: Trial) -> None:
    """The first name in a URI is a root, which rm -r refuses, or else a name in one."""
    filesystem, name = trial.filesystem, _first_name(trial)
    if filesystem.is_root(name):
        return
    if not trial.read_only:
        trial.new_file(b"")  # In a store of keys, the name may not exist until now.
    try:
        is_listed = name in filesystem.get_children("")
    except (UnimplementedError, PermissionDeniedError) as error:
        raise NotApplicable("the top cannot be listed") from error
    except Exception:  # A plugin with hosts fails in any way when it is given none.
        is_listed = False
    require(is_listed, f"{trial.root.at(name)} is no root, and no directory lists it; {_ADVICE}")


@topic.check("translate_name")
def stays_on_its_host(trial: Trial) -> None:
    """A .. in a URI never leads to another host."""
    filesystem, name = trial.filesystem, _first_name(trial)
    if not filesystem.is_root(name):
        raise NotApplicable("the URI has no host")
    for way_up in ("..", "a/../.."):
        uri = trial.root.at(paths.join(name, f"{way_up}/other/name")).uri
        try:
            path = filesystem.translate_name(uri)
        except OpError:
            continue  # Refusing it is as good.
        require(paths.is_within(path, name), f"{uri} leads to {path}; {_ADVICE}")
