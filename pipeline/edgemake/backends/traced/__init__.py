"""What the backends share that trace a part and let ExecuTorch lower it."""
