"""The exporter's backend and quantization options, as a recipe's `backend` and `quant`."""

import importlib
import re
from typing import Any

from edgemake.commands.importer.draft import Draft
from edgemake.quant.schemes import SCHEMES

_BACKENDS = ("xnnpack", "vulkan", "openvino", "coreml", "qnn")  # in the exporter's order of choice
_QMODE, _PT2E = "quantization.qmode", "quantization.pt2e_quantize"
_GROUP, _EMBEDDING = "quantization.group_size", "quantization.embedding_quantize"
_DTYPE = "model.dtype_override"

# An option's value -> the nearest scheme, and how the exporter's differs from it, if it does.
_PER_ROW = "4-bit weights come in groups, not with one scale a row"
_STATIC = "only qnn has static activations, and they are 16-bit"
_SCHEMES = {
    "int8": ("8w", ""),
    "4w": ("4w", ""),
    "8da4w": ("8da4w", ""),
    "8da8w": ("8da8w", ""),
    "8da4w-gptq": ("8da4w", ""),
    "xnnpack_dynamic": ("8da8w", ""),
    "xnnpack_dynamic_qc4": ("qc4w", ""),
    "openvino_4wo": ("4w", ""),
    "openvino_8wo": ("8w", ""),
    "vulkan_8w": ("8w", ""),
    "qnn_16a4w": ("16a4w", ""),
    "qnn_16a16w": ("16a8w", "weights have at most 8 bits"),
    "b4w": ("4w", ""),
    "c4w": ("4w", _PER_ROW),
    "coreml_c4w": ("4w", _PER_ROW),
    **{f"coreml_{kind}8a_c{n}w": (f"{n}w", _STATIC) for kind in ("", "baseline_") for n in (4, 8)},
    **{f"{kind}_8a8w": ("16a8w", _STATIC) for kind in ("qnn", "tosa", "ethosu", "vgf")},
    **{f"{kind}_16a8w": ("16a8w", "") for kind in ("ethosu", "vgf")},
}
_DEFAULT_GROUPS = {"8da4w": 128, "8da4w-gptq": 128, "4w": 256}


def _support(backend: str) -> Any:
    """What has the backend's `schemes` and `dtypes`."""
    module = importlib.import_module(f"edgemake.backends.{backend}")
    return getattr(module, "SUPPORT", module.BACKEND)


def _asked_scheme(draft: Draft) -> tuple[str | None, str, str]:
    """The option that sets the scheme, the nearest scheme, and how the two differ."""
    options = (_QMODE, _PT2E, "backend.coreml.quantize")
    option = next((each for each in options if each in draft.given), None)
    if option is None:
        return None, "none", ""
    value = draft.take(option)
    if low_bit := re.fullmatch(r"torchao:(8da|fpa)([1-8])w", value):
        bits = 4 if int(low_bit[2]) <= 4 else 8
        scheme = f"8da{bits}w" if low_bit[1] == "8da" else f"{bits}w"
        return option, scheme, "there is no backend for torchao's own kernels"
    if value not in _SCHEMES:
        raise draft.error(option, "names no scheme of the exporter", "correct it")
    return option, *_SCHEMES[value]


def _choose_backend(draft: Draft, scheme: str) -> str:
    for name in _BACKENDS:
        if draft.take(option := f"backend.{name}.enabled"):
            draft.put("backend", name, option)
            return name
    given = draft.given
    other = any(key.endswith(".enabled") and given[key].value for key in given)
    name = "xnnpack" if other or scheme != "none" else "portable"
    draft.put("backend", name)
    if name == "portable":
        fix = "for a much faster program, choose backend=xnnpack"
        draft.differs("no delegate is asked for, so the backend is portable", fix)
    elif other:
        draft.differs("the backend is xnnpack, which runs on any CPU")
    elif not (_PT2E in given and given[_PT2E].value.startswith("xnnpack")):
        draft.differs("the backend is xnnpack though none is asked for: portable is float only")
    return name


