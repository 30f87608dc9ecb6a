"""Filesystems that stand in front of another: a read-only view, a rooted view, a disk cache."""
