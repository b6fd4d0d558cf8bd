"""Small tokenizers with the steps, added tokens and kinds of template that real families have."""

import json
from dataclasses import dataclass
from pathlib import Path

from pytorch_tokenizers import CppHFTokenizer
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.trainers import BpeTrainer

import tiny
from edgemake.engine.step import Job
from edgemake.tokenizer.info import read_tokenizer
from edgemake.tokenizer.load import Shipment
from edgemake.tokenizer.ship import ship as ship_stage
from edgemake.tokenizer.vocabularies import TIKTOKEN_PATTERN as LLAMA_3
from edgemake.verify import ids

WORDS = [
    *("Hi", "there", "the", "fox", "It's", "DON'T", "camelCase", "12345", "3.14", "x<=y;", "a/b"),
    *(
        "café",
        "Größe",
        "Việt",
        "Привет",
        "مرحبا",
        "长高门",
        "東京",
        "안녕하세요",
        "नमस्ते",
        "🙂",
        "👍🏽",
    ),
    *(" ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", ".", "<", "|>"),
]
CORPUS = [tiny.TEXT, *(" ".join(WORDS), "".join(WORDS)) * 2]
QWEN_3_5 = LLAMA_3.replace("{1,3}", "").replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _template(start, end, *, first="", answer="{{ m.content }}", opening=""):
    """Each turn is `start`, with its role for ROLE, its words, and `end`."""
    turn = start.replace("ROLE", "{{ m.role }}")
    words = "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}{% endif %}"
    ask = start.replace("ROLE", "assistant") + opening
    body = "{% for m in messages %}" + turn + words + end + "{% endfor %}"
    return first + body + "{% if add_generation_prompt %}" + ask + "{% endif %}"


def tool_template(call):
    """ChatML with tools. `call` writes one call, whose function is `f`."""
    listed = "{% for t in tools or () %}{{ t.function.name }};{% endfor %}"
    calls = "{% for c in m.tool_calls or () %}{% set f = c.function %}" + call + "{% endfor %}"
    return _template(*_CHATML, first=listed, answer="{{ m.content }}" + calls)


def _words(pattern, behavior="isolated"):
    cut = pre.Split(Regex(pattern), behavior, invert=behavior == "removed")
    return pre.Sequence([cut, pre.ByteLevel(False, use_regex=False)])


@dataclass(frozen=True)
class Shape:
    """`special` begins with the BOS, the end of a document and the end of a turn."""

    special: tuple
    template: str | None
    splits: object = None  # byte-level if this ends in ByteLevel, else SentencePiece's
    normalizer: object = None
    adds_bos: bool = False


_BOS, _MARKED = "{{ bos_token }}", "{% generation %}{{ m.content }}{% endgeneration %}"
_IM = ("<|im_end|>", "<|im_start|>")
_CHATML = "<|im_start|>ROLE\n", "<|im_end|>\n"
_THINK = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_DATED = "<|im_start|>system\nToday: {{ strftime_now('%Y') }}<|im_end|>\n"
_SPACES = normalizers.Replace(" ", "▁")
_PREPENDS = normalizers.Sequence([normalizers.Prepend("▁"), _SPACES])
_ZEPHYR = _template("<|ROLE|>\n", "{{ eos_token }}\n")
_STRIPPING = [AddedToken(f"<|{w}|>", rstrip=True, normalized=False) for w in ("end", "user")]
SHAPES = {
    "gpt2": Shape(("<|endoftext|>",) * 3, None, pre.ByteLevel(False)),
    "smollm2": Shape(
        ("<|im_start|>", "<|endoftext|>", "<|im_end|>"),
        _template(*_CHATML),
        pre.Sequence([pre.Digits(True), pre.ByteLevel(False)]),
    ),
    "smollm3": Shape(
        ("<|begin_of_text|>", "<|end_of_text|>", *_IM, "<think>", "</think>"),
        _template(*_CHATML, first=_DATED, answer=_MARKED, opening=_THINK),
        _words(LLAMA_3),
    ),
    "qwen3_5": Shape(
        ("<|endoftext|>", "<|endoftext|>", *_IM, "<think>", "</think>"),
        _template(*_CHATML, opening=_THINK),
        _words(QWEN_3_5),
        normalizers.NFC(),
    ),
    "lfm2": Shape(
        ("<|startoftext|>", "<|endoftext|>", *_IM),
        _template(*_CHATML, first=_BOS, answer=_MARKED),
        _words(LLAMA_3),
        adds_bos=True,
    ),
    "olmo": Shape(
        ("<|endoftext|>", "<|endoftext|>", *_IM, "|||PHONE_NUMBER|||"),
        _template(*_CHATML, first=_BOS),
        _words(LLAMA_3, "removed"),
    ),
    "ministral": Shape(
        ("<s>", "</s>", "</s>", "[user]", *(f"<SPECIAL_{i}>" for i in range(12))),
        _template("[ROLE]", "{{ eos_token }}", first=_BOS),
        _words(TEKKEN),
        adds_bos=True,
    ),
    "gemma": Shape(
        ("<bos>", "<eos>", "<end_of_turn>", "<start_of_turn>", "\n", "\n\n", "\t", "▁▁", "▁▁▁▁"),
        _template("<start_of_turn>ROLE\n", "<end_of_turn>\n", first=_BOS),
        pre.Split(" ", "merged_with_previous"),
        _SPACES,
        adds_bos=True,
    ),
    "llama2": Shape(("<s>", "</s>", "</s>"), _ZEPHYR, None, _PREPENDS, True),
    "phi3": Shape(
        ("<s>", "</s>", *_STRIPPING), _template("<|ROLE|>\n", "<|end|>\n"), None, _PREPENDS, True
    ),
    "mistral": Shape(
        ("<s>", "</s>", "</s>", "[user]"),
        _template("[ROLE]", "{{ eos_token }}", first=_BOS),
        pre.Metaspace(prepend_scheme="first", split=False),
        adds_bos=True,
    ),
    "metaspace": Shape(("<s>", "</s>", "</s>"), _ZEPHYR, pre.Metaspace()),
}