def _backend_options(draft: Draft, backend: str, scheme: str) -> None:
    if backend == "qnn":
        soc = draft.take(option := "backend.qnn.soc_model")
        draft.put("backend.soc", soc or "SM8650", option)
        if not soc:
            draft.differs("backend.soc is SM8650, the exporter's default", "name your phone's chip")
    if backend == "coreml":
        draft.copy("backend.coreml.compute_units", "backend.compute_units")
        if ios := draft.take(option := "backend.coreml.ios"):
            oldest = 18 if scheme == "4w" else 17
            draft.put("backend.minimum_os", f"ios{max(ios, oldest)}", option)
            if ios < oldest:
                draft.decline(option, f"quant={scheme} needs iOS {oldest}, which the recipe has")
    dtype, dtypes = draft.take(_DTYPE), _support(backend).dtypes
    if dtype in ("fp32", "fp16", "bf16") and dtype not in dtypes:
        draft.decline(_DTYPE, f"{backend} takes {' or '.join(dtypes)}; the recipe has {dtypes[0]}")
        draft.put("export.dtype", dtypes[0], _DTYPE)
    else:
        draft.copy(_DTYPE, "export.dtype")
    cache = "model.quantize_kv_cache"
    if backend == "xnnpack" and dtype != "fp16" and draft.take(cache):
        draft.put("backend.kv_cache_bits", 8, cache)


def _group_size(draft: Draft, mode: str) -> None:
    nncf = "backend.openvino.nncf_compression_group_size"
    option = nncf if nncf in draft.given and mode == "openvino_4wo" else _GROUP
    size = draft.take(option)
    if size == 0:
        draft.decline(option, f"{_PER_ROW}; on xnnpack, quant=fast has one a row")
    elif size:
        draft.put("quant.group_size", size, option)
    elif theirs := _DEFAULT_GROUPS.get(mode):
        message = f"the exporter's groups have {theirs} weights, and the recipe's are smaller"
        draft.differs(message, f"for a smaller, less exact file, set quant.group_size: {theirs}")


def _method(draft: Draft, mode: str, scheme: str) -> None:
    if mode.endswith("gptq"):
        draft.put("quant.method", "gptq", _QMODE)
    elif SCHEMES[scheme].bits == 4:
        if draft.take(option := "quantization.use_hqq") is False:
            draft.put("quant.method", "rtn", option)
        elif mode in _DEFAULT_GROUPS:
            draft.differs("scales are found by quant.method mse, where the exporter uses HQQ")
    amount = "quantization.calibration_limit", "quantization.calibration_seq_length"
    calibrates = mode.endswith("gptq") or SCHEMES[scheme].activations == "static int16"
    if calibrates and all(option in draft.given for option in amount):
        samples, length = map(draft.take, amount)
        draft.put("quant.calibration.tokens", samples * length, amount[0])


def _embedding(draft: Draft, scheme: str) -> None:
    text = draft.take(_EMBEDDING)
    if text is None:
        if scheme != "none":
            draft.put("quant.embedding.bits", 32)
            message = "the embedding stays float, as with the exporter; other recipes have 8 bits"
            draft.differs(message, "for a smaller file, remove quant.embedding")
        return
    match = re.fullmatch(r"(torchao:)?(\d),(\d{1,9}|[Nn]one)(,\w+)?", text.replace(" ", ""))
    if not match:
        raise draft.error(_EMBEDDING, "is not BITS,GROUP_SIZE", "write it as 4,32 or 8,0")
    bits, size = 4 if int(match[2]) <= 4 else 8, int(match[3]) if match[3].isdecimal() else 0
    draft.put("quant.embedding.bits", bits, _EMBEDDING)
    if size:
        draft.put("quant.embedding.group_size", size, _EMBEDDING)
    elif bits == 8 and scheme in ("8da4w", "4w"):  # the exporter's, even where the table is tied
        draft.put("quant.classifier.bits", 4)
    if bits != int(match[2]):
        draft.decline(_EMBEDDING, f"an embedding has 4 or 8 bits; the recipe has {bits}")
    elif match[1]:
        draft.decline(_EMBEDDING, "the width is kept, but ExecuTorch's own kernel looks it up")
    elif bits == 4 and not size:
        draft.decline(_EMBEDDING, _PER_ROW)


def translate_target(draft: Draft) -> None:
    option, scheme, difference = _asked_scheme(draft)
    backend = _choose_backend(draft, scheme)
    offered = _support(backend).schemes
    if scheme not in offered:
        difference = f"{backend} has no kernels for {scheme}"
        bits = SCHEMES[scheme].bits
        scheme = min(offered, key=lambda name: (SCHEMES[name].bits != bits, name == "none"))
    draft.put("quant", scheme, option)
    if option:
        if difference:
            draft.decline(option, f"{difference}; the recipe has quant={scheme}")
        if SCHEMES[scheme].bits == 4 and SCHEMES[scheme].grouped:
            _group_size(draft, draft.take(option))
        _method(draft, draft.take(option), scheme)
    _embedding(draft, scheme)
    _backend_options(draft, backend, scheme)
