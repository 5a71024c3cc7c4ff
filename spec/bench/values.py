"""What values cost a job on the fake GPU: its processor time with them, over its time without. `make bench-values`."""

import json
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
TOKENS = 512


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


def be_job(name: str) -> None:
    if name in JOBS:
        make, steps = JOBS[name]
        step = make()
        step()
    else:
        model, steps = language_model().eval(), 1
        step = lambda: model.generate(torch.ones(1, 8, dtype=torch.long).cuda(), max_new_tokens=TOKENS, do_sample=True)  # noqa: E731
    began = time.process_time()
    for _ in range(steps):
        result = step()
    assert name in JOBS or result.shape[1] == 8 + TOKENS  # type: ignore[attr-defined]
    print(json.dumps({"steps": time.process_time() - began, "whole": time.process_time()}))


def seconds(program: str, name: str, has_values: bool = True) -> dict[str, float]:
    without = [] if has_values else ["env", "MOONPOOL_STARTUP="]
    words = [program, "run", "--fake", "a100-80", "--", *without, sys.executable, "-B", __file__, "--job", name]
    result = subprocess.run(words, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return dict(json.loads(result.stdout.splitlines()[-1]))


def main(program: str, *words: str) -> None:
    ratios = []
    for name in [name for name in JOBS if any(word in name for word in words or [""])]:
        for has_values in (False, True) if name == "the same, compiled" else ():
            seconds(program, name, has_values)  # It fills the compilers' caches.
        ours, bare = seconds(program, name), seconds(program, name, has_values=False)
        ratios.append(ours["steps"] / bare["steps"])
        print(f"{name:22} steps {ratios[-1]:.2f}, whole job {ours['whole'] / bare['whole']:.2f}", flush=True)
    print(f"steps: mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    print(f"{TOKENS} tokens of GPT-2 take {seconds(program, 'generation')['steps']:.1f} s")


if __name__ == "__main__":
    be_job(sys.argv[2]) if sys.argv[1] == "--job" else main(*sys.argv[1:])
