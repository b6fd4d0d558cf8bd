"""The graph in PyTorch."""
