"""ExecuTorch's error codes (runtime/core/error.h), and what usually causes each."""

from dataclasses import dataclass
from enum import IntEnum


class Code(IntEnum):
    Ok = 0x00
    Internal = 0x01
    InvalidState = 0x02
    EndOfMethod = 0x03
    AlreadyLoaded = 0x04
    NotSupported = 0x10
    NotImplemented = 0x11
    InvalidArgument = 0x12
    InvalidType = 0x13
    OperatorMissing = 0x14
    RegistrationExceedingMaxKernels = 0x15
    RegistrationAlreadyRegistered = 0x16
    NotFound = 0x20
    MemoryAllocationFailed = 0x21
    AccessFailed = 0x22
    InvalidProgram = 0x23
    InvalidExternalData = 0x24
    OutOfResources = 0x25
    DelegateInvalidCompatibility = 0x30
    DelegateMemoryAllocationFailed = 0x31
    DelegateInvalidHandle = 0x32


def title(code: int) -> str:
    """Apps show a code in decimal and logs in hex, so both are given."""
    return f"{int(code)} ({code:#04x}, {Code(code).name})"


MEANINGS = {
    Code.Ok: "the call succeeded",
    Code.Internal: "a backend or the runtime failed inside",
    Code.InvalidState: "something that the call relies on was not set up",
    Code.EndOfMethod: "a method that is run step by step has no step left",
    Code.AlreadyLoaded: "the resource is loaded already",
    Code.NotSupported: "the operation is not allowed here",
    Code.NotImplemented: "this build does not implement the operation",
    Code.InvalidArgument: "an argument, an input or a size is wrong",
    Code.InvalidType: "a value has the wrong type",
    Code.OperatorMissing: "the app has no kernel for an operator",
    Code.RegistrationExceedingMaxKernels: "the table of kernels is full",
    Code.RegistrationAlreadyRegistered: "a kernel was registered twice",
    Code.NotFound: "a backend or named data was not found",
    Code.MemoryAllocationFailed: "memory could not be allocated",
    Code.AccessFailed: "a file could not be opened, mapped or read",
    Code.InvalidProgram: "the file is not a valid program",
    Code.InvalidExternalData: "the weights outside the program are missing or wrong",
    Code.OutOfResources: "a resource other than memory ran out",
    Code.DelegateInvalidCompatibility: "a backend cannot read what was compiled for it",
    Code.DelegateMemoryAllocationFailed: "a backend could not allocate its memory",
    Code.DelegateInvalidHandle: "a delegate was called without a valid handle",
}


@dataclass(frozen=True)
class Cause:
    """`log` matches the line that proves it. `trait` is what a file must have for it to apply."""

    code: Code
    text: str
    fix: str
    log: str | None = None
    trait: str | None = None


_SAME_VERSION = "export with the ExecuTorch version that the app uses, or upgrade that one"
_GIVE_DATA = "give the app the .ptd that was exported with this .pte, as its data path"
_LESS_MEMORY = "lower export.context_length or export.prefill_chunk, or quantize more"
_STATIC = "send as many tokens a call as it was exported for, or set export.dynamic_shape=true"

