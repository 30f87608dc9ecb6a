"""Object stores on loopback, for tests and benchmarks.

Each is a context manager that makes the bucket ``bucket`` and points the environment at itself,
so that subprocesses reach it too.
"""

from tests.servers.azure import azurite
from tests.servers.fake_gcs_api import fake_gcs
from tests.servers.programs import gcs_emulator, minio, moto, seaweedfs

__all__ = ["azurite", "fake_gcs", "gcs_emulator", "minio", "moto", "seaweedfs"]
