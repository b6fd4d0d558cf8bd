"""The stage that writes a tokenizer in the form that ExecuTorch's C++ runner reads correctly.

The runner's SentencePiece reads `</s>` in a prompt as four characters, and prints byte tokens by
their names, so such a model is also written as a tokenizer.json, where that is exact.
"""

import base64
import json
import shutil
from typing import Any

from edgemake.engine.step import Job
from edgemake.formats.discover import TOKENIZER_EXTRAS, TOOL_TEMPLATE, bare
from edgemake.tokenizer import vocabularies
from edgemake.tokenizer.convert import convert
from edgemake.tokenizer.files import MERGES, kind_of, read_text
from edgemake.tokenizer.for_apps import chat_formats, complete_config
from edgemake.tokenizer.load import Shipment, Tokenizer
from edgemake.tokenizer.old_runners import shipped_needs, with_paired_merges
from edgemake.tokenizer.runner_form import for_runner

_JSON, _MODEL = "tokenizer.json", "tokenizer.model"


def ship(job: Job[Shipment]) -> dict[str, Any]:
    files, out, name = job.files["tokenizer"], job.out, job.params.main_file
    for other, path in files.items():
        if other != name and bare(other) not in (MERGES, TOOL_TEMPLATE):
            shutil.copyfile(
                path, out / (bare(other) if bare(other) in TOKENIZER_EXTRAS else _MODEL)
            )
    match kind := kind_of(name, files[name]):
        case "llama2c":
            shutil.copyfile(files[name], out / "tokenizer.bin")
        case "sentencepiece":
            shutil.copyfile(files[name], out / _MODEL)
        case "tiktoken":
            ranks = vocabularies.read_ranks(name, files[name]).items()
            lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks)
            (out / _MODEL).write_bytes(b"".join(lines))
    demoted: tuple[str, ...] = ()
    form, needs = None, {}
    converted, loaded = convert(files, name, job.params.built_by)
    if converted:
        done = for_runner(loaded, converted, job.params.limit)
        document = with_paired_merges(done.document) if job.params.paired_merges else done.document
        text = read_text(name, files[name]) if kind == "huggingface" else "{}"
        if document != json.loads(text):
            text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
        (out / _JSON).write_bytes(text.encode())
        demoted, form, needs = done.demoted, done.unicode_form, shipped_needs(document)
    shipped = Tokenizer(files, name, converted)
    complete_config(out, shipped)
    # A template writes the BOS itself, if the model's chats have one.
    num_bos = {"plain": int(shipped.adds_bos), "chat": 0 if shipped.template else None}
    prompt = {"num_bos": num_bos, "unicode_form": form, "formats": chat_formats(shipped)}
    file = _JSON if converted else _MODEL
    return {"file": file, "prompt": prompt, "demoted": demoted, "needs": needs}
