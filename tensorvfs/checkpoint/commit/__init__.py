"""The one protocol by which checkpoints appear, are replaced and are deleted."""
