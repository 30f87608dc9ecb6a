"""The rules of the contract, by topic."""

from tensorvfs.testing.checks import (
    configuration,
    directories,
    errors,
    guarantees,
    hosts,
    listing,
    names,
    overrides,
    reading,
    transactions,
    versions,
    writing,
)

TOPICS = {
    "reading": reading.topic,
    "listing": listing.topic,
    "writing": writing.topic,
    "directories": directories.topic,
    "errors": errors.topic,
    "names": names.topic,
    "hosts": hosts.topic,
    "guarantees": guarantees.topic,
    "transactions": transactions.topic,
    "versions": versions.topic,
    "configuration": configuration.topic,
    "overrides": overrides.topic,
}
