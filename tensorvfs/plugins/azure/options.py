"""The options of ``az://``, with the variables of Azure's command line and of adlfs."""

from __future__ import annotations

from dataclasses import replace

from tensorvfs.filesystem_api import ByteSize, Option, Options
from tensorvfs.plugins.object_store.attributes import attribute_options
from tensorvfs.plugins.object_store.options import MIB, common_options
from tensorvfs.plugins.object_store.store import PartLimits

LIMITS = PartLimits(largest_part=4000 * MIB, most_parts=50_000, most_base_parts=40_000)


def _text(name: str, description: str, *variables: str, secret: bool = False) -> Option:
    environment = tuple(f"AZURE_STORAGE_{each}" for each in variables)
    return Option(name, str, None, description, environment=environment, secret=secret)


OPTIONS = (
    _text("account_name", "The storage account.", "ACCOUNT_NAME", "ACCOUNT"),
    _text("endpoint", "The account's URL, if it is not in the public cloud.", "SERVICE_ENDPOINT"),
    _text("connection_string", "An account with its key or SAS.", "CONNECTION_STRING", secret=True),
    _text("account_key", "A key of the account.", "ACCOUNT_KEY", "KEY", secret=True),
    _text("sas_token", "A shared access signature.", "SAS_TOKEN", secret=True),
    _text("tenant_id", "The tenant of a service principal.", "TENANT_ID"),
    _text("client_id", "The id of a service principal.", "CLIENT_ID"),
    _text("client_secret", "The secret of a service principal.", "CLIENT_SECRET", secret=True),
    Option("anonymous", bool, False, "Send no credentials, for public containers."),
    Option("storage_options", dict, None, "The same settings as adlfs names them.", secret=True),
    Option(
        "atomic_put",
        bool,
        False,
        "Always so here. Config files from when adlfs served az:// set it.",
    ),
    *attribute_options(
        kms_key_id="The encryption scope of new blobs.",
        storage_class="The access tier of new blobs: Hot, Cool, Cold or Archive.",
    ),
    Option(
        "copy_part_size",
        ByteSize,
        256 * MIB,
        "Larger blobs are copied in parallel blocks of this size.",
        minimum=MIB,
        maximum=256 * MIB,
    ),
    *(
        replace(each, maximum=LIMITS.largest_part) if each.name == "part_size" else each
        for each in common_options()
    ),
)


def is_chosen(options: Options, name: str) -> bool:
    """Tell a value that was set for tensorvfs from a default, or another tool's variable."""
    return options[name] is not None and options.describe(name).source not in (
        "default",
        *options.declared[name].environment,
    )
