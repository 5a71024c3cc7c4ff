"""Runs real packages on the fake GPU under PyTorch's allocator and moonpool, and compares what they measure."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

MIB = 1 << 20
CARD = "l4"
MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
SCRIPTS = Path(__file__).resolve().parent / "jobs"
DEEPSPEED = "deepspeed --master_addr 127.0.0.1"
# A job's name, the number of its cards, and its command.
JOBS = {
    "vllm-sleep": (1, "python engine.py"),
    "vllm-serve": (1, "python server.py"),
    "vllm-fp8": (1, "python engine.py quantization=fp8"),
    "vllm-two-cards": (2, "python engine.py tensor_parallel_size=2 model=distilbert/distilgpt2"),
    "grpo-awake": (1, "python grpo.py awake"),
    "grpo-sleep": (1, "python grpo.py sleep"),
    "deepspeed-2": (2, f"{DEEPSPEED} zero.py 2"),
    "deepspeed-3": (2, f"{DEEPSPEED} zero.py 3"),
    "deepspeed-offload": (1, f"{DEEPSPEED} zero.py 3 offload"),
    "bitsandbytes-4": (1, "python quantised.py 4 paged_adamw_8bit"),
    "bitsandbytes-8": (1, "python quantised.py 8 adamw_bnb_8bit"),
    "diffusers-model": (1, "python pipeline.py model"),
    "diffusers-sequential": (1, "python pipeline.py sequential"),
    "diffusers-group": (1, "python pipeline.py group"),
    "share": (1, "python pair.py"),
}
MORE_IS_BETTER = "kv_cache", "freed"
TOLERANCE, PAGE_BYTES = 0.01, 20 * MIB
# Stores and servers listen on every interface, so where it can, a job gets a network that has only the loopback.
OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


class Runner:
    def __init__(self, build: Path) -> None:
        self._program, self._folder = str(build / "bin/moonpool"), build / "neighbours-runs"
        self._folder.mkdir(exist_ok=True)
        self._prefix = OWN_NETWORK if subprocess.call(shlex.join([*OWN_NETWORK, "true"]), shell=True) == 0 else []  # noqa: S602
        kept = {key: value for key, value in os.environ.items() if not key.startswith(("MOONPOOL_", "PYTORCH_"))}
        self._variables = kept | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "MOONPOOL_FAKE_STRICT": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(self._folder / "kernels"),
            "TORCH_EXTENSIONS_DIR": str(self._folder / "kernels/moonpool-fake/extensions"),
            "HF_HUB_OFFLINE": "1",
            "USE_HUB_KERNELS": "NO",
            "DO_NOT_TRACK": "1",
            "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # Importing vLLM would start a compiler that no job here needs.
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def _run(self, job: str, label: str, *words: str) -> tuple[int, str]:
        count, command = JOBS[job]
        own = [str(SCRIPTS / word) if word.endswith(".py") else word for word in command.split()]
        log = self._folder / f"{job}.{label}.log"
        with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
            line = [*self._prefix, self._program, *words, f"{count}x{CARD}", "--", *own]
            status = subprocess.call(line, cwd=scratch, env=self._variables, stdout=output, stderr=output)
        return status, log.read_text(errors="replace")

    def figures(self, job: str, label: str, *options: str) -> dict[str, int]:
        status, output = self._run(job, label, "run", *options, "--fake")
        found = [line for line in output.splitlines() if line.startswith("figures: ")]
        complaints = "violation on the fake GPU", "the fake GPU lacks", "moonpool ignores"
        if status or not found or any(complaint in output for complaint in complaints):
            raise RuntimeError(f"it failed, or moonpool complained: see {self._folder}/{job}.{label}.log")
        return json.loads(found[-1].removeprefix("figures: "))

    def warm_up(self, job: str) -> None:
        """Compiling and tuning take memory, so both runs must find the kernels made."""
        stamp = self._folder / f"kernels/{job}.compiled"
        if job.startswith(("vllm", "grpo")) and not stamp.exists():
            self.figures(job, "first")
            stamp.touch()

    def runs_out(self, job: str) -> bool:
        status, output = self._run(job, "pytorch", "run", "--pytorch-allocator", "--fake")
        return status != 0 and "out of memory" in output

    def verdict(self, job: str) -> dict[str, Any]:
        _, output = self._run(job, "fit", "fit", "--json", "--card")
        return json.JSONDecoder().raw_decode(output, output.rindex("\n{") + 1)[0]


def is_worse(name: str, ours: int, theirs: int) -> bool:
    loss = theirs - ours if name.startswith(MORE_IS_BETTER) else ours - theirs
    return loss > max(TOLERANCE * theirs, PAGE_BYTES)


def compare(runner: Runner, job: str) -> list[str]:
    """Prints the job's rows, and gives what is wrong."""
    runner.warm_up(job)
    theirs, ours = runner.figures(job, "pytorch", "--pytorch-allocator"), runner.figures(job, "moonpool")
    for name, value in theirs.items():
        ratio = f"{ours[name] / value:.3f}" if value else ""
        print(f"{job:22}{name:18}{value / MIB:12,.1f}{ours[name] / MIB:12,.1f}{ratio:>8}", flush=True)
    return [f"{name} is worse under moonpool" for name in theirs if is_worse(name, ours[name], theirs[name])]


def share(runner: Runner, job: str) -> list[str]:
    reserved_bytes = runner.figures(job, "moonpool", "--policy", "share")["reserved"]
    runs_out = runner.runs_out(job)
    print(f"{job:22}{'reserved':18}{'runs out' if runs_out else '?':>12}{reserved_bytes / MIB:12,.1f}", flush=True)
    return [] if runs_out else ["it does not run out under PyTorch's allocator, so it shows nothing"]


def judge(runner: Runner, job: str) -> list[str]:
    """Each job finishes on its card, so `fit` must not say that it does not fit."""
    answer = runner.verdict(job)
    if answer["fits"] is None:
        print(f"{job:22}no verdict: {answer['reason']}", flush=True)
        return []
    needs = "".join(f"{each['needed_bytes'] / MIB:12,.1f}" for each in (answer["pytorch"], answer))
    print(f"{job:22}{'needs':18}{needs}", flush=True)
    return [] if answer["fits"] and answer["pytorch"]["fits"] else ["`fit` says that it does not fit"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("words", nargs="*", help="run only the jobs with one of these in their names")
    parser.add_argument("--fit", action="store_true", help="check what `moonpool fit` says of them instead")
    given = parser.parse_intermixed_args()
    jobs = [job for job in JOBS if not given.words or any(word in job for word in given.words)]
    if not jobs:
        parser.error(f"the jobs are {', '.join(JOBS)}")
    for model in MODELS:
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    runner, problems = Runner(given.build.resolve()), []
    print(f"{'job':22}{'MiB':18}{'PyTorch':>12}{'moonpool':>12}{'ratio':>8}", flush=True)
    for job in jobs:
        if given.fit and job == "share":  # `fit` judges the default policy.
            continue
        check = judge if given.fit else share if job == "share" else compare
        try:
            problems += [f"{job}: {problem}" for problem in check(runner, job)]
        except RuntimeError as error:
            problems.append(f"{job}: {error}")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
