"""What USAGE.md says of a language model."""

from edgemake.linker.contract import most_tokens
from edgemake.recipe.schema import Export
from edgemake.tasks.common.prompting import prompt_facts
from edgemake.tasks.common.usage import QUESTION, Facts, Manifest, code

OPENING = "Once upon a time"  # in place of a question, for a model that has no chat template
_SESSION = "works, and keeps its cache between turns; give it `temperature: 0` and `echo: false`"


def facts(manifest: Manifest) -> Facts:
    prompt, ids, export = manifest["prompt"], manifest["metadata"], manifest["recipe"]["export"]
    rows = {
        f"Adapter {name}": f"{code(each['model_file'])} in place of `model.pte`, with the same "
        "`model.ptd`"
        for name, each in manifest.get("adapters", {}).items()
    }
    rows["Context"] = f"{export['context_length']} tokens, the reply included"
    rows["Stop ids"] = code(list(ids["eos_ids"]))
    if not prompt:
        return rows, {"no_examples": True}
    for kind, count in prompt["num_bos"].items():
        if count is not None:
            which = f" (id {ids['bos_id']})" if count else ""
            rows[f"BOS tokens to add to a {kind} prompt"] = f"{count}{which}"
    rows |= {f"Chat format, {kind}": code(text) for kind, text in prompt["formats"].items()}
    gated, values = prompt_facts(manifest)
    if prompt["chat"] and manifest["model_file"].endswith(".pte"):
        gated["React Native's `createLLMChatSession`"] = prompt["react_native_session"] or _SESSION
    sizes = {name: export[name] for name in ("context_length", "prefill_chunk", "dynamic_shape")}
    chunk = most_tokens(Export(**sizes))
    has_own_chunk = bool({*manifest["runtime"].get("backends", ())} - {"XnnpackBackend"})
    return rows | gated, values | {
        "bos": 0 if prompt["chat"] else prompt["num_bos"]["plain"],
        "question": QUESTION if prompt["chat"] else OPENING,
        "chunk": chunk,
        # From 1.3 on, the runner takes such a file for one whose cache never fills.
        "overruns": 1 < chunk < export["context_length"] or has_own_chunk,
    }
