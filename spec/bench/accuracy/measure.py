"""measure.py TOOL ROW: runs one row's job in this process, and prints its peak in MiB."""

import importlib
import os
import sys
from collections.abc import Callable

import torch
from published import ROWS, Row
from torch import distributed

Job = Callable[[Callable[[], None]], None]


def by_allocator(job: Job, measure: str) -> int:
    job(torch.cuda.reset_peak_memory_stats)
    stats = torch.cuda.memory_stats()
    if measure != "nvidia-smi":
        return stats[f"{measure}_bytes.all.peak"]
    free, total = torch.cuda.mem_get_info()
    return stats["reserved_bytes.all.peak"] + total - free - stats["reserved_bytes.all.current"]


def by_tracker(job: Job) -> int:
    """The tracker watches from before the model is made, so it sees every tensor."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    class TotalTracker(MemTracker):
        """Keeps no figures by module. Those hooks refuse frozen parameters, and a second call of the model."""

        _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = lambda *_: None

    tracker = TotalTracker()
    with FakeTensorMode(allow_non_fake_inputs=True), tracker:
        job(tracker._peak_mem.clear)
    return tracker.get_tracker_snapshot("peak")[torch.device("cuda", 0)]["Total"]


def main(tool: str, row: Row) -> None:
    module, name = row.job.split(".")
    function = getattr(importlib.import_module(f"jobs.{module}"), name)

    def job(reset_peak: Callable[[], None]) -> None:
        function(reset_peak, **row.settings)

    if row.ranks > 1 and tool == "moonpool":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group("nccl")
    elif row.ranks > 1:
        importlib.import_module("jobs.kit").play_first_rank(row.ranks)
    peak = by_allocator(job, row.source.measure) if tool == "moonpool" else by_tracker(job)
    os.write(1, f"\npeak: {peak / 2**20}\n".encode())  # In one piece, since ranks share the log.
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main(sys.argv[1], next(row for row in ROWS if row.name == sys.argv[2]))
    except Exception as error:
        print(f"\nfailed: {type(error).__name__}: {error}"[:200], flush=True)
        raise
