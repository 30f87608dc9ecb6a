"""The configuration operations. No check leaves an option changed."""

from __future__ import annotations

from tensorvfs.errors import NotFoundError
from tensorvfs.filesystem_api.options import looks_secret
from tensorvfs.testing.trial import Doubt, Topic, Trial, raises, require, same

topic = Topic()

_UNKNOWN = "tvfs_no_such_option"


@topic.check("get_filesystem_configuration", "get_filesystem_configuration_keys")
def lists_options(trial: Trial) -> None:
    """The options and their keys agree, and no secret is shown."""
    filesystem = trial.filesystem
    options = filesystem.get_filesystem_configuration()
    keys = filesystem.get_filesystem_configuration_keys()
    same(sorted(option.name for option in options), sorted(keys), "the list of names")
    for option in options:
        declared = filesystem.options.declared.get(option.name)
        if declared and declared.secret and option.value:
            require(option.value != filesystem.options[option.name], f"{option.name} is shown")


@topic.check("get_filesystem_configuration")
def marks_secrets(trial: Trial) -> None:
    """An option that grants access is declared with secret=True."""
    declared = trial.filesystem.options.declared.values()
    if names := [option.name for option in declared if looks_secret(option) and not option.secret]:
        raise Doubt(f"it is not said of {', '.join(names)}")


@topic.check("get_filesystem_configuration_option")
def gives_options(trial: Trial) -> None:
    """It gives each option as the listing does, and NotFoundError for an unknown key."""
    get = trial.filesystem.get_filesystem_configuration_option
    for option in trial.filesystem.get_filesystem_configuration():
        same(get(option.name), option, f"option {option.name}")
    with raises(NotFoundError, "getting an unknown key"):
        get(_UNKNOWN)


@topic.check("set_filesystem_configuration", "set_filesystem_configuration_option")
def sets_options(trial: Trial) -> None:
    """An option can be set to the value that it has. An unknown key gives NotFoundError."""
    filesystem = trial.filesystem
    before = filesystem.get_filesystem_configuration()
    with raises(NotFoundError, "setting an unknown key"):
        filesystem.set_filesystem_configuration_option(_UNKNOWN, 1)
    with raises(NotFoundError, "setting an unknown key among others"):
        filesystem.set_filesystem_configuration({**filesystem.options, _UNKNOWN: 1})
    for name in list(filesystem.options)[:1]:
        filesystem.set_filesystem_configuration_option(name, filesystem.options[name])
    same(filesystem.get_filesystem_configuration(), before, "the configuration afterwards")
