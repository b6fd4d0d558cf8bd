"""Proving an artifact before it is published."""
