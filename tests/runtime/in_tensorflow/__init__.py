"""Programs that call ``install()``, which cannot be undone, so each runs in its own process."""
