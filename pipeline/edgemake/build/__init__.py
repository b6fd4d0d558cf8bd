"""Checking a recipe, the graph of its stages, and publishing to a folder."""
