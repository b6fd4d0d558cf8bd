"""Only ExecuTorch's core kernels: slow, but it loads in any build of the runtime."""

from edgemake.backends.cpu import CpuBackend

BACKEND = CpuBackend("portable", False, ("none",), ("fp32", "fp16", "bf16"), lacks=("delta_rule",))
