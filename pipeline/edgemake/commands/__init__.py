"""The commands other than `check` and `build`, as functions."""
