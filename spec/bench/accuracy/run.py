"""Rebuilds published jobs on the fake GPU, and sets their peaks beside those that were measured on real ones."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import venv
from importlib import metadata
from pathlib import Path

import score
from published import PACKAGES, ROWS, Row

HERE = Path(__file__).resolve().parent
TOOLS = ("moonpool", "MemTracker")
LIMIT_S = 1200


def python_with(packages: str, home: Path) -> Path:
    """An environment that has these packages, and sees this Python's behind them, so that PyTorch is shared."""
    if not packages:
        return Path(sys.executable)
    folder = home / "packages" / packages
    python, ready = folder / "bin/python", folder / "ready"
    wanted = [f"torch=={metadata.version('torch')}", *PACKAGES[packages]]
    stamp = json.dumps([sys.prefix, *wanted])
    if not ready.exists() or ready.read_text() != stamp:
        print(f"Installing {' '.join(PACKAGES[packages])} under {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True)
        shared = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        (next(folder.glob("lib/*/site-packages")) / "shared.pth").write_text("\n".join(shared))
        install = ["install", "-q", "--disable-pip-version-check", "--no-warn-conflicts", *wanted]
        if subprocess.run([python, "-m", "pip", *install]).returncode:
            sys.exit(f"pip could not install {' '.join(wanted)}")
        ready.write_text(stamp)
    return python


def measure(row: Row, tool: str, build: Path, log: Path) -> float | str:
    """The peak in MiB, of the worst rank, or the job's last error."""
    python = python_with(row.source.packages, build / "accuracy")
    ranks = row.ranks if tool == "moonpool" else 1
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    fake = [build / "bin/moonpool", "run", "--fake", f"{ranks}x{row.source.card}", "--policy", "pytorch", "--"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("MOONPOOL_", "PYTORCH_"))}
    variables |= {
        "MOONPOOL_OUT": "none",
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "NO",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    variables["OMP_NUM_THREADS"] = "1"  # On a busy machine, OpenMP's threads spend the time waiting for each other.
    if row.source.allocator_settings:
        variables["PYTORCH_CUDA_ALLOC_CONF"] = row.source.allocator_settings
    command = [*fake, python, *launcher, HERE / "measure.py", tool, row.name]
    with (
        log.open("w") as out,
        subprocess.Popen(command, env=variables, stdout=out, stderr=out, start_new_session=True) as job,
    ):
        try:
            status = job.wait(LIMIT_S)
        except subprocess.TimeoutExpired:
            return f"it did not end in {LIMIT_S} s"
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGTERM)
    lines = log.read_text(errors="replace").splitlines()
    peaks = [float(line.removeprefix("peak: ")) for line in lines if line.startswith("peak: ")]
    if status == 0 and len(peaks) == ranks:
        return max(peaks)
    return next((line.removeprefix("failed: ") for line in lines if line.startswith("failed: ")), f"status {status}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder, in which each row's result and log are kept")
    parser.add_argument("words", nargs="*", help="run only the rows with one of these in their names")
    parser.add_argument("--tool", choices=TOOLS, help="run only this one")
    parser.add_argument("--resume", action="store_true", help="run only what has no result yet")
    args = parser.parse_intermixed_args()
    build = args.build.resolve()
    for word in args.words:
        if not any(word in row.name for row in ROWS):
            parser.error(f"no row has {word!r} in its name")
    rows = [row for row in ROWS if any(word in row.name for word in args.words or [""])]

    tools: dict[str, score.Figures] = {tool: {} for tool in TOOLS}
    for tool, figures in tools.items():
        folder = build / "accuracy" / tool
        folder.mkdir(parents=True, exist_ok=True)
        for row in rows:
            kept = folder / f"{row.name}.json"
            if args.tool in (None, tool) and not (args.resume and kept.exists()):
                began = time.monotonic()
                figure = measure(row, tool, build, folder / f"{row.name}.log")
                kept.write_text(json.dumps(figure))
                said = figure if isinstance(figure, str) else f"{figure:,.1f} MiB, published {row.mib:,.1f}"
                print(f"{tool}, {row.name}: {said} ({time.monotonic() - began:.0f} s)", file=sys.stderr)
            if kept.exists():
                figures[row.name] = json.loads(kept.read_text())

    print(score.markdown(score.details(rows, tools)), score.markdown(score.summary(rows, tools)), sep="\n\n")
    failures = score.failures(rows, tools["moonpool"])
    print("", *failures or ["These rows meet the target."], sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
