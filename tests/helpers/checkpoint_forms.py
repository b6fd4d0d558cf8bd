"""Saves a Hugging Face Llama again in each form and naming scheme that people have."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

_META = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
_TORCHTUNE = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "sa_norm",
    "post_attention_layernorm": "mlp_norm",
    "norm.weight": "norm.scale",
    "o_proj": "output_proj",
    "self_attn": "attn",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


class Original:
    """A checkpoint folder in one safetensors file. `state` is as `state_dict()` gives it."""

    def __init__(self, folder):
        self.folder = folder
        self.config = json.loads((folder / "config.json").read_text())
        self.stored = load_file(folder / "model.safetensors")
        self.state = {"lm_head.weight": self.stored["model.embed_tokens.weight"]} | self.stored

    def params(self):
        config = self.config
        return {
            "dim": config["hidden_size"],
            "n_layers": config["num_hidden_layers"],
            "n_heads": config["num_attention_heads"],
            "n_kv_heads": config["num_key_value_heads"],
            "vocab_size": -1,
            "norm_eps": config["rms_norm_eps"],
            "rope_theta": config.get("rope_parameters", config)["rope_theta"],
        }

    def renamed(self, table, pairs=True):
        width = self.config.get("head_dim") or self.params()["dim"] // self.params()["n_heads"]
        state = {}
        for name, tensor in self.state.items():
            if pairs and re.search(r"[qk]_(proj|norm)", name):
                halves = tensor.reshape(-1, 2, width // 2, *tensor.shape[1:])
                tensor = halves.transpose(1, 2).reshape(tensor.shape)
            for old, new in table.items():
                name = name.replace(old, new)
            state[name] = tensor
        return state

    def meta(self, pairs=True):
        return self.renamed(_META, pairs)

    def torchtune(self, pairs=True):
        return self.renamed(_TORCHTUNE, pairs)

    def save(self, form, folder):
        """Write one of FORMS, with the original's tokenizer. Returns what source.uri should be."""
        folder.mkdir(parents=True)
        for file in self.folder.iterdir():
            if file.name.startswith(("token", "special", "config", "generation", "chat")):
                shutil.copyfile(file, folder / file.name)
        return FORMS[form](self, folder) or folder


def _use_params(folder, params):
    for name in ("config.json", "generation_config.json"):
        (folder / name).unlink(missing_ok=True)
    if params:
        (folder / "params.json").write_text(json.dumps(params, indent=1))


def _torch(make, name="pytorch_model.bin", **options):
    def save(original, folder):
        torch.save(make(original), folder / name, **options)

    return save


def _prefixed(prefix):
    return _torch(lambda o: {prefix + name: tensor for name, tensor in o.state.items()})


def _cast(dtype):
    def save(original, folder):
        cast = {name: tensor.to(dtype) for name, tensor in original.stored.items()}
        save_file(cast, folder / "model.safetensors")

    return save


def _sharded(stem, suffix, write):
    def save(original, folder):
        names, places = list(original.stored), {}
        for i in range(3):
            file = f"{stem}-{i + 1:05}-of-00003.{suffix}"
            write({name: original.stored[name] for name in names[i::3]}, folder / file)
            places |= dict.fromkeys(names[i::3], file)
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": places}))

    return save


def _training(key):
    def make(original):
        moments = {0: {"step": torch.tensor(9.0), "exp_avg": torch.ones(3)}}
        optimizer = {"state": moments, "param_groups": [{"lr": 1e-3, "params": [0]}]}
        return {"epoch": 3, key: original.state, "optimizer": optimizer}

    return _torch(make, "last.ckpt")


def _meta(original, folder):
    _use_params(folder, original.params())
    torch.save(original.meta() | {"rope.freqs": torch.ones(8)}, folder / "consolidated.00.pth")


def _parallel(embedding_axis):
    def save(original, folder):
        _use_params(folder, original.params())
        count, state = original.params()["n_kv_heads"], original.meta()
        for i in range(count):
            shard = {}
            for name, tensor in state.items():
                axis = embedding_axis if "tok_" in name else int(".wo." in name or ".w2." in name)
                shard[name] = tensor if tensor.ndim == 1 else tensor.chunk(count, axis)[i].clone()
            torch.save(shard, folder / f"consolidated.{i:02}.pth")

    return save


def _llama2c(original, folder):
    arguments = original.params() | {"multiple_of": 32, "max_seq_len": 1024, "dropout": 0.0}
    _use_params(folder, None)
    state = {f"_orig_mod.{name}": tensor for name, tensor in original.meta().items()}
    saved = {"model": state, "model_args": arguments, "best_val_loss": torch.tensor(1.0)}
    torch.save(saved, folder / "stories.pt")


def _misnamed(original, folder):
    save_file(original.stored, folder / "weights.pth")
    return folder / "weights.pth"


def _views(original):
    """Parameters that are transposed views at an offset into a larger storage."""
    return {
        name: torch.nn.Parameter(torch.stack([tensor.t(), tensor.t()])[1].t())
        for name, tensor in original.stored.items()
    }


FORMS = {
    "safetensors-fp32": _cast(torch.float32),
    "safetensors-sharded": _sharded("model", "safetensors", save_file),
    "safetensors-misnamed": _misnamed,
    "torch-zip": _torch(lambda o: o.state),
    "torch-legacy": _torch(lambda o: o.state, _use_new_zipfile_serialization=False),
    "torch-protocol-4": _torch(lambda o: o.state, pickle_protocol=4),
    "torch-sharded": _sharded("pytorch_model", "bin", torch.save),
    "torch-views": _torch(_views),
    "nested-model": _training("model"),
    "nested-state_dict": _training("state_dict"),
    "prefix-module": _prefixed("module."),
    "prefix-compile": _prefixed("_orig_mod."),
    "prefix-peft": _prefixed("base_model.model."),
    "meta": _meta,
    "meta-parallel-llama2": _parallel(1),
    "meta-parallel-llama3": _parallel(0),
    "llama2c": _llama2c,
    "torchtune": _torch(lambda o: o.torchtune(), "model.pt"),
    "safetensors-fp16": _cast(torch.float16),
    "torch-fp16": _torch(lambda o: {name: tensor.half() for name, tensor in o.state.items()}),
}
EXACT = [form for form in FORMS if not form.endswith("fp16")]
