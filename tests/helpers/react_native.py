"""React Native ExecuTorch's native side, as its C++ has it, on ExecuTorch's runtime."""

import json
import subprocess
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from edgemake.formats.pte.outline import read_outline
from edgemake.runtime.methods import open_methods
from edgemake.runtime.native import load_program
from edgemake.tokenizer.load import load_tokenizer
from system import system_program

PACKAGES = ("react-native-executorch@0.10.2", "typescript@5", "esbuild@0.25")
BLOB_UTIL = """declare module 'react-native-blob-util' {
  const util: { fs: { readFile(path: string, encoding: 'utf8'): Promise<string> } };
  export default util;
}"""


def install(folder):
    (folder / "package.json").write_text("{}")
    (folder / "blob-util.d.ts").write_text(BLOB_UTIL)
    words = [system_program("npm"), "install", "--ignore-scripts", "--legacy-peer-deps", *PACKAGES]
    subprocess.run(words, cwd=folder, check=True, capture_output=True)
    return folder


def type_errors(folder, sources):
    """The names of those that TypeScript refuses, and what it said."""
    for name, source in sources.items():
        (folder / f"{name}.tsx").write_text(source)
    options = "--noEmit --strict --noUncheckedIndexedAccess --skipLibCheck --target esnext"
    words = [*options.split(), "--moduleResolution", "bundler", "blob-util.d.ts"]
    words += [f"{name}.tsx" for name in sources]
    said = subprocess.run(
        ["node_modules/.bin/tsc", *words], cwd=folder, capture_output=True, text=True
    ).stdout
    return {line.partition(".")[0] for line in said.splitlines() if line[0] != " "}, said


def _array(tensor):
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


class Native:
    """`steps` has the ids that the runner held and its logits, for each token that it wrote."""

    def __init__(self, built):
        self.built, self.held, self.steps, self.prompts = built, [], [], []
        self.methods, self.logits = open_methods(built.model), None

    def run(self, folder, app, script, **given):
        """`script` gets the exports of `app`, and `given` with the artifact's `dir`."""
        self.given = lambda: given | {"dir": str(self.built.out)}
        words = [system_program("node"), Path(__file__).with_suffix(".cjs"), app, script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        with subprocess.Popen(words, cwd=folder, **pipes) as node:
            for line in node.stdout:
                name, arguments = json.loads(line)
                answer = None if name == "done" else getattr(self, name)(*arguments)
                print(json.dumps(answer, default=lambda x: x.ravel().tolist()), file=node.stdin)
                node.stdin.flush()
                if name == "done":
                    return arguments[0]
        raise AssertionError("the app ended without a result")

    def schema(self, path):
        """Without the file's own, the package knows only the largest shapes."""
        stated = read_outline(Path(path)).metadata.get("get_model_schema")
        program, found = load_program(Path(path)), {}

        def described(meta):
            shape = [{"kind": "constant", "value": n} for n in meta.sizes()]
            dtype = {4: "int64", 6: "float32"}[meta.dtype()]
            return {"kind": "Tensor", "dtype": dtype, "shape": shape}

        for name in {*program.method_names()} & {"forward", "encoder", "text_decoder"}:
            meta = program.method_meta(name)
            found[name] = {
                "inputs": [described(meta.input_tensor_meta(n)) for n in range(meta.num_inputs())],
                "outputs": [described(meta.output_tensor_meta(0))],
                "runtimeConstraints": [],
            }
        self.schemas = getattr(self, "schemas", {}) | {path: found | json.loads(stated or "{}")}
        return self.schemas[path]

    def execute(self, path, method, inputs, shapes):
        for tensor, spec in zip(inputs, self.schemas[path][method]["inputs"], strict=True):
            dims = zip(tensor["shape"], spec["shape"], strict=True)
            assert tensor["dtype"] == spec["dtype"] and all(n == d.get("value", n) for n, d in dims)
        name = method if Path(path) == self.built.model else Path(path).stem
        (outputs,) = self.methods(name, [[*map(_array, inputs)]])
        assert [list(each.shape) for each in outputs] == shapes
        return outputs

    def encode(self, path, text):
        return Tokenizer.from_file(path).encode(text).ids

    def decode(self, path, ids):
        return Tokenizer.from_file(path).decode(ids)

    def resize(self, tensor, shape, options):
        assert (options["mode"], options["interpolation"]) == ("stretch", "area")
        return np.asarray(Image.fromarray(_array(tensor)).resize(shape[1::-1], Image.BOX))

    def channels_first(self, tensor, shape, _):
        return _array(tensor).transpose(2, 0, 1)

    def normalize(self, tensor, shape, options):
        alpha, beta = (np.reshape(options[name], (-1, 1, 1)) for name in ("alpha", "beta"))
        return _array(tensor) * alpha + beta

    def softmax(self, tensor, shape, _):
        return np.exp(_array(tensor)) / np.exp(_array(tensor)).sum()

    def _feed(self, ids):
        """At the position that the runner has, whatever the file's state holds."""
        chunk = read_outline(self.built.model).metadata["get_max_seq_len"]
        for start in range(0, len(ids), chunk):
            inputs = [np.array([ids[start : start + chunk]]), np.array([len(self.held)])]
            self.logits = self.methods("forward", [inputs])[0][0].ravel()
            self.held += ids[start : start + chunk]

    def prefill(self, text):
        self._feed(load_tokenizer(self.built.out).encode(text))

    def generate(self, prompt, config):
        self.prompts.append(prompt)
        if not isinstance(prompt, str):  # with pictures
            return []
        assert config["temperature"] == 0 and config["echo"] is False
        self.prefill(prompt)
        tokens, stops = [], self.built.manifest["metadata"]["eos_ids"]
        while len(tokens) < config["maxNewTokens"] and not (tokens[1:] and tokens[-1] in stops):
            self._feed(tokens[-1:])
            self.steps.append(([*self.held], self.logits))
            tokens.append(int(self.logits.argmax()))
        tokenizer = load_tokenizer(self.built.out)
        return [tokenizer.decode([token]) for token in tokens]

    def reset(self, position):
        del self.held[position:]

    def cache(self):
        context = self.built.manifest["recipe"]["export"]["context_length"]
        return {"pos": len(self.held), "remainingTokens": context - len(self.held)}
