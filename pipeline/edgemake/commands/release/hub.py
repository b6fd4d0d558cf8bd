"""Uploading a release to the Hugging Face hub, as one tagged commit."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from semver import Version

from edgemake.commands.release import card, local_paths, objects, registry
from edgemake.engine.digests import digest_file
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, Problem, refuse
from edgemake.evaluate.metrics import is_standard_error
from edgemake.formats.faults import some
from edgemake.formats.manifest import FILE_NAME as MANIFEST
from edgemake.formats.manifest import file_entry
from edgemake.tasks import task_in

_REPOSITORY = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_DESTINATION = re.compile(rf"{_REPOSITORY.pattern}(?:(?<=/)(?P<folder>\w[\w-]*)/?)?", re.ASCII)
_README, _CONFIG = "README.md", "config.json"


@dataclass(frozen=True)
class Published:
    """The result of `publish`.

    `files` maps each path in the repository to its size. After a dry run, `commit` is None.
    """

    name: str
    version: str
    repository: str
    tag: str
    files: dict[str, int]
    commit: str | None = None
    problems: tuple[Problem, ...] = ()
    folder: str = ""


def _source(record: Mapping[str, Any]) -> Mapping[str, Any]:
    return dict(next(iter(registry.by_target(record).values()))["manifest"]["recipe"]["source"])


def _base_model(record: Mapping[str, Any]) -> str | None:
    found = _REPOSITORY.match(_source(record)["uri"])
    return found[1] if found else None


def _pipeline_tag(manifest: Mapping[str, Any]) -> str | None:
    """Publishing runs no plugin's code."""
    return "other" if "task_code" in manifest else task_in(manifest).HUB_TAG


def _results(record: Mapping[str, Any]) -> Iterator[Any]:
    from huggingface_hub import EvalResult

    for target, part in registry.by_target(record).items():
        settings, metrics = part["manifest"]["recipe"]["eval"], part["metrics"]
        data = " and ".join(filter(None, (settings.get("text"), settings.get("examples"))))
        is_scored = metrics.keys() & {"scored_tokens", "examples"}
        bundled = "text" if "scored_tokens" in metrics else "examples"
        data = "edgemake's short probe" if metrics.get("probe") and not data else data
        data = data or (f"edgemake's bundled {bundled}" if is_scored else "none")
        figures = (name for name, value in metrics.items() if isinstance(value, float))
        for name in (n for n in figures if not (n.startswith("float_") or is_standard_error(n))):
            title = f"{name} ({target})" if target else name
            tag = _pipeline_tag(part["manifest"])
            yield EvalResult(tag, "custom", data, name, metrics[name], metric_name=title)


def _readme(record: Mapping[str, Any], text: str, licence: str | None) -> bytes:
    from huggingface_hub import ModelCardData

    manifests = [part["manifest"] for part in registry.by_target(record).values()]
    recipes, base = [each["recipe"] for each in manifests], _base_model(record)
    quantized = any(recipe["quant"]["scheme"] != "none" for recipe in recipes)
    relation = "finetune" if _source(record).get("adapter") else "quantized" if quantized else None
    is_pte = any(each["model_file"].endswith(".pte") for each in manifests)
    front = ModelCardData(
        base_model=base,
        base_model_relation=base and relation,
        license=licence,
        library_name="executorch" if is_pte else None,
        pipeline_tag=_pipeline_tag(manifests[0]),
        tags=["edgemake", *(recipe["backend"]["name"] for recipe in recipes)],
        model_name=record["name"],
        eval_results=list(_results(record)),
    )
    return f"---\n{front.to_yaml()}\n---\n\n{text}".encode()


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    try:
        yield
    except EdgemakeError:
        raise
    except Exception as error:  # the client's errors are its HTTP library's, and ValueErrors
        fix = "check the name, the network and `hf auth login`, and run the command again"
        raise EdgemakeError(Problem(f"the hub could not {doing}", fix, str(error)[:600])) from None


def _licence(api: Any, record: Mapping[str, Any]) -> str | None:
    """The base model's, unless it is one that only its own files can state."""
    with suppress(EdgemakeError), _explained("be asked"):
        if base := _base_model(record):
            found = api.model_info(base, revision=_source(record)["revision"]).card_data.license
            return str(found) if isinstance(found, str) and found != "other" else None
    return None


class _Contents:
    """The files of a repository's main branch that lie under `prefix`, by their names there."""

    def __init__(self, api: Any, repository: str, commit: str, prefix: str, scratch: Path) -> None:
        tree = api.list_repo_tree(repository, recursive=True, revision=commit)
        inside = (each for each in tree if hasattr(each, "lfs") and each.path.startswith(prefix))
        self.files = {each.path.removeprefix(prefix): each for each in inside}
        self._download = partial(
            api.hf_hub_download, repository, revision=commit, cache_dir=scratch
        )

    def _path(self, name: str) -> Path:
        return Path(self._download(self.files[name].path))

    def _text(self, name: str) -> str:
        return self._path(name).read_text("utf-8", "replace") if name in self.files else ""

    def digest(self, name: str) -> str:
        return str(lfs.sha256) if (lfs := self.files[name].lfs) else digest_file(self._path(name))

    def published(self) -> set[str]:
        """What the last publishing put there, and nobody has changed since."""
        listed = {line[66:]: line[:64] for line in self._text(registry.CHECKSUMS).splitlines()}
        if MANIFEST not in listed:
            return set()
        ours = {name for name in listed.keys() & self.files if self.digest(name) == listed[name]}
        # Not every edgemake has listed its card.
        is_card = _README not in listed and card.SIGNATURE in self._text(_README)
        return {*ours, registry.CHECKSUMS, *[_README] * is_card}


