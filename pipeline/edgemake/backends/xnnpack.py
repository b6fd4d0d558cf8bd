"""ExecuTorch's optimized CPU target, with fused attention."""

from edgemake.backends.cpu import CpuBackend

BACKEND = CpuBackend("xnnpack", True, ("none", "8da8w", "8da4w", "qc4w"), ("fp32", "fp16"))
