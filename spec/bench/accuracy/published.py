"""The peaks that others measured on real GPUs, each with its source and the job that rebuilds it.

A row's `gap` is what its source leaves open. It is settled from the source alone, before the job first runs here.
Never drop a row, or give it a gap, because it misses.
"""

from dataclasses import dataclass
from typing import Any

MB, GIB = 1e6 / 2**20, 1024.0  # In MiB.
MEASURES = ("allocated", "requested", "reserved", "nvidia-smi")

# Installed over PyTorch, each set in an environment of its own.
PACKAGES = {
    "vision": ["torchvision"],
    "transformers-5.17": ["transformers==5.17.0", "peft==0.20.0", "bitsandbytes==0.51.0"],
    "transformers-5.12": ["transformers==5.12.1", "peft==0.19.1", "kernels<0.13"],
    "transformers-4.35": ["transformers==4.35.2", "accelerate==0.24.1"],
    "diffusers-0.30": ["diffusers==0.30.2", "transformers==4.44.2", "accelerate==0.34.2", "peft==0.12.0"],
}


@dataclass(frozen=True)
class Source:
    repository: str  # On GitHub.
    commit: str
    path: str  # Empty if the figure is in the commit's message.
    card: str
    measure: str = "allocated"
    packages: str = ""
    gap: str = ""
    allocator_settings: str = ""

    @property
    def url(self) -> str:
        place = f"blob/{self.commit}/{self.path}" if self.path else f"commit/{self.commit}"
        return f"https://github.com/{self.repository}/{place}"


@dataclass(frozen=True)
class Row:
    name: str
    mib: float
    source: Source
    job: str  # MODULE.FUNCTION under jobs/.
    settings: dict[str, Any]
    ranks: int = 1  # How many processes run. A job that plays rank 0 of many has one.


ROWS: list[Row] = []


def add(source: Source, job: str, name: str, mib: float, ranks: int = 1, **settings: Any) -> None:
    ROWS.append(Row(name, mib, source, job, settings, ranks))


# PyTorch 2.14. The script is scripts/measure.py.
sweep, final = (
    Source("Anassbzdd/fitcheck", commit, f"data/measurements/{name}.json", "t4", packages="transformers-5.17")
    for commit, name in [("686cf0d80180", "t4-sweep-2026-09-15"), ("83aea542a90a", "final-t4-20260921")]
)
for source, method, model, batch, length, rank, attention, mib in [
    (sweep, "lora", "tinyllama", 2, 512, 32, "eager", 2757.19),
    (sweep, "lora", "tinyllama", 2, 512, 32, "sdpa", 2756.19),
    (sweep, "lora", "tinyllama", 2, 2048, 32, "eager", 6616.12),
    (sweep, "lora", "qwen2.5-1.5b", 2, 1024, 32, "sdpa", 7401.81),
    (sweep, "qlora", "tinyllama", 2, 512, 32, "eager", 1850.32),
    (sweep, "qlora", "tinyllama", 2, 2048, 32, "sdpa", 3895.87),
    (sweep, "qlora", "qwen2.5-1.5b", 2, 1024, 32, "eager", 6838.54),
    (sweep, "qlora", "qwen2.5-1.5b", 2, 1024, 32, "sdpa", 6827.67),
    (final, "qlora", "qwen2.5-7b", 1, 1024, 16, "eager", 10584.77),
    (final, "qlora", "deepseek-coder-1.3b", 1, 1024, 16, "eager", 1975.49),
]:
    settings = dict(model=model, batch=batch, length=length, rank=rank, attention=attention, nf4=method == "qlora")
    add(source, "finetuning.adapters", f"{method}-{model}-b{batch}-s{length}-{attention}", mib, **settings)

# PyTorch 2.11. The script is measure_cuda.py, beside the figures.
PREFLIGHT = ("highwaterlabs/torch-preflight", "774b8396f8d4", "tests/calibration/measured_peaks.json", "t4")
source = Source(*PREFLIGHT, packages="transformers-5.17")
add(source, "finetuning.autocast", "amp-gpt2-b4", 2579.84, model="gpt2", batch=4, length=128)
add(source, "finetuning.autocast", "amp-distilbert-b4", 1292.06, model="distilbert", batch=4, length=128)
add(source, "finetuning.autocast", "amp-distilbert-b8", 1675.92, model="distilbert", batch=8, length=256)
add(Source(*PREFLIGHT, packages="vision"), "vision.autocast", "amp-resnet50-b16", 1067.36, model="resnet50", batch=16)

# The scripts are in benchmark/scripts. A figure is the median peak of ten passes.
LIGER = ("linkedin/Liger-Kernel", "ead96b618e5c", "benchmark/data/all_benchmark_data.csv")
add(Source(*LIGER, "a100-80"), "layers.head", "lm-head-ce-t4096", 6092.28, tokens=4096)
source = Source(*LIGER, "h100", gap="Routing is random, so the shapes are not fixed.")
add(source, "layers.experts", "moe-layer-forward-t8192", 3650.37, tokens=8192, backward=False)
add(source, "layers.experts", "moe-layer-full-t8192", 6763.21, tokens=8192, backward=True)

# PyTorch 2.1.
source = Source(
    "huggingface/optimum-benchmark",
    "f75d9f93bb14",
    "examples/running-llamas/artifacts/Llama-7b/full_report.csv",
    "a100-80",
    packages="transformers-4.35",
)
for batch, mb in [(1, 13738), (64, 25422)]:
    add(source, "generation.forward", f"forward-llama2-7b-b{batch}", mb * MB, batch=batch)