def _is_superseded(plan: Published, tags: Collection[str]) -> bool:
    lead = plan.tag.removesuffix(plan.version)
    versions = (tag.removeprefix(lead) for tag in tags if tag.startswith(lead))
    return any(Version.parse(each) > plan.version for each in versions if Version.is_valid(each))


def _upload(
    api: Any, plan: Published, local: Path, digests: Mapping[str, str], private: bool
) -> Published:
    """`digests` has each file of `local`. An older version goes through a passing branch."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    place, prefix = plan.repository, plan.folder and f"{plan.folder}/"
    api.create_repo(place, private=private or None, exist_ok=True)
    info, refs = api.model_info(place), api.list_repo_refs(place)
    if private and not info.private:
        raise refuse(
            f"{place} exists, and is public", "make it private there, or leave --private out"
        )
    if plan.tag in (tags := [tag.name for tag in refs.tags]):
        fix = "release a higher version, or publish to another repository"
        raise refuse(f"{place} has the tag {plan.tag} already", fix)
    there = _Contents(api, place, info.sha, prefix, local.with_name("hub"))
    ours = there.published()
    others = sorted(digests.keys() & there.files.keys() - ours)
    if theirs := [prefix + name for name in others if there.digest(name) != digests[name]]:
        message = f"publishing would overwrite {some(theirs)} in {place}"
        fix = f"publish beside them, to a folder such as hf://{place}/{prefix}executorch"
        raise refuse(
            message, fix, "edgemake did not put those files there, or they were changed since."
        )
    operations: list[Any] = [CommitOperationAdd(prefix + name, local / name) for name in digests]
    operations += (CommitOperationDelete(prefix + name) for name in sorted(ours - digests.keys()))
    branch = f"publishing-{plan.tag}" if ours and _is_superseded(plan, tags) else None
    if branch in (each.name for each in refs.branches):  # left by a run that failed
        api.delete_branch(place, branch=branch)
    if branch:
        api.create_branch(place, branch=branch, revision=info.sha)
    message = f"Release {plan.name} {plan.version}"
    commit = api.create_commit(
        place, operations, commit_message=message, revision=branch, parent_commit=info.sha
    ).oid
    api.create_tag(place, tag=plan.tag, revision=commit, tag_message=message)
    if not branch:
        return replace(plan, commit=str(commit))
    api.delete_branch(place, branch=branch)
    note = Problem(f"{place} has a higher version, so its main branch stays", severity="note")
    return replace(plan, commit=str(commit), problems=(note,))


def publish(
    release: str,
    destination: str,
    *,
    repo: str | Path | None = None,
    license: str | None = None,
    private: bool = False,
    dry_run: bool = False,
    store: Store | None = None,
) -> Published:
    """Upload the release NAME@VERSION to hf://ORG/REPO, and tag it vVERSION.

    With hf://ORG/REPO/FOLDER, the files go into that folder, and the tag is FOLDER-vVERSION.
    `license` is the hub's id for a licence, and defaults to the base model's. A dry run does not
    contact the hub. After a failure, call this function again.
    """
    from huggingface_hub import HfApi

    if not (named := _DESTINATION.fullmatch(destination)):
        fix = "write hf://ORG/REPO, or hf://ORG/REPO/FOLDER with letters, digits, - and _"
        raise refuse(f"{destination} is not a repository of the hub", fix)
    with registry.repository(repo) as root, (store or Store()).scratch() as scratch:
        found, api, local = registry.find(root, release), HfApi(), scratch / "files"
        record, project = registry.read_record(root, found), registry.project_of(root, found)
        data = dict(record["files"])
        # The hub and optimum-executorch recognise a model by this file.
        if config := record["kept"].get(f"source.uri/{_CONFIG}"):
            data[_CONFIG] = config
        rewritten = (*local_paths.CONFIGS, MANIFEST)
        small = {name: file for name, file in data.items() if Path(name).name in rewritten}
        objects.download(project, small, local, str(found))
        local_paths.clean(local)
        licence = license or (None if dry_run else _licence(api, record))
        text = local_paths.public_text(registry.read_text(root, found, registry.CARD) or "")
        for name, file in small.items():  # the card's table of files
            text = text.replace(card.file_cells(file), card.file_cells(file_entry(local / name)))
        (local / _README).write_bytes(_readme(record, text, licence))
        files = data | {name: file_entry(local / name) for name in (*small, _README)}
        (local / registry.CHECKSUMS).write_bytes(card.checksums({"files": files}).encode())
        files[registry.CHECKSUMS] = file_entry(local / registry.CHECKSUMS)
        folder = named["folder"] or ""
        tag = "-".join(filter(None, (folder, f"v{found.version}")))
        sizes = {Path(folder, name).as_posix(): file["bytes"] for name, file in files.items()}
        plan = Published(found.name, found.version, named[1], tag, sizes, folder=folder)
        if dry_run:
            return plan
        objects.download(project, {n: data[n] for n in data if n not in small}, local, str(found))
        with _explained(f"take {found}"):
            done = _upload(api, plan, local, {n: f["sha256"] for n, f in files.items()}, private)
    unlicensed = Problem("the model card names no licence", "give --license ID", severity="warning")
    return done if licence else replace(done, problems=(*done.problems, unlicensed))
