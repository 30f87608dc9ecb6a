"""What the S3 and GCS plugins share: a filesystem over a flat store of objects.

``filesystem`` builds the table on the few requests of a ``store.Store``. A backend supplies those
through a ``client.Client``, which retries them over a ``transport.Transport``: the one place where
it uses s3fs or gcsfs.
"""
