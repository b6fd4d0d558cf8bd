"""Importing this loads ExecuTorch's runtime without torch. It is for a `Stage` that `loads` it."""

from edgemake.runtime.native import do_without_torch, runtime

do_without_torch()
runtime()
