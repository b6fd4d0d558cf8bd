"""Finishing a build whose steps a test has run, or changed, itself."""

from dataclasses import replace

from edgemake.build import stages
from edgemake.engine.step import Step


def with_model(step, model):
    """`step`, in which it and every step that it needs read `model` in place of the linked file."""
    if not isinstance(step, Step) or "model" not in step.inputs:
        return step
    inputs = {name: with_model(each, model) for name, each in step.inputs.items()}
    return replace(step, inputs=inputs | {"model": model})


def publish_plan(plan, outputs, out):
    return stages.publish_each({"": plan}, outputs, out)
