"""The stage in which a task holds its family's float model to transformers."""

from typing import Any

import torch

from edgemake.engine.step import Job
from edgemake.tasks.common.model import LoadedModel
from edgemake.verify.judge import Verdict
from edgemake.verify.judge_steps import Judging


@torch.no_grad()
def judge(job: Job[Judging]) -> dict[str, Any]:
    """The subject is the model's `Setup`, and the `Opener` of its float reference."""
    (setup, opener), verdict = job.params.subject, Verdict(job)
    setup.task.judge(LoadedModel(setup, opener.open(job.files["weights"]), job.files), verdict)
    return verdict.result()
