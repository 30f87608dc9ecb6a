"""The bytes of each format. Nothing here knows about files or threads."""
