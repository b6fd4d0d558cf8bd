"""From a checkpoint's files to a model's description and lazy tensors."""
