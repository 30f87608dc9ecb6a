"""``az://``, ``abfs://`` and ``abfss://``: Azure Blob Storage, with or without Data Lake's tree."""

from dataclasses import replace
from typing import cast

from tensorvfs.filesystem_api import Options, WritableFile, paths
from tensorvfs.plugins.azure.addresses import ACCOUNT_HOST
from tensorvfs.plugins.azure.options import OPTIONS, with_storage_options
from tensorvfs.plugins.azure.store import AzureStore
from tensorvfs.plugins.azure.uploads import AppendBlobWriter
from tensorvfs.plugins.object_store.filesystem import ObjectStoreFilesystem
from tensorvfs.plugins.object_store.store import Key


class AzureFilesystem(ObjectStoreFilesystem):
    """Azure Blob Storage. A path starts with ``container`` or ``container@account's host``."""

    declared_options = OPTIONS
    store_class = AzureStore
    guarantees = replace(ObjectStoreFilesystem.guarantees, shared_staging=True)

    def _start(self, options: Options) -> None:
        super()._start(with_storage_options(options))
        self.options = options

    @property
    def _store(self) -> AzureStore:
        return cast(AzureStore, self._session.store)

    def new_appendable_file(self, path: str) -> WritableFile:
        key, client = Key.of(path), self._store.client
        if key.can_be_file:
            blob = client.look(key)
            if blob.headers.get("x-ms-blob-type") == "AppendBlob":
                return AppendBlobWriter(client, key, blob, self._session.changing)
        return super().new_appendable_file(path)

    def translate_name(self, uri: str) -> str:
        path = paths.split_uri(uri)[1]
        host, _, rest = path.partition("/")
        container, slash, name = rest.partition("/")
        if container and ACCOUNT_HOST.fullmatch(host):
            return f"{container}@{host}{slash}{name}"
        return path

    def canonical_path(self, path: str) -> str:
        bucket, slash, name = super().canonical_path(path).partition("/")
        return self._store.canonical_bucket(bucket) + slash + name
