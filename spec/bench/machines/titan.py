"""The runs whose memory torchtitan has published, and what its own code needs to repeat them with no download.

Each runs at the commit of its figure, with that commit's configuration. Only the text and the tokenizer are made up.
Expandable segments are on for one machine and off for several, as in its two scripts.
Never drop a row because it misses.
"""

import base64
import io
import itertools
import json
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

PACKAGES = ["torchdata", "datasets", "tensorboard", "tiktoken", "blobfile", "tabulate", "tyro", "tokenizers"]
CARD = "h100:95GiB"

_LLAMA = "--model.tokenizer_path=tokenizer.model --job.config_file="
_OLD_LLAMA = f"train.py {_LLAMA}train_configs/llama3_8b.toml"
_QWEN = (
    "-m torchtitan.train --job.config_file=torchtitan/experiments/qwen3/train_configs/qwen3_32b.toml "
    "--model.hf_assets_path=tests/assets/tokenizer"
)


@dataclass(frozen=True)
class Row:
    name: str
    machines: int  # of 8 cards
    commit: str
    gib: float  # max_memory_reserved
    command: str


def _qwen(machines: int, batch: int, tensor: int, gib: float) -> Row:
    name = f"Qwen3 32B, FSDP {8 * machines // tensor}{f' x TP {tensor}' * (tensor > 1)}, batch {batch}"
    options = f"--training.local_batch_size={batch} --parallelism.tensor_parallel_degree={tensor}"
    return Row(name, machines, "d66b72a6ac57", gib, f"{_QWEN} {options}")


# The figures of 9dec370ad26b are in benchmarks/llama3_h100_202412_torchtitan.md, and the others in commits' messages.
ROWS = [
    Row("Llama 3 8B, FSDP 8", 1, "5940ddeb532c", 49.59, _OLD_LLAMA),
    Row(
        "Llama 3 8B, FSDP 8, chunked loss",
        1,
        "e23bb707d6ce",
        42.26,
        f"-m torchtitan.train {_LLAMA}torchtitan/models/llama/train_configs/llama3_8b.toml",
    ),
    Row("Llama 3 8B, FSDP 8, batch 2", 1, "9dec370ad26b", 82.4, f"{_OLD_LLAMA} --training.batch_size=2"),
    Row("Llama 3 8B, FSDP 128, batch 2", 16, "9dec370ad26b", 67.0, f"{_OLD_LLAMA} --training.batch_size=2"),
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
