"""From a composed recipe to a target that is known to be buildable, or to all that is wrong."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from edgemake.backends import get_backend
from edgemake.backends.protocol import Backend, Estimate
from edgemake.build.adapter_checks import Adapter, check_adapters, read_adapters
from edgemake.checkpoint.ids import resolve_ids
from edgemake.checkpoint.load import Checkpoint
from edgemake.checkpoint.reader import read_model
from edgemake.engine.machine import total_memory
from edgemake.engine.step import File
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, Problem, VerificationError, raise_errors
from edgemake.evaluate.gates import foresee_size, limits
from edgemake.evaluate.own_task_checks import Wanted, check_own_task
from edgemake.evaluate.steps import check_eval, wants_score
from edgemake.graph.spec import TEXT_TASK
from edgemake.inspection.gate import check_profile, foresee_gate
from edgemake.linker.target import Target
from edgemake.quant import budget, calibrated, passthrough
from edgemake.quant.auto import choose_scheme
from edgemake.quant.defaults import share_table, widen_first_block
from edgemake.quant.schemes import plan_layout
from edgemake.recipe.composed import Composed
from edgemake.recipe.schema import Export, Recipe
from edgemake.recipe.schema.quant import Quant
from edgemake.sources import Fetched, fetch
from edgemake.tasks.common.recipes import check_measuring, settle
from edgemake.verify.app_runtime import check_arm, check_min_runtime

_WHOLE_FILE_GB = 5


@dataclass(frozen=True)
class Model:
    fetched: Fetched
    checkpoint: Checkpoint
    store: Store
    adapters: Mapping[str, Adapter] = field(default_factory=dict)


@dataclass(frozen=True)
class Checked:
    """`problems` are warnings and notes. `texts` are the recipe's text files, by key.

    For a checkpoint that is quantized already, `quant` has its group size and `route` says
    whether its integers "pass" or it is "requantize"d.
    """

    composed: Composed
    model: Model
    target: Target
    backend: Backend
    quant: Quant
    route: str
    texts: Mapping[str, File]
    problems: tuple[Problem, ...]
    wanted: Wanted = Wanted()
    why_scheme: str | None = None  # where `quant: auto` chose it

    @property
    def estimate(self) -> Estimate:
        found = self.backend.estimate(self.target)
        spent = max(0, int((self.quant.budget_mb or 0) * 1e6) - found.file_bytes)
        return Estimate(found.file_bytes + spent, found.runtime_memory_bytes + spent)

    def resolved_recipe(self) -> dict[str, Any]:
        """The recipe with what the source settled, and no path of this machine."""
        recipe = self.composed.portable()
        recipe["quant"]["group_size"] = self.quant.group_size
        recipe["quant"]["classifier"]["bits"] = self.quant.classifier.bits
        recipe["quant"]["rules"] = [asdict(rule) for rule in self.quant.rules]
        recipe["export"]["external_weights"] = self.target.export.external_weights
        if self.model.fetched.revision:
            recipe["source"]["revision"] = self.model.fetched.revision
        return recipe


@contextmanager
def located(composed: Composed) -> Iterator[None]:
    """Point each problem raised inside at the line that set its key."""
    try:
        yield
    except EdgemakeError as error:
        error.problems = error.args = tuple(map(composed.locate, error.problems))
        raise


def load_model(composed: Composed, store: Store) -> Model:
    """Fetch and read the checkpoint. This depends only on the recipe's `source` and `params`."""
    with located(composed):
        fetched = fetch(composed.recipe.source, store, composed.root)
        paths = {name: file.path for name, file in fetched.files.items()}
        # Errors that still leave a model's shape are raised by check_recipe, with the recipe's.
        checkpoint = read_model(paths, composed.recipe.params, carry_on=True)
        if checkpoint.spec.task != TEXT_TASK:  # `settle` refuses its adapters
            return Model(fetched, checkpoint, store)
        adapters, problems = read_adapters(composed.recipe, fetched.files, checkpoint)
        checkpoint = replace(checkpoint, problems=(*checkpoint.problems, *problems))
        return Model(fetched, checkpoint, store, adapters)


