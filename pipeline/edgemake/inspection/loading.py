"""What a runtime would say to a program, found by the checks that it makes, in its order.

That order is the .ptd, then for each method its tensors, its delegates and its operators.
"""

from collections.abc import Iterator
from typing import Any

from edgemake.backends.qnn.chips import HEXAGON
from edgemake.engine.disk import format_size
from edgemake.errors import Problem, install_extra
from edgemake.formats.faults import some
from edgemake.formats.pte.data_file import DataFile
from edgemake.formats.pte.outline import Method
from edgemake.inspection.codes import Code, Failure
from edgemake.inspection.delegates import Contents, qnn_libraries
from edgemake.inspection.libraries import (
    BACKENDS,
    KERNELS,
    Library,
    backend_library,
    kernel_library,
)
from edgemake.inspection.package import Package
from edgemake.inspection.profile import Profile

Finding = Failure | Problem  # a Problem is a warning: something that could not be ruled out

_GIVE_DATA = "give the app the .ptd that was exported with this .pte (here: --data FILE)"


def load_findings(package: Package, profile: Profile) -> Iterator[Finding]:
    """The first Failure is the one that the app would show. A finding may come many times."""
    if isinstance(package.data, Problem):
        short = "has only" in package.data.message
        code = Code.InvalidArgument if short else Code.InvalidExternalData
        yield Failure(code, package.data.message, package.data.fix or _GIVE_DATA)
    for method in sorted(package.outline.methods, key=lambda each: each.name != "forward"):
        yield from _tensors(method, package)
        for delegate in method.delegates:
            contents = package.contents(delegate)
            if not (linked := profile.has_backend(delegate.backend)):
                yield missing_backend(delegate.backend, profile)
            if contents.fault:
                yield contents.fault
            elif delegate.backend == "QnnBackend":
                yield from _qnn(contents.settings, profile)
            elif delegate.backend == "CoreMLBackend" and linked:
                yield from _coreml(contents.settings, profile)
            yield from _named_weights(delegate.backend, contents, package, profile)
        yield from _operators(method, profile)
    if profile.memory_mb and package.memory_bytes > profile.memory_mb * 1e6:
        yield Failure(
            None,
            f"it needs at least {format_size(package.memory_bytes)} of memory, and {profile.name} "
            f"allows {format_size(profile.memory_mb * 1e6)}; the system would end the app",
            "lower export.context_length or export.prefill_chunk, or quantize more",
        )


def _how_to_link(library: Library, profile: Profile) -> str:
    if profile.react_native:
        return "choose react-native-android or react-native-ios as the runtime, if that one has it"
    if profile.platform == "android" and library.android:
        return f"depend on org.pytorch:{library.android}, or link {library.cmake} yourself"
    if profile.platform == "ios" and library.ios:
        return f"add the Swift package's {library.ios}, with -force_load"
    return f"link {library.cmake or library.name} into the app, as a whole archive"


def missing_backend(backend: str, profile: Profile) -> Failure:
    library = backend_library(backend)
    has = [BACKENDS[name].name for name in BACKENDS if name in profile.backends]
    rebuild = f"build the model with backend={'xnnpack' if 'xnnpack' in has else 'portable'}"
    foreign = {"android": library.ios, "ios": library.android}.get(profile.platform or "")
    if profile.platform == "host":
        extra = install_extra("openvino") if library.name == "openvino" else None
        fix = f"{extra or 'run it on a device that has that backend'}; or {rebuild}"
    elif foreign and not (library.android and library.ios):
        fix = f"that backend is for another platform: {rebuild}"
    else:
        fix = f"{_how_to_link(library, profile)}; or {rebuild}"
    cause = f"the program needs {backend}, and {profile.name} has {', '.join(has) or 'no backend'}"
    return Failure(Code.NotFound, cause, fix, log=f"Backend {backend} is not registered.")


def _tensors(method: Method, package: Package) -> Iterator[Failure]:
    wanted, data = method.external_tensors, package.data
    if wanted and data is None:
        cause = f"it keeps {len(wanted)} of its tensors in a .ptd, and there is none"
        yield Failure(Code.InvalidState, cause, _GIVE_DATA, log="external_data_map is null")
    if not isinstance(data, DataFile):
        return
    for name, tensor in wanted.items():
        if name not in data.entries:
            yield Failure(Code.NotFound, f"{data.path.name} has no tensor {name}", _GIVE_DATA)
            return
        found = data.entries[name].tensor
        if not found or (found.dtype, found.shape) != (tensor.dtype, tensor.shape):
            cause = f"{name} should be {tensor}, and is {found or 'bytes'} in {data.path.name}"
            yield Failure(Code.InvalidExternalData, cause, _GIVE_DATA)
            return


