"""The checks of `moonpool doctor` that need the job's own Python, which runs this file as a script.

Its one argument is "gpu" if there is one that works. lua/moonpool/doctor/probe.lua describes its records.
"""

import importlib.util
import os
import re
import shlex
import subprocess
import sys

_PACKAGE = os.path.dirname(os.path.realpath(__file__))


def _report(*fields: object) -> None:
    line = "\t".join(re.sub(r"\s*[\t\r\n]\s*", " ", str(field)) for field in fields)
    os.write(1, f"\nmoonpool-probe\t{line}\n".encode(errors="replace"))


def _found(level: str, topic: str, fact: str, advice: object = "") -> bool:
    """Says whether a job gets past it."""
    _report("finding", level, topic, fact, advice)
    return level in ("ok", "warning")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:400]}"


def _import_own_package() -> None:
    """It is the command's copy, as in a job. The hook of `moonpool run` would install it too early, with torch."""
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _PACKAGE]
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__name__ != "MoonpoolFinder"]
    sys.modules.pop("moonpool._runtime.imports", None)
    spec = importlib.util.spec_from_file_location("moonpool", os.path.join(_PACKAGE, "__init__.py"))
    assert spec and spec.loader
    sys.modules["moonpool"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["moonpool"])


def _check_neighbours() -> None:
    from moonpool._integrations import neighbours
    from moonpool._runtime.plain import OVERRULE

    _report("checking", "neighbours")
    is_overruled = os.environ.get(OVERRULE) == "1"
    for neighbour in neighbours.TABLE:
        if neighbour.is_on():
            fact, advice = neighbour.name, f"Set {neighbour.variable}=0, unless you need it."
        elif any(map(importlib.util.find_spec, neighbour.modules)):
            fact, advice = f"{neighbour.name} is installed. In a job that imports it, it", ""
        else:
            continue
        if is_overruled:
            fact += f" {neighbour.reason}, and {OVERRULE} keeps them mapped"
            advice = f"Unset {OVERRULE}, unless you know that {neighbour.name} works with mapped memory."
        else:
            fact += f" {neighbour.reason}, so {neighbour.what} is plain"
        _found("warning" if advice else "ok", "neighbours", fact, advice)


def _releases(text: str) -> list[tuple[int, int]]:
    return [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d+)", text)]


def _check_pytorch() -> bool:
    from moonpool._runtime.toolchain import SUPPORTED

    _report("checking", "PyTorch")
    install = f"Install a CUDA build of PyTorch (moonpool is tested with {SUPPORTED}), or choose another with --python."
    try:
        import torch

        version, cuda = str(torch.__version__), torch.version.cuda
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        return _found("problem", "PyTorch", "this Python has none" if is_absent else _describe(error), install)
    if cuda is None:
        return _found("problem", "PyTorch", f"{version} was built without CUDA", install)
    fact = f"{version}, for CUDA {cuda}, at {os.path.dirname(torch.__file__)}"
    own, tested = _releases(version)[0], _releases(SUPPORTED)
    if own < min(tested):
        return _found("problem", "PyTorch", f"{fact}, is too old", install)
    if own not in tested:
        return _found("warning", "PyTorch", f"{fact}, is untested", f"If it fails, use one of {SUPPORTED}.")
    return _found("ok", "PyTorch", fact)


def _try_compiler() -> tuple[bool, str]:
    from moonpool import Error
    from moonpool._runtime import toolchain

    def run(*words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*command, *words], input="#include <concepts>\n", capture_output=True, text=True, errors="replace"
        )

    try:
        command = toolchain.compiler()
        version = run("--version").stdout.partition("\n")[0]
        trial = run("-std=c++20", "-fsyntax-only", "-x", "c++", "-")
    except Error:
        return False, "CXX names one that was not found" if os.environ.get("CXX") else "none was found"
    except (OSError, ValueError) as error:
        return False, f"it does not start: {_describe(error)}"
    if trial.returncode == 0:
        return True, f"{shlex.join(command)}: {version}"
    return False, f"{shlex.join(command)} ({version}) does not compile C++20: {trial.stderr.strip()[:200]}"


def _check_compiler(is_needed: bool) -> bool:
    from moonpool._runtime.toolchain import ADVICE

    _report("checking", "C++ compiler")
    works, fact = _try_compiler()
    if works:
        return _found("ok", "C++ compiler", fact)
    if is_needed:
        return _found("problem", "C++ compiler", fact, ADVICE)
    return _found("warning", "C++ compiler", fact, f"The next PyTorch or moonpool will need one. {ADVICE}")


def _is_compiled() -> bool:
    from moonpool import Error
    from moonpool._runtime import compiler

    try:
        return compiler.library_path().exists()
    except (Error, OSError):
        return False  # Compiling says what is wrong.


def _check_allocator(was_compiled: bool) -> bool:
    import moonpool
    from moonpool._runtime import compiler

    _report("checking", "allocator")
    try:
        library = compiler.library()
        moonpool.install()
    except moonpool.Error as error:
        return _found("problem", "allocator", "it cannot be installed in this PyTorch", error)
    return _found("ok", "allocator", f"{'cached' if was_compiled else 'compiled just now, and kept'} as {library}")


def _check_job() -> None:
    import torch

    from moonpool._runtime import abi

    _report("checking", "trial job")
    try:
        torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
    except Exception as error:
        settings = [name for name in abi.SETTINGS_VARIABLES if os.environ.get(name)]
        advice = f"Mend {' and '.join(settings)}, if PyTorch refuses a setting. " if settings else ""
        advice += (
            f"If it fails without moonpool too, see that the driver and the card suit CUDA {torch.version.cuda}, "
            "or install a PyTorch for the driver's CUDA. If not, report this."
        )
        _found("problem", "trial job", _describe(error), advice)
    else:
        _found(
            "ok",
            "trial job",
            f"PyTorch made a tensor on GPU 0, with the allocator {torch.cuda.get_allocator_backend()}",
        )


def main(has_gpu: bool) -> None:
    _import_own_package()
    _check_neighbours()
    has_pytorch = _check_pytorch()
    is_compiled = has_pytorch and _is_compiled()
    can_compile = _check_compiler(is_needed=not is_compiled)
    if has_pytorch and can_compile:
        is_installed = _check_allocator(is_compiled)
    else:
        is_installed = _found("skipped", "allocator", f"it needs {'a compiler' if has_pytorch else 'PyTorch'}")
    if is_installed and has_gpu:
        _check_job()
    else:
        _found("skipped", "trial job", f"it needs {'a GPU that works' if is_installed else 'the allocator'}")
    _report("done")


if __name__ == "__main__":
    main(sys.argv[1:] == ["gpu"])
