"""What `eval` is pointed at: an artifact folder, or a model file from any tool."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.errors import InputError, refuse
from edgemake.formats import manifest
from edgemake.formats.discover import TOKENIZER_EXTRAS, TOKENIZERS
from edgemake.formats.flat.header import looks_flat, read_header, title
from edgemake.formats.pte.data_file import data_beside
from edgemake.formats.pte.outline import read_outline
from edgemake.inspection.package import describe_other
from edgemake.runtime.open import is_pte
from edgemake.runtime.signature import read_signature


@dataclass(frozen=True)
class Subject:
    """`manifest` is None for a file that stands alone. `form` says how the file is called."""

    path: Path
    manifest: Mapping[str, Any] | None
    form: str
    vocab_size: int
    context_length: int
    backends: tuple[str, ...]
    bos_id: int | None
    eos_ids: tuple[int, ...]
    predicts_only_after: int | None  # as in `Signature`

    @property
    def constants(self) -> dict[str, Any] | None:
        """What a .bin cannot say about itself."""
        return self.manifest["runtime"].get("constants") if self.manifest else None

    @property
    def files(self) -> dict[str, Path]:
        """Under the names that a link stage gives them."""
        if not is_pte(self.path):
            return {"model.bin": self.path}
        data = data_beside(self.path)
        return {"model.pte": self.path} | ({"model.ptd": data} if data else {})


def locate(given: str | Path) -> tuple[Path, Mapping[str, Any] | None]:
    """As `read_artifact`, but a model file may also stand alone, without a manifest."""
    try:
        return manifest.read_artifact(given)
    except InputError:
        if Path(given).is_file():
            return Path(given), None
        raise


def _ids(value: Any) -> tuple[int, ...]:
    return tuple(i for i in (value if isinstance(value, list) else [value]) if isinstance(i, int))


def find_subject(given: str | Path) -> Subject:
    """`given` is a folder, a model file or a recipe's name. Nothing is loaded or run."""
    path, described = locate(given)
    after = None
    if is_pte(path):
        outline = read_outline(path)
        signature = read_signature(outline, path)
        form, backends = str(signature), tuple(outline.backends)
        sizes = signature.vocab_size, signature.context_length
        after = signature.predicts_only_after
        bos, eos = outline.metadata.get("get_bos_id"), outline.metadata.get("get_eos_ids")
    elif path.suffix != ".bin" and not looks_flat(path):
        raise InputError(describe_other(path))
    else:
        header = read_header(path)
        form, backends = f"{title(header)}, context {header.seq_len}", ()
        sizes, bos, eos = (header.vocab_size, header.seq_len), 1, 2
    if described:
        bos, eos = described["metadata"].get("bos_id"), described["metadata"].get("eos_ids")
    bos_id = next(iter(_ids(bos)), None)
    return Subject(path.absolute(), described, form, *sizes, backends, bos_id, _ids(eos), after)


def tokenizer_files(path: Path) -> dict[str, Path]:
    """The file set of the tokenizer at `path`, a file or a folder. A folder may have none."""
    if not path.exists():
        fix = "give a tokenizer.json, a tokenizer.model or a folder with one"
        raise refuse(f"there is no tokenizer at {path}", fix)
    folder = path if path.is_dir() else path.parent

    def present(names: tuple[str, ...]) -> dict[str, Path]:
        return {name: folder / name for name in names if (folder / name).is_file()}

    main = present(TOKENIZERS) if path.is_dir() else {path.name: path}
    files = main | present(TOKENIZER_EXTRAS) if main else {}
    usual = main.keys() <= set(TOKENIZERS)
    return files if usual else {f"tokenizer/{name}": file for name, file in files.items()}
