"""Every command as a typed function. Each raises `EdgemakeError`, whose `problems` say why.

These names are the Python API, and stay. The modules behind them may move.
"""

from dataclasses import is_dataclass
from inspect import isfunction

from edgemake.build.stages import Built, CheckReport, build, check
from edgemake.commands.arguments import checking_arguments
from edgemake.commands.evaluate import evaluate
from edgemake.commands.importer.importing import Imported, import_recipe
from edgemake.commands.listing import Listing, list_choices
from edgemake.commands.multirun import Multirun, multirun
from edgemake.commands.release.create import Released, release
from edgemake.commands.release.diff import Diff, diff
from edgemake.commands.release.get import Got, get
from edgemake.commands.release.hub import Published, publish
from edgemake.commands.release.lock import Locked, lock, move_pins
from edgemake.commands.release.project import Initialized, init
from edgemake.commands.release.push import Pushed, push_releases, verify_releases
from edgemake.commands.release.registry import Listed, list_releases
from edgemake.commands.release.reproduce import Reproduced, reproduce
from edgemake.commands.release.track import Tracked, build_tracked, track
from edgemake.commands.run import Session, run
from edgemake.commands.sweep.results import Swept
from edgemake.commands.sweep.sweeping import sweep
from edgemake.engine.cache import CacheReport, cache
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError, Problem, VerificationError
from edgemake.inspection.explanation import Explanation, explain
from edgemake.inspection.report import Inspection, inspect
from edgemake.results import Result, brief
from edgemake.runtime.session import ContextFullError, Generated
from edgemake.tasks.common.artifact import Report, TaskEvaluated
from edgemake.tasks.common.labels import Classified
from edgemake.tasks.embedding import Embedded
from edgemake.tasks.image_embedding import ImageEmbedded
from edgemake.tasks.reranking import Scored
from edgemake.tasks.speech import Transcript
from edgemake.tasks.tensors import Computed
from edgemake.tasks.text.evaluate import Evaluated
from edgemake.tasks.token_classification import Entity, Tagged
from edgemake.tasks.vision import Described

__all__ = [
    "Built",
    "CacheReport",
    "CheckReport",
    "Classified",
    "Computed",
    "ContextFullError",
    "Described",
    "Diff",
    "EdgemakeError",
    "Embedded",
    "Entity",
    "Evaluated",
    "Explanation",
    "Generated",
    "Got",
    "ImageEmbedded",
    "Imported",
    "Initialized",
    "InputError",
    "Inspection",
    "Listed",
    "Listing",
    "Locked",
    "Multirun",
    "Problem",
    "Published",
    "Pushed",
    "Released",
    "Report",
    "Reproduced",
    "Result",
    "Scored",
    "Session",
    "Store",
    "Swept",
    "Tagged",
    "TaskEvaluated",
    "Tracked",
    "Transcript",
    "VerificationError",
    "build",
    "build_tracked",
    "cache",
    "check",
    "diff",
    "evaluate",
    "explain",
    "get",
    "import_recipe",
    "init",
    "inspect",
    "list_choices",
    "list_releases",
    "lock",
    "move_pins",
    "multirun",
    "publish",
    "push_releases",
    "release",
    "reproduce",
    "run",
    "sweep",
    "track",
    "verify_releases",
]


def _for_notebooks() -> None:
    """Results print briefly, and a wrong argument is an InputError."""
    for name in __all__:
        if isfunction(value := globals()[name]):
            globals()[name] = checking_arguments(value)
        elif is_dataclass(value) and value is not Problem:
            value.__repr__ = brief  # type: ignore[method-assign]


_for_notebooks()
