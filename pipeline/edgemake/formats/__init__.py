"""Bytes to data and back: checkpoints, programs, flat files and manifests."""
