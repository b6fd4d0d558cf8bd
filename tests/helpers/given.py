"""A stage that stands in for another: its files and its result are given."""

import shutil


def pass_on(job):
    for name, path in job.files["file"].items():
        shutil.copyfile(path, job.out / name)
    return job.params
