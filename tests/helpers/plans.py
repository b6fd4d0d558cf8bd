"""Finishing a build whose steps a test has run, or changed, itself."""

from edgemake.build import stages


def publish_plan(plan, outputs, out):
    return stages.publish_each({"": plan}, outputs, out)
