"""Projects and releases, on git and DVC."""