def _named_weights(
    backend: str, contents: Contents, package: Package, profile: Profile
) -> Iterator[Failure]:
    held, data = package.outline.named_data, package.data
    given = data.entries if isinstance(data, DataFile) else {}
    if isinstance(data, Problem) or all(key in held or key in given for key in contents.keys):
        return
    where = f"{data.path.name} lacks some" if data else "there is no .ptd"
    cause = f"{backend} needs weights that are not in the program, and {where}"
    code = {"CoreMLBackend": Code.InvalidProgram}.get(backend)
    if backend == "XnnpackBackend" and (held or data):
        # The phone packages turn on XNNPACK's weight cache, which has its own code for this.
        code = Code.NotFound if profile.platform == "host" else Code.InvalidExternalData
    yield Failure(code, cause + ("" if code else "; the app would crash"), _GIVE_DATA)


def _operators(method: Method, profile: Profile) -> Iterator[Failure]:
    missing: dict[str | None, list[str]] = {}
    for operator in method.operators:
        if not profile.has_operator(operator):
            missing.setdefault(kernel_library(operator), []).append(operator)
    for library, names in missing.items():
        if library is None:
            fix = "upgrade the app's ExecuTorch, link your own kernels, or avoid these operators"
        elif any(kernel_library(operator) == library for operator in profile.operators):
            fix = f"upgrade its {library} kernels, or add these operators to its selective build"
        else:
            fix = _how_to_link(KERNELS[library], profile)
        cause = f"{profile.name} has no kernel for {some(names)}"
        yield Failure(Code.OperatorMissing, cause, fix, log=f"Missing operator: [N] {names[0]}")


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]


def _qnn(settings: dict[str, Any], profile: Profile) -> Iterator[Finding]:
    def fails(cause: str, fix: str) -> Failure:
        return Failure(Code.Internal, cause, fix, log="Fail to initialize Qnn Manager")

    def unsure(message: str, fix: str) -> Problem:
        return Problem(message, fix, severity="warning")

    chips, version = " or ".join(settings["soc"]), settings.get("qnn_version")
    if profile.platform == "host":  # the emulator stands in for any chip
        if not profile.qnn_libraries:
            yield fails("Qualcomm's libraries are not installed", install_extra("qnn"))
        return
    if profile.platform == "ios":
        return
    own = f"v{HEXAGON[profile.soc]}" if profile.soc else None
    if settings["hexagon"] and not settings.get("compiled_on_device"):
        made = f"it was compiled for {chips} (Hexagon {' or '.join(settings['hexagon'])})"
        rebuild = f"build it with backend.soc={profile.soc}"
        if own is None:
            yield unsure(
                f"{made}, and the phone's chip is unknown", "state `soc` in a YAML profile"
            )
        elif own < min(settings["hexagon"]):
            yield fails(f"{made}, and {profile.soc} has the older {own}", rebuild)
        elif own not in settings["hexagon"]:
            yield unsure(f"{made}, and {profile.soc} has {own}, which may refuse it", rebuild)
    needed = qnn_libraries(settings, own)
    ship = f"ship com.qualcomm.qti:qnn-runtime{f' {version} or newer' if version else ''}"
    if profile.qnn_libraries is None:
        yield unsure(f"the app must also have {', '.join(needed)}", ship)
    elif lacking := [name for name in needed if name not in profile.qnn_libraries]:
        yield fails(f"{profile.name} lacks {', '.join(lacking)}", ship)
    if version and profile.qnn_version and _release(profile.qnn_version) < _release(version):
        cause = f"it was compiled by QNN {version}, and {profile.name} has {profile.qnn_version}"
        yield fails(cause, ship)


def _coreml(settings: dict[str, Any], profile: Profile) -> Iterator[Finding]:
    minimum = settings.get("minimum_ios")
    if not isinstance(minimum, int):
        return
    needs = f"its Core ML model needs iOS {minimum}"
    if profile.ios is None and minimum > 17:  # the oldest that the Swift package supports
        message = f"{needs}, and the device's version is unknown"
        yield Problem(message, "state `ios` in a YAML profile", severity="warning")
    elif profile.ios and profile.ios < minimum:
        yield Failure(
            Code.InvalidProgram,
            f"{needs}, and {profile.name} has iOS {profile.ios}",
            "update the device, or build for an older OS or with backend=xnnpack",
            log="CoreMLBackend: Failed to init the model.",
        )