for batch, mb in [(1, 14356), (8, 19997), (16, 26442), (64, 65112)]:
    add(source, "generation.greedy", f"generate-llama2-7b-b{batch}", mb * MB, batch=batch)

# PyTorch 2.8 and 2.9, on an RTX PRO 5000, which has the capability of an RTX 5090. The scripts are in verification/.
FAKEGPU = ("FanBB2333/FakeGPU", "7d5cf83cf3ce")
gap = "The version of transformers is not given, and the card is not one of ours."
source = Source(*FAKEGPU, "docs/llm-inference-estimation.md", "rtx5090", packages="transformers-5.12", gap=gap)
add(source, "generation.two_tokens", "generate-qwen3-8b", 16396630528 / 2**20)
gap = "Which kernels were installed for linear attention is not given, and the card is not one of ours."
source = Source(*FAKEGPU, "docs/llm-sft-memory-estimation.md", "rtx5090", packages="transformers-5.12", gap=gap)
for model, method, ranks, gib in [
    ("qwen3.5-0.8b", "full", 1, 6.687),
    ("qwen3.5-0.8b", "lora", 1, 2.696),
    ("qwen3.5-0.8b", "lora-checkpointed", 1, 1.876),
    ("qwen3.5-2b", "lora", 1, 4.959),
    ("qwen3.5-0.8b", "fsdp", 2, 3.357),
]:
    add(source, "finetuning.first_step", f"sft-{model}-{method}", gib * GIB, ranks, model=model, method=method)

# PyTorch 2.11. These figures are read from snapshots, whose sizes and frames show which runs had autocast.
COURSE = "Wedsonlin/assignment2-systems"
for mode, length, autocast, size in [
    ("training", 128, False, 7013335044),
    ("training", 256, False, 9103544320),
    ("training", 1024, True, 24207167496),
    ("inference", 1024, False, 2877435904),
]:
    path = f"results/medium_{length}_{mode}_memory_snapshot.pickle"
    gap = "Neither the card nor the flag for autocast is given."
    source = Source(COURSE, "8630bcfe2d6f", path, "a100-80", "requested", gap=gap)
    add(source, f"course.{mode}", f"cs336-medium-{mode}-s{length}", size / 2**20, length=length, autocast=autocast)
for mode, gib in [("baseline", 51.301), ("sharded", 38.562)]:
    path = f"results/sharded_optimizer_{mode}.json"
    source = Source(COURSE, "87b086417ea8", path, "a100-80", gap="The card is not given.")
    add(source, "course.data_parallel", f"cs336-xl-ddp2-{mode}", gib * GIB, 2, sharded=mode == "sharded")

# The figure is the steady one that the training loop logs.
EXPANDABLE = "expandable_segments:True"
REPORT = "benchmarks/llama3_h100_202412_torchtitan.md"
for name, commit, path, card, allocator, gib, settings in [
    ("llama3-8b", "5940ddeb532c", "", "h100:95GiB", EXPANDABLE, 49.59, {}),
    ("llama3-8b-chunked-ce", "e23bb707d6ce", "", "h100:95GiB", EXPANDABLE, 42.26, dict(chunks=8, fused=True)),
    ("llama3-8b-b2", "b5bcd76c66d0", REPORT, "h100:95GiB", EXPANDABLE, 82.4, dict(batch=2)),
    ("llama3-8b-a100", "40f8fd007957", "", "a100-80", "", 59.48, dict(keep_logits=True)),
    ("qwen3-32b", "d66b72a6ac57", "", "h100:95GiB", EXPANDABLE, 89.33, {}),
]:
    gap = "It ran on a nightly PyTorch that is older than ours, and its command line is not given."
    source = Source("pytorch/torchtitan", commit, path, card, "reserved", gap=gap, allocator_settings=allocator)
    add(source, f"sharded.{name.split('-')[0]}", f"fsdp8-{name}", gib * GIB, **settings)

# The scripts are in inference/. Of that month's releases of diffusers, 0.30.2 gives the published size of the weights.
TORCHAO = ("sayakpaul/diffusers-torchao", "9b9f2383dccb", "README.md")
gap = "The versions of PyTorch, cuDNN and diffusers are not given."
source = Source(*TORCHAO, "h100", packages="diffusers-0.30", gap=gap)
add(source, "diffusion.flux", "diffusion-flux1-dev-b1", 33.851 * GIB, batch=1)
add(source, "diffusion.flux", "diffusion-flux1-dev-b16", 61.548 * GIB, batch=16)
source = Source(*TORCHAO, "a100-80", packages="diffusers-0.30", gap=gap)
add(source, "diffusion.cogvideox", "diffusion-cogvideox-5b", 31.746 * GIB)

# The scripts are in Test_Pipeline/cnn_models.
gap = "The versions of PyTorch, cuDNN and the driver are not given."
path = "Results_plotter_for_paper/data.csv"
source = Source("itu-rad/GPUMemNet", "f01eb0592e1b", path, "a100-40", "nvidia-smi", "vision", gap)
for model, batch, mib in [
    ("vgg16", 32, 8222),
    ("vgg16", 128, 24408),
    ("resnet50", 32, 5262),
    ("resnet50", 128, 15120),
    ("mobilenet_v2", 128, 12578),
    ("efficientnet_b0", 128, 13832),
]:
    add(source, "vision.epoch", f"cnn-{model}-b{batch}", mib, model=model, batch=batch)