def file_size(backend: Backend, target: Target) -> budget.FileSize:
    return lambda layout: backend.estimate(replace(target, layout=layout)).file_bytes


def _check_export(export: Export, checkpoint: Checkpoint) -> Iterator[Problem]:
    context, chunk = export.context_length, export.prefill_chunk
    trained, spec = checkpoint.max_context, checkpoint.spec
    nodes = [node for part in spec.for_context(context).parts for node in part.graph.nodes]
    if rope := next((node.rope for node in nodes if node.rope and node.rope.long), None):
        yield Problem(
            f"export.context_length is {context}, so RoPE's long factors apply at every position",
            f"set it to {rope.original_context} or less to match transformers on short texts",
            key="export.context_length",
            severity="warning",
        )
    if context > spec.longest:
        message = f"export.context_length is {context}, but the model has {spec.longest} positions"
        yield Problem(message, f"set it to {spec.longest} or less", key="export.context_length")
    elif trained and context > trained:
        yield Problem(
            f"export.context_length is {context}, but the model was trained on {trained} positions",
            f"set it to {trained} or less; past that, expect gibberish",
            key="export.context_length",
            severity="warning",
        )
    if chunk and chunk > context:
        message = f"export.prefill_chunk is {chunk}, more than the context of {context}"
        yield Problem(message, f"set it to {context} or less", key="export.prefill_chunk")
    if chunk and chunk > 1 and not export.dynamic_shape:
        message = "export.prefill_chunk has no effect, as export.dynamic_shape is false"
        yield Problem(message, "remove one of the two", key="export.prefill_chunk")


def _read_texts(recipe: Recipe, model: Model, problems: list[Problem]) -> dict[str, File]:
    texts, has_tokenizer = {}, model.checkpoint.tokenizer is not None
    stated = {
        "quant.calibration.text": recipe.quant.calibration.text,
        "eval.text": recipe.eval.text,
    }
    for key, name in stated.items():
        if name and Path(name).is_file():
            texts[key] = model.store.file(Path(name))
        elif name and not (key == "eval.text" and wants_score(recipe)):  # check_eval names that
            problems.append(
                Problem(f"{key} is {name}, which is not a file", "correct the path", key=key)
            )
    problems += check_eval(recipe, has_tokenizer)
    if recipe.quant.calibration.text and not has_tokenizer:
        key = "quant.calibration.text"
        message = f"{key} needs a tokenizer, and this checkpoint has none"
        problems.append(Problem(message, "set source.tokenizer", key=key))
    return texts


def _memory_for_a_run(recipe: Recipe) -> int:
    """Never the machine's own figure, since it decides what verify does, and so the manifest."""
    return int((recipe.launcher.memory_gb or _WHOLE_FILE_GB) * 1e9)


def _check_memory(recipe: Recipe, estimate: Estimate) -> Iterator[Problem]:
    needed, has = estimate.runtime_memory_bytes, total_memory()
    if recipe.verify.enabled and has * 2 // 3 < needed <= _memory_for_a_run(recipe):
        yield Problem(
            f"verify takes {needed / 1e9:.1f} GB of this machine's {has / 1e9:.1f}",
            f"set launcher.memory_gb={has / 2e9:.1f} to run it part by part",
            key="launcher.memory_gb",
            severity="warning",
        )


def _over_size_gate(recipe: Recipe, checkpoint: Checkpoint, quant: Quant) -> bool:
    gates = (limit for _, limit in limits(recipe.gates))
    ceilings = [g.limit for g in gates if g.metric == "size_mb" and g.relation.startswith("<")]
    if not ceilings:
        return False
    spec = checkpoint.spec.for_context(recipe.export.context_length)
    layout, problems = plan_layout(spec, quant)
    target = Target(spec, quant.scheme, layout, recipe.export, recipe.backend, None, (), {}, None)
    backend = get_backend(recipe.backend.name)
    if any(problem.severity == "error" for problem in (*problems, *backend.check(target))):
        return False
    return backend.estimate(target).file_bytes > min(ceilings) * 1e6


