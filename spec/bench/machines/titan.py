"""The runs whose memory torchtitan has published, and what its own code needs to repeat them with no download.

Each runs unchanged, with its own configuration. Only the text and the tokenizer are made up. Expandable segments are on
for one machine and off for several, as in its two scripts. Never drop a row because it misses.
"""

import base64
import io
import itertools
import json
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

PACKAGES = ["torchdata", "datasets", "tensorboard", "tiktoken", "blobfile", "tabulate", "tyro", "einops", "pillow"]
CARD = "h100:95GiB"

# Flash attention was PyTorch's default then. Selective checkpointing keeps its output, and does not know of cuDNN's.
VARIABLES = {"TORCH_CUDNN_SDPA_DEPRIORITIZED": "1"}

_LLAMA = "train.py --job.config_file=train_configs/llama3_8b.toml --model.tokenizer_path=tokenizer.model"
_QWEN = (
    "-m torchtitan.train --job.config_file=torchtitan/models/qwen3/train_configs/qwen3_32b.toml "
    "--model.hf_assets_path=tests/assets/tokenizer"
)


@dataclass(frozen=True)
class Row:
    name: str
    machines: int  # of 8 cards
    commit: str  # or a tag
    gib: float  # max_memory_reserved
    command: str


def _qwen(machines: int, batch: int, tensor: int, gib: float) -> Row:
    """The figures are those of d66b72a6ac57, which PyTorch 2.11 cannot import. This release has its settings."""
    name = f"Qwen3 32B, FSDP {8 * machines // tensor}{f' x TP {tensor}' * (tensor > 1)}, batch {batch}"
    options = f"--training.local_batch_size={batch} --parallelism.tensor_parallel_degree={tensor}"
    return Row(name, machines, "v0.2.1", gib, f"{_QWEN} {options}")


# The figures of 9dec370ad26b are in benchmarks/llama3_h100_202412_torchtitan.md, and the others in commits' messages.
ROWS = [
    Row("Llama 3 8B, FSDP 8", 1, "5940ddeb532c", 49.59, _LLAMA),
    Row("Llama 3 8B, FSDP 8, batch 2", 1, "9dec370ad26b", 82.4, f"{_LLAMA} --training.batch_size=2"),
    Row("Llama 3 8B, FSDP 128, batch 2", 16, "9dec370ad26b", 67.0, f"{_LLAMA} --training.batch_size=2"),
    _qwen(1, batch=2, tensor=1, gib=89.33),
    _qwen(2, batch=4, tensor=1, gib=78.48),
    _qwen(4, batch=16, tensor=8, gib=43.45),
    _qwen(8, batch=32, tensor=8, gib=63.27),
]


def check_out(clone: Path, commit: str, folder: Path) -> None:
    archive = ["git", "-C", str(clone), "archive", commit, "--", ".", ":!tests/assets/c4_test"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.run(archive, capture_output=True, check=True).stdout)) as files:
        files.extractall(folder)
    data = folder / "tests/assets/c4_test"
    data.mkdir(exist_ok=True)
    (data / "data.json").write_text((json.dumps({"text": "Some words of a page. " * 200}) + "\n") * 2000)
    tokens = (bytes(token) for size in (1, 2, 3) for token in itertools.product(range(256), repeat=size))
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in zip(range(128_000), tokens, strict=False))
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
