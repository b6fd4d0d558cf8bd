"""Metrics, gates and lm-eval."""
