"""What the builds share that trace the interpreter, and let ExecuTorch's compiler lower that."""
