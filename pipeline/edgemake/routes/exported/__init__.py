"""Models without a family: torch.export, torchao and ExecuTorch's partitioners build them."""
