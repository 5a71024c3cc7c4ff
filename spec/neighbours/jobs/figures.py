"""How a job tells run.py what it has measured."""

import json

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def peaks() -> dict[str, int]:
    return {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}


def used_bytes() -> int:
    """What all processes hold of the card."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def report(**figures: int) -> None:
    print("\nfigures:", json.dumps(figures), flush=True)


class EngineFigures:
    """An extension of vLLM's worker, which may be in another process."""

    def figures(self) -> dict[str, int]:
        return peaks() | {"used": used_bytes(), "kv_cache": self.available_kv_cache_memory_bytes}
