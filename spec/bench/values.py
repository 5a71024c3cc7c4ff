"""What values cost a job on the fake GPU: its processor time with them, over its time without. `make bench-values`."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Step = Callable[[], object]
TOKENS, TURNS = 512, 50


def training(model: nn.Module, loss_of_batch: Callable[[], torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        loss = loss_of_batch()
        loss.backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def language_model() -> Any:
    import transformers

    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(transformers.GPT2Config())


def gpt2() -> Step:
    model = language_model()

    def loss() -> Any:
        ids = torch.randint(50257, (8, 1024)).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            return model(ids, labels=ids).loss

    return training(model, loss)


def resnet50() -> Step:
    import torchvision

    model, images = torchvision.models.resnet50().cuda(), torch.randn(64, 3, 224, 224)
    return training(model, lambda: functional.cross_entropy(model(images.cuda()), torch.randint(1000, (64,)).cuda()))


def perceptron(prepare: Callable[[nn.Module], Any] = lambda model: model) -> Step:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)).cuda()
    forward, images, labels = prepare(model), torch.randn(32, 784), torch.randint(10, (32,))
    return training(model, lambda: functional.cross_entropy(forward(images.cuda()), labels.cuda()))


def compiled() -> Step:
    return perceptron(torch.compile)


def graphed() -> Step:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(48))).cuda()
    given = torch.randn(4, 1024, device="cuda", requires_grad=True)
    forward: Any = torch.cuda.make_graphed_callables(model, (given,))
    return training(model, lambda: forward(given).mean())


JOBS: dict[str, tuple[Callable[[], Step], int]] = {
    "GPT-2": (gpt2, 100),
    "ResNet-50": (resnet50, 100),
    "a small perceptron": (perceptron, 5000),
    "the same, compiled": (compiled, 5000),
    "CUDA graphs": (graphed, 1000),
}


def generation() -> Step:
    model, prompt = language_model().eval(), torch.ones(1, 8, dtype=torch.long).cuda()

    def step() -> None:
        assert model.generate(prompt, max_new_tokens=TOKENS, do_sample=True).shape[1] == 8 + TOKENS

    return step


def be_job(name: str) -> None:
    """Does as many steps as each line asks for, and answers with its processor time so far."""
    step = JOBS[name][0]() if name in JOBS else generation()
    for line in sys.stdin:
        for _ in range(int(line)):
            step()
        print(time.process_time(), flush=True)


class Job:
    def __init__(self, program: str, name: str, has_values: bool = True) -> None:
        without = [] if has_values else ["env", "MOONPOOL_STARTUP="]
        words = [program, "run", "--fake", "a100-80", "--", *without, sys.executable, "-B", __file__, "--job", name]
        self._process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def seconds_after(self, steps: int) -> float:
        assert self._process.stdin and self._process.stdout
        print(steps, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def end(self) -> None:
        self._process.communicate()


def compare(program: str, name: str) -> tuple[float, float]:
    """Of the steps, and of the whole job. The two jobs take turns, since a shared machine's speed drifts."""
    jobs = Job(program, name), Job(program, name, has_values=False)
    began = ended = [job.seconds_after(1) for job in jobs]
    for _ in range(TURNS):
        ended = [job.seconds_after(JOBS[name][1] // TURNS) for job in jobs]
    for job in jobs:
        job.end()
    return (ended[0] - began[0]) / (ended[1] - began[1]), ended[0] / ended[1]


def main(program: str, *words: str) -> None:
    ratios = {name: compare(program, name) for name in JOBS if any(word in name for word in words or [""])}
    for name, (steps, whole) in ratios.items():
        print(f"{name:22} steps {steps:.2f}, whole job {whole:.2f}")
    for part, column in zip(("steps", "whole job"), zip(*ratios.values(), strict=True), strict=True):
        print(f"{part}: mean {statistics.geometric_mean(column):.2f}, worst {max(column):.2f}")
    job = Job(program, "generation")
    print(f"{TOKENS} tokens of GPT-2 take {-job.seconds_after(0) + job.seconds_after(1):.1f} s")
    job.end()


if __name__ == "__main__":
    be_job(sys.argv[2]) if sys.argv[1] == "--job" else main(*sys.argv[1:])
