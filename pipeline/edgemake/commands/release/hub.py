"""Uploading a release to the Hugging Face hub, as one tagged commit."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgemake.commands.release import card, objects, registry
from edgemake.engine.store import Store
from edgemake.errors import EdgemakeError, InputError, Problem
from edgemake.tasks import get_task

_REPOSITORY = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_README, _CONFIG = "README.md", "config.json"


@dataclass(frozen=True)
class Published:
    """`files` maps each path in the repository to its size. A dry run has no `commit`."""

    name: str
    version: str
    repository: str
    tag: str
    files: dict[str, int]
    commit: str | None = None
    problems: tuple[Problem, ...] = ()


def _source(record: Mapping[str, Any]) -> Mapping[str, Any]:
    return dict(next(iter(registry.by_target(record).values()))["manifest"]["recipe"]["source"])


def _base_model(record: Mapping[str, Any]) -> str | None:
    found = _REPOSITORY.match(_source(record)["uri"])
    return found[1] if found else None


def _pipeline_tag(manifest: Mapping[str, Any]) -> str:
    return get_task(manifest["task"]).HUB_TAG if "task" in manifest else "text-generation"


def _results(record: Mapping[str, Any]) -> Iterator[Any]:
    from huggingface_hub import EvalResult

    for target, part in registry.by_target(record).items():
        settings, metrics = part["manifest"]["recipe"]["eval"], part["metrics"]
        data = " and ".join(filter(None, (settings.get("text"), settings.get("examples"))))
        is_scored = metrics.keys() & {"scored_tokens", "examples"}
        bundled = "text" if "scored_tokens" in metrics else "examples"
        data = data or (f"edgemake's bundled {bundled}" if is_scored else "none")
        figures = (name for name, value in metrics.items() if isinstance(value, float))
        for name in (n for n in figures if not re.search("^float_|_error$", n)):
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


def _earlier_files(api: Any, repository: str, folder: Path) -> set[str]:
    """What the last publishing put there, and is still there."""
    present = set(api.list_repo_files(repository))
    if registry.CHECKSUMS not in present:
        return set()
    sums = Path(api.hf_hub_download(repository, registry.CHECKSUMS, cache_dir=folder))
    listed = {line[66:] for line in sums.read_text(errors="replace").splitlines()}
    return listed & present if "manifest.json" in listed else set()


def _upload(
    api: Any, plan: Published, files: Mapping[str, Path | bytes], private: bool, scratch: Path
) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    place = plan.repository
    api.create_repo(place, private=private or None, exist_ok=True)
    if private and not api.model_info(place).private:
        fix = "make it private on the hub, or leave --private out"
        raise InputError(Problem(f"{place} exists, and is public", fix))
    if any(tag.name == plan.tag for tag in api.list_repo_refs(place).tags):
        fix = "release a higher version, or publish to another repository"
        raise InputError(Problem(f"{place} has the tag {plan.tag} already", fix))
    operations: list[Any] = [CommitOperationAdd(name, each) for name, each in files.items()]
    operations += map(CommitOperationDelete, sorted(_earlier_files(api, place, scratch) - {*files}))
    message = f"Release {plan.name} {plan.version}"
    commit = api.create_commit(place, operations, commit_message=message).oid
    api.create_tag(place, tag=plan.tag, revision=commit, tag_message=message)
    return str(commit)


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
    """Upload NAME@VERSION to hf://ORG/REPO, and tag it vVERSION. After a failure, call it again.

    `license` is the hub's id of one; by default the base model's. A dry run asks the hub nothing.
    """
    from huggingface_hub import HfApi

    if not (named := _REPOSITORY.fullmatch(destination)):
        raise InputError(
            Problem(f"{destination} is no repository of the hub", "write hf://ORG/REPO")
        )
    with registry.repository(repo) as root, (store or Store()).scratch() as scratch:
        found, api = registry.find(root, release), HfApi()
        record = registry.read_record(root, found)
        data = dict(record["files"])
        # The hub and optimum-executorch recognise a model by this file.
        if config := record["kept"].get(f"source.uri/{_CONFIG}"):
            data[_CONFIG] = config
        licence = license or (None if dry_run else _licence(api, record))
        texts = {
            _README: _readme(record, registry.read_text(root, found, registry.CARD) or "", licence),
            registry.CHECKSUMS: card.checksums({"files": data}).encode(),
        }
        sizes = {n: f["bytes"] for n, f in data.items()} | {n: len(t) for n, t in texts.items()}
        plan = Published(found.name, found.version, named[1], f"v{found.version}", sizes)
        if dry_run:
            return plan
        objects.download(registry.project_of(root, found), data, scratch / "files", str(found))
        files = {**{name: scratch / "files" / name for name in data}, **texts}
        with _explained(f"take {found}"):
            commit = _upload(api, plan, files, private, scratch / "hub")
    unlicensed = Problem("the model card names no licence", "give --license ID", severity="warning")
    return replace(plan, commit=commit, problems=() if licence else (unlicensed,))
