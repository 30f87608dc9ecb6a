"""From a scheme to a filesystem: registry, discovery, validation and configuration."""