# Within a code, the likeliest come first.
CAUSES = (
    Cause(
        Code.Internal,
        "the app lacks Qualcomm's libraries, or those for this chip's Hexagon version",
        "ship libQnnHtp.so, libQnnSystem.so and the chip's Stub and Skel libraries, and point "
        "ADSP_LIBRARY_PATH at their folder",
        r"Cannot Open QNN library|Failed to load skel|Fail to load Qnn library",
        "QnnBackend",
    ),
    Cause(
        Code.Internal,
        "the file was compiled for another chip, or by a newer QNN than the app ships",
        "build with this phone's backend.soc, and ship the QNN version that `inspect` names",
        r"Can't create context from binary|newer context binary|Request feature arch",
        "QnnBackend",
    ),
    Cause(
        Code.Internal,
        "XNNPACK cannot run its graph on these shapes, or on this CPU",
        "check the inputs' shapes against `edgemake inspect`; for fp16, try export.dtype=fp32",
        r"xnn_status_\w+|Propagating input shapes failed",
        "XnnpackBackend",
    ),
    Cause(
        Code.Internal,
        "a backend failed to start or to run",
        "read the lines before the code in the log (adb logcat -s ExecuTorch)",
        trait="delegates",
    ),
    Cause(
        Code.InvalidState,
        "the text runner was not created, because it cannot load the tokenizer",
        "check it with `edgemake inspect FILE --runtime PROFILE --tokenizer T`",
        r"Tokenizer is null or not loaded|Failed to load tokenizer",
    ),
    Cause(
        Code.InvalidState,
        "the text runner was not created, because it cannot read get_max_seq_len from the file",
        "check the model's path, and export it with that constant method",
        r"Required metadata method|Failed reading method names",
        "no metadata",
    ),
    Cause(
        Code.InvalidState,
        "the program keeps its tensors in a .ptd, and none was given",
        _GIVE_DATA,
        r"external_data_map is null|named_data_map is null",
        "external",
    ),
    Cause(
        Code.InvalidState,
        "a method was run after its loading or an earlier run had failed",
        "find the first error in the log, and load the model again",
        r"Cannot execute until method has been initialized|previously failed to initialize",
    ),
    Cause(
        Code.EndOfMethod,
        "Method::step() reached the end, which is its normal way to say so",
        "stop stepping, and call reset_execution() before the next run",
    ),
    Cause(
        Code.AlreadyLoaded,
        "the app loaded the same resource twice",
        "load it once and keep it, or treat this code as success",
    ),
    Cause(
        Code.NotSupported,
        "an input's shape differs from the fixed one that the program was exported with",
        _STATIC,
        r"Attempted to resize a static tensor",
        "static",
    ),
    Cause(
        Code.NotSupported,
        "an input is larger than its upper bound, or has another rank",
        "split the prompt, or raise export.prefill_chunk",
        r"Attempted to resize a bounded tensor|Attempted to change the tensor rank",
        "dynamic",
    ),
    Cause(
        Code.NotSupported,
        "the app asked for a feature that its ExecuTorch was built without",
        "read the line before the code in the log, and turn on that build option",
    ),
    Cause(
        Code.NotImplemented,
        "the file uses an operation that this version of a backend or loader lacks",
        _SAME_VERSION,
        r"Unhandled node type",
    ),
    Cause(
        Code.InvalidArgument,
        "the inputs differ from the method's in number, type or shape",
        "pass what `edgemake inspect` lists; token ids are int64",
        r"Error resizing tensor at input|has unexpected scalar type|Invalid number of inputs"
        r"|Input \d+ has not been set|but the method expects",
    ),
    Cause(
        Code.InvalidArgument,
        "the prompt and the text so far are longer than the context",
        "shorten the prompt, reset the runner, or raise export.context_length",
        r"num_prompt_tokens \d+ >=|Max seq length exceeded|start_pos.{0,80} (cache size|max seq)",
    ),
    Cause(
        Code.InvalidArgument,
        "a token id lies outside the embedding, because the tokenizer is another model's",
        "ship the tokenizer from the artifact's folder",
        r"indices_ptr\[\d+\] \d+ >=|Index out of bounds for weight",
    ),
    Cause(
        Code.InvalidArgument,
        "the program has no method of that name",
        "call one of the methods that `edgemake inspect` lists",
        r"No method named",
    ),
    Cause(
        Code.InvalidArgument,
        "the file is empty or nearly so, or refers to data past its end",
        "copy it again, and compare its size with the original's",
        r"offset \d+ \+ size \d+ > file_size_|XNNHeader may be corrupt",
        "damaged",
    ),
    Cause(
        Code.InvalidType,
        "the app passed or read a tensor where the method has a scalar, or the reverse",
        "use the types that `edgemake inspect` lists",
    ),
    Cause(
        Code.OperatorMissing,
        "the app does not link a kernel library, or the linker dropped it as unused",
        "link it whole: -Wl,--whole-archive, or -force_load in Xcode",
        r"Missing operator|kernel '\S+' not found",
        "operators",
    ),
    Cause(
        Code.OperatorMissing,
        "the app's kernels are older than the exporter, or were selected for another model",
        _SAME_VERSION + "; redo a selective build with this file's operators",
        trait="operators",
    ),
    Cause(
        Code.RegistrationExceedingMaxKernels,
        "the app links more kernels than its runtime has room for",
        "raise MAX_KERNEL_NUM, or link fewer kernel libraries",
        r"exceeds the limit \d+",
    ),
    Cause(
        Code.RegistrationAlreadyRegistered,
        "two kernel libraries have the same operator, as the portable and the optimized do",
        "link only one of them, once",
        r"Re-registering",
    ),
    Cause(
        Code.NotFound,
        "the file was compiled for a backend that the app does not link",
        "link that backend into the app, or build the model for one that it has",
        r"Backend \w+ is not registered",
        "delegates",
    ),
    Cause(
        Code.NotFound,
        "the app links the backend, but the device lacks its driver or libraries",
        "ship the vendor's libraries, or build with backend=xnnpack for this device",
        r"Backend \w+ is not available",
        "accelerator",
    ),
    Cause(
        Code.NotFound,
        "weights that the program asks for by name are missing: no .ptd, or another model's",
        _GIVE_DATA,
        r"Failed to get constant data for key|Failed to get metadata for key",
        "external",
    ),
    Cause(
        Code.MemoryAllocationFailed,
        "the weights and the planned memory are more than the app may have",
        _LESS_MEMORY + "; load the file with mmap",
        r"Failed to allocate|Malloc failed",
    ),
    Cause(
        Code.MemoryAllocationFailed,
        "a fixed pool that the app gave to the runtime is too small",
        "size the planned buffers from MethodMeta, and enlarge the method allocator's pool",
        r"Memory allocation failed: \d+B requested",
    ),
    Cause(
        Code.MemoryAllocationFailed,
        "the file is damaged, so that a tensor lies outside the planned memory",
        "copy it again, and compare its SHA-256 with the one in manifest.json",
        trait="damaged",
    ),
    Cause(
        Code.AccessFailed,
        "the path is wrong, or the app may not read it",
        "copy the file into the app's own storage; an asset inside the .apk has no path",
        r"Failed to open |Could not get length of",
    ),
    Cause(
        Code.AccessFailed,
        "the file could not be mapped, or locked in memory",
        "load it with mmap and without mlock, in a 64-bit process",
        r"Failed to map |mlock\(.{0,60} failed",
    ),
    Cause(
        Code.InvalidProgram,
        "the file is truncated or damaged",
        "copy it again, and compare its SHA-256 with the one in manifest.json",
        r"File size is too small\. |Verification failed|Extended header may be corrupt",
        "damaged",
    ),
    Cause(
        Code.InvalidProgram,
        "the file is not a .pte, but perhaps a checkpoint, a tokenizer, a Git LFS pointer or a "
        "web page",
        "check the path, and that the model's and the tokenizer's are not swapped",
        r"Program identifier '.{0,16}' != expected",
        "damaged",
    ),
    Cause(
        Code.InvalidProgram,
        "Core ML could not compile it: the OS is older than its minimum, or the disk is full",
        "update the OS or build for an older one, and free some storage",
        r"Failed to init the model",
        "CoreMLBackend",
    ),
    Cause(
        Code.InvalidProgram,
        "the file was exported by a newer ExecuTorch than the app's",
        _SAME_VERSION,
        r"Program schema version \d+ is newer|Unknown KernelTypes value",
    ),
    Cause(
        Code.InvalidExternalData,
        "the .ptd is missing, truncated, or from another export",
        _GIVE_DATA,
        r"Failed to load constant data for key|(Sizes|Scalar type|Dim) mismatch"
        r"|FlatTensor (header|identifier)|from flat_tensor header",
        "external",
    ),
    Cause(
        Code.InvalidExternalData,
        "the app passed something that is not a .ptd as the data path, such as the tokenizer",
        "pass a data path only for a program that needs one",
    ),
    Cause(
        Code.OutOfResources,
        "a fixed limit was reached, such as the capacity of a cache or of a debug buffer",
        "read the line before the code in the log, and raise that limit or unload other models",
    ),
    Cause(
        Code.DelegateInvalidCompatibility,
        "a delegate was compiled in a format that the app's backend does not read, or is damaged",
        _SAME_VERSION + "; if they match, copy the file again",
        r"Serialization Format version identifier|FlatBuffer verification failed",
        "delegates",
    ),
    Cause(
        Code.DelegateMemoryAllocationFailed,
        "the GPU or NPU has too little memory for a delegate",
        _LESS_MEMORY + ", or lower backend.shard_mb",
        trait="delegates",
    ),
    Cause(
        Code.DelegateInvalidHandle,
        "a delegate ran after it was destroyed, or after it failed to start",
        "keep the module alive while it runs, and do not unload it from another thread",
        trait="delegates",
    ),
)


@dataclass(frozen=True)
class Failure:
    """One thing that would go wrong. `code` is None if the app would get no code, as in a crash."""

    code: int | None
    cause: str
    fix: str
    when: str = "load"  # or "generate"
    log: str | None = None  # what the runtime prints

    def __str__(self) -> str:
        return f"{'no code' if self.code is None else 'error ' + title(self.code)}: {self.cause}"
