"""Reading and writing ExecuTorch programs."""