def check_recipe(composed: Composed, model: Model) -> Checked:
    """Raises one InputError with every problem. It reads no weights."""
    with located(composed):
        composed = settle(composed, model.checkpoint)
    over_gate = partial(_over_size_gate, composed.recipe, model.checkpoint)
    composed, why_scheme = choose_scheme(composed, model.checkpoint, over_gate)
    recipe, checkpoint = composed.recipe, model.checkpoint
    spec, packing = checkpoint.spec.for_context(recipe.export.context_length), checkpoint.packing
    problems = [*composed.notes, *model.fetched.notes, *checkpoint.problems]
    if recipe.targets:
        message = "a sweep or multirun leaves the recipe's targets out"
        problems.append(Problem(message, key="targets", severity="warning"))
    bos_id, eos_ids, of_ids = resolve_ids(
        checkpoint, recipe.metadata.bos_id, recipe.metadata.eos_ids
    )
    quant = passthrough.adopt_formats(spec, recipe.quant, packing, composed.stated)
    layout, of_layout = plan_layout(spec, quant)
    route, of_route = passthrough.choose_route(
        spec, layout, quant, packing, adapter=bool(recipe.source.adapter)
    )
    problems += (of_adapters := list(check_adapters(recipe, model.adapters, checkpoint)))
    shares = bool(model.adapters) and not of_adapters
    kind = checkpoint.tokenizer.kind if checkpoint.tokenizer else None
    target = Target(
        spec,
        quant.scheme,
        layout,
        replace(recipe.export, external_weights=True) if shares else recipe.export,
        recipe.backend,
        bos_id,
        eos_ids,
        recipe.metadata.extra,
        kind,
        _memory_for_a_run(recipe),
    )
    backend = get_backend(recipe.backend.name)
    of_backend = backend.check(target)
    fits = not any(problem.severity == "error" for problem in (*of_layout, *of_backend))
    if fits and not (packing and packing.covers("classifier")):
        free = not (packing or quant.rules or composed.stated("quant.rules"))
        for default in (share_table, widen_first_block) if free else (share_table,):
            if (chosen := default(spec, quant, layout, file_size(backend, target))) != quant:
                quant, layout = chosen, plan_layout(spec, chosen)[0]
                target = replace(target, layout=layout)
    problems += [*of_ids, *of_layout, *of_route, *of_backend]
    if fits:
        problems += budget.check_budget(
            spec,
            layout,
            quant,
            file_size(backend, target),
            lambda other: backend.check(replace(target, layout=other)),
        )
        estimate = backend.estimate(target)
        problems += foresee_size(recipe.gates, estimate.file_bytes)
        problems += _check_memory(recipe, estimate)
    problems += calibrated.check_calibration(spec, quant, route)
    problems += _check_export(recipe.export, checkpoint)
    problems += check_profile(recipe.gates.runtime, backend.file_name)
    paths = {name: file.path for name, file in model.fetched.files.items()}
    for_runner = None if checkpoint.reading else checkpoint.tokenizer
    problems += [*check_min_runtime(recipe, spec, for_runner, paths), *check_arm(recipe)]
    wanted, of_wanted = (
        check_measuring(recipe, target, paths, model.store)
        if spec.task != TEXT_TASK
        else check_own_task(recipe, composed.root, paths if kind else None, model.store)
    )
    texts = _read_texts(recipe, model, problems) | wanted.files
    problems += of_wanted
    with located(composed):
        notes = tuple(map(composed.locate, raise_errors(problems)))
        if doomed := foresee_gate(recipe.gates.runtime, recipe.backend.name):
            raise VerificationError(*doomed)
    return Checked(composed, model, target, backend, quant, route, texts, notes, wanted, why_scheme)
