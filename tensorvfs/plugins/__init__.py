"""The built-in filesystems. Each uses only what a third party's plugin can."""
