"""Text generation. A backend verifies its logits, position by position, and eval scores a text."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Stage, Step
from edgemake.errors import Problem, refuse
from edgemake.evaluate.examples import Example, read_examples
from edgemake.evaluate.loss_probe import probe_step
from edgemake.evaluate.metrics import (
    ANSWERED,
    LATENCY,
    METRICS,
    SCORED,
    SPEED,
    is_task_metric,
    metric_named,
)
from edgemake.evaluate.own_task import EvalInputs, ExampleSteps, check_own_task, plan_own_task
from edgemake.evaluate.steps import score_step, speed_step, wants_score
from edgemake.graph.spec import TEXT_TASK
from edgemake.linker.contract import most_tokens
from edgemake.recipe.schema import Export
from edgemake.recipe.schema.evaluation import Eval
from edgemake.routes.family.plan import FamilyChecked, FamilyProgram
from edgemake.routes.protocol import Checked, Program
from edgemake.runtime.session import Generated
from edgemake.tasks.common.artifact import Artifact, EvalRequest
from edgemake.tasks.common.model import Request
from edgemake.tasks.common.planning import TaskSteps, with_checks
from edgemake.tasks.common.prompting import Gated, prompt_facts, shared_by
from edgemake.tasks.common.task import Task
from edgemake.tasks.common.usage import OPENING, QUESTION, TEMPLATES, Facts, Manifest, code
from edgemake.tasks.text.evaluate import Evaluated, evaluate_text
from edgemake.tasks.text.expected import ReplyParams, expected_step
from edgemake.tokenizer.conversations import conversation
from edgemake.verify.app_runtime import with_app_checks
from edgemake.verify.judge_steps import JUDGE, text_judge_step
from edgemake.verify.on_device import text_device_check
from edgemake.verify.steps import split_by_inputs

_SENSITIVITY = Stage("sensitivity", f"{__name__}.sensitivity:measure", ("torch", "numpy"))
_SESSION = "works, and keeps its cache between turns. Give it `temperature: 0` and `echo: false`"


class TextGeneration(Task):
    NAME, TITLE, HUB_TAG = TEXT_TASK, "a text model", "text-generation"
    METRICS = (*SCORED, *ANSWERED, SPEED)
    OPTIONS = (
        *("prompt", "chat", "system", "messages", "template_args", "tokenizer", "tools"),
        *("max_new_tokens", "temperature", "top_p", "seed"),
        *("text", "tokens", "window", "tasks", "limit", "match", "template"),
    )
    KEYS, TAKES = None, "text"
    CONVERSES = RUNNER_ENCODES = True
    USAGE = TEMPLATES / "text.jinja"

    def run(self, session: Any, request: Request) -> Generated:
        prompt = request.prompt
        if prompt is None and request.messages is None:
            message = "there is nothing to generate from"
            raise refuse(message, "give --prompt or --messages")
        asked = conversation(request.system, request.messages)
        asked.messages.extend([] if prompt is None else [{"role": "user", "content": prompt}])
        plain = (
            not request.chat and (request.system, request.messages, request.tools) == (None,) * 3
        )
        for piece in session.stream(prompt or "" if plain else asked):
            request.on_text(piece)
        done: Generated = session.last
        return done

    def read_examples(self, path: Path, match: str) -> list[Example]:
        return read_examples(path, match)

    def why_not_measured(self, metric: str, settings: Eval) -> tuple[str, str] | None:
        if metric_named(metric) in ANSWERED and not settings.examples:
            return f"{metric} is measured on your examples", "set eval.examples to a JSONL file"
        if metric_named(metric) == LATENCY:
            return f"{metric} is not measured on {self.TITLE}", f"use {SPEED.name}"
        is_own = metric in METRICS and not is_task_metric(metric)
        return super().why_not_measured(metric, settings) if is_own else None

    def summary(self, checked: Checked) -> str:
        return f"bos {checked.bos_id}, eos {list(checked.eos_ids)}"

    def check(self, checked: Checked) -> tuple[EvalInputs, list[Problem]]:
        composed, model = checked.composed, checked.model
        tokenizer = model.paths if checked.has_tokenizer else None
        return check_own_task(composed.recipe, composed.root, tokenizer, model.store)

    def plan(self, checked: Checked, program: Program) -> TaskSteps:
        assert isinstance(checked, FamilyChecked) and isinstance(program, FamilyProgram)
        recipe, target, steps = checked.composed.recipe, program.target, program.steps
        upstream, context = program.upstream, target.export.context_length
        verify = with_app_checks(with_checks(self, steps.verify, checked, program), recipe)
        model, shipped = checked.model, program.uncut_tokenizer or program.tokenizer
        judge = text_judge_step(
            model.checkpoint, model.fetched.files, recipe.params, shipped, target.memory
        )
        checks = {
            JUDGE: judge,
            **text_device_check(target, upstream, program.link, checked.composed),
        }
        verify = split_by_inputs(replace(verify, inputs=checks | {**verify.inputs}), target)
        weights, running = {"tensors": upstream.tensors}, checked.estimate.runtime_memory_bytes
        probe = probe_step(target, steps, weights, judge, running)
        evaluation, sensitivity, own = None, None, ExampleSteps()
        # A method that folds the weights leaves only scoring to tell what requantizing costs.
        costed = checked.packed == "requantize" and not program.costs and program.tokenizer
        if wants_score(recipe) or costed or upstream.uncut:  # the probe has the source's ids
            text = checked.texts.get("eval.text")
            evaluation = score_step(target, upstream, steps, recipe.eval, text)
        if evaluation and target.layout:
            inputs = {"weights": upstream.weights, "tensors": upstream.tensors}
            inputs["tokens"], memory = evaluation.inputs["tokens"], evaluation.memory
            sensitivity = Step(_SENSITIVITY, (target.spec, context), inputs, memory=memory)
        if recipe.eval.examples or recipe.eval.tasks:
            like = score_step(target, upstream, replace(steps, twin=None), recipe.eval, None)
            wanted, eos_ids = checked.wanted, target.eos_ids
            own = plan_own_task(like, recipe.eval, wanted, context, eos_ids, uncut=upstream.uncut)
        replying = ReplyParams(target.spec, context, self.gated(checked))
        expected = expected_step(replying, target.eos_ids, upstream) if shipped else None
        return TaskSteps(verify, evaluation, own.graded, own, sensitivity, probe, expected)

    def timing(self, checked: Checked, program: Program, run: int) -> Step:
        step = speed_step(program.link, program.tokenizer)
        return replace(step, params=(step.params, run)) if run else step

    def evaluate(self, found: Artifact, request: EvalRequest, engine: Engine) -> Evaluated:
        return evaluate_text(found, request, engine)

    def gated(self, checked: Checked) -> Gated:
        return shared_by(checked.wanted.listed, checked.composed.recipe.eval.template)

    def usage_facts(self, manifest: Manifest) -> Facts:
        prompt, ids, export = manifest["prompt"], manifest["metadata"], manifest["recipe"]["export"]
        rows = {
            f"Adapter {name}": f"Load {code(each['model_file'])} in place of `model.pte`, "
            "with the same `model.ptd`"
            for name, each in manifest.get("adapters", {}).items()
        }
        rows["Context"] = f"{export['context_length']} tokens for the prompt and the reply together"
        rows["Stop ids"] = code(list(ids["eos_ids"]))
        if not prompt:
            return rows, {"no_examples": "the model has no tokenizer"}
        for kind, count in prompt["num_bos"].items():
            if count is not None:
                which = f" (id {ids['bos_id']})" if count else ""
                rows[f"BOS tokens to add to a {kind} prompt"] = f"{count}{which}"
        rows |= {f"Chat format: {kind}": code(text) for kind, text in prompt["formats"].items()}
        gated, values = prompt_facts(manifest)
        if prompt["chat"] and manifest["model_file"].endswith(".pte"):
            gated["React Native's `createLLMChatSession`"] = (
                prompt["react_native_session"] or _SESSION
            )
        sizes = {
            name: export[name] for name in ("context_length", "prefill_chunk", "dynamic_shape")
        }
        chunk = most_tokens(Export(**sizes))
        has_own_chunk = bool({*manifest["runtime"].get("backends", ())} - {"XnnpackBackend"})
        return rows | gated, values | {
            "bos": 0 if prompt["chat"] else prompt["num_bos"]["plain"],
            "question": QUESTION if prompt["chat"] else OPENING,
            "chunk": chunk,
            # From 1.3 on, the runner takes such a file for one whose cache never fills.
            "overruns": 1 < chunk < export["context_length"] or has_own_chunk,
        }