def make(name, size=560):
    shape = SHAPES[name]
    byte_level = "ByteLevel" in str(shape.splits)
    trained = Tokenizer(models.BPE())
    trained.normalizer = shape.normalizer
    trained.pre_tokenizer = shape.splits if byte_level else pre.Metaspace()
    alphabet = pre.ByteLevel.alphabet() if byte_level else []
    trained.train_from_iterator(
        CORPUS if byte_level else [text.replace("长", "").replace("🙂", "") for text in CORPUS],
        BpeTrainer(vocab_size=size - 290 * (not byte_level), initial_alphabet=alphabet),
    )
    model = json.loads(trained.to_str())["model"]
    vocab, merges = model["vocab"], [tuple(pair) for pair in model["merges"]]
    options = {}
    if not byte_level:
        merges += [("▁", "▁"), ("▁▁", "▁▁")]
        for text in ("<unk>", "▁▁", "▁▁▁▁", *(f"<0x{byte:02X}>" for byte in range(256))):
            vocab.setdefault(text, len(vocab))
        options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    made = Tokenizer(models.BPE(vocab, merges, **options))
    made.normalizer, made.pre_tokenizer = shape.normalizer, shape.splits
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.ByteLevel() if byte_level else decoders.Sequence(back)
    made.add_special_tokens([*dict.fromkeys(shape.special), *["<unk>"] * (not byte_level)])
    if shape.adds_bos:
        bos = shape.special[0]
        pair = (bos, made.token_to_id(bos))
        made.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[pair])
    return made


def save(folder, name, tokenizer=None, **config):
    shape, tokenizer = SHAPES[name], tokenizer or make(name)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    bos, eos = shape.special[:2]
    named = {"bos_token": bos, "eos_token": eos, "chat_template": shape.template}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | config))
    return tokenizer


@dataclass(frozen=True)
class Shipped:
    source: dict
    params: Shipment
    out: Path
    result: dict

    def native(self):
        native = CppHFTokenizer()
        native.load(str(self.out / self.result["file"]))
        return native

    def verify(self):
        files = {"source": self.source, "shipped": {p.name: p for p in self.out.iterdir()}}
        return ids.verify(Job(self.params, files, {"shipped": self.result}, self.out, print))


def ship(folder, out, model_type="llama"):
    """The tokenizer stage alone, which needs no model."""
    files = {path.name: path for path in folder.iterdir()}
    info = read_tokenizer(files, model_type)
    source = {name: files[name] for name in info.files}
    params = Shipment(info.main_file, None, info.built_by)
    out.mkdir(exist_ok=True)
    result = ship_stage(Job(params, {"tokenizer": source}, {}, out, print))
    return Shipped(source, params, out, result)
