"""Sends tensors to a second process through torch.multiprocessing, and writes to them on both sides.

The patterns travel by copies, which the fake GPU carries out too when it is backed.
"""

from multiprocessing.connection import Connection

import torch
from kit import MIB, block, require, segment_of, shown, stitched_block

import moonpool

WORDS_IN_MIB = MIB // 8


def pattern(like: torch.Tensor, mark: int) -> torch.Tensor:
    """With the same strides, so that a copy needs no kernel."""
    return torch.arange(mark << 32, (mark << 32) + like.numel()).as_strided(like.shape, like.stride())


def put(tensor: torch.Tensor, mark: int) -> torch.Tensor:
    tensor.copy_(pattern(tensor, mark))
    tensor.add_(0)  # A kernel needs access to it too.
    torch.cuda.synchronize()
    return tensor


def holds(tensor: torch.Tensor, mark: int) -> bool:
    return torch.equal(tensor.cpu(), pattern(tensor, mark))


def receive(pipe: Connection) -> None:
    pipe.send(torch.cuda.get_allocator_backend())
    while (tensor := pipe.recv()) is not None:
        while (marks := pipe.recv()) is not None:
            found = holds(tensor, marks[0])
            put(tensor, marks[1])
            pipe.send(found)
        del tensor  # The sender counts its readers.
        pipe.send(None)


class Receiver:
    """A pipe and not a queue, whose thread would swallow an error in sending."""

    def __init__(self) -> None:
        context = torch.multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=receive, args=[theirs], daemon=True)
        self.process.start()
        theirs.close()
        require(self.pipe.recv() == "moonpool", "the second process does not run moonpool")

    def finds(self, mark: int, then_writes: int) -> bool:
        self.pipe.send((mark, then_writes))
        return bool(self.pipe.recv())

    def let_go(self) -> None:
        self.pipe.send(None)
        self.pipe.recv()

    def end(self) -> None:
        self.pipe.send(None)
        self.process.join()
        shown("the receiver ends cleanly", self.process.exitcode == 0)

    def exchange(self, what: str, tensor: torch.Tensor) -> None:
        self.pipe.send(put(tensor, 1))
        seen = [self.finds(1, then_writes=2), holds(tensor, 2)]
        put(tensor, 3)
        seen += [self.finds(3, then_writes=4), holds(tensor, 4)]
        self.let_go()
        shown(f"each side sees the other's writes to {what}", all(seen), "" if all(seen) else f"in turn: {seen}")


def share(large: torch.Tensor, what: str, mapped: bool) -> None:
    """`large` has 200 MiB."""
    small = [put(torch.empty(500, dtype=torch.int64, device="cuda"), 7) for _ in range(3)]
    medium = [put(block(6), 7) for _ in range(3)]
    require(all(segment_of(t)["is_expandable"] == mapped for t in (medium[1], large)), "the backing is the wrong one")
    receiver = Receiver()
    receiver.exchange("a small tensor", small[1])
    receiver.exchange("a tensor of 6 MiB", medium[1])
    receiver.exchange(what, large)

    # It starts and ends inside pages, and crosses a stitch's seam.
    first, last = 83 * WORDS_IN_MIB + 3, 131 * WORDS_IN_MIB + 3
    edges = [put(edge, 7) for edge in (large[first - 999 : first], large[last : last + 999])]
    receiver.exchange("a slice of it", large[first:last])
    receiver.exchange("a transposed view of it", large[first:last].view(1024, -1).t())
    shown("their neighbours are untouched", all(holds(tensor, 7) for tensor in (*small[::2], *medium[::2], *edges)))

    lent = put(block(6), 5)
    address = lent.data_ptr()
    receiver.pipe.send(lent)
    del lent
    later = [put(block(6), 6) for _ in range(4)]
    kept = address not in [tensor.data_ptr() for tensor in later] and receiver.finds(5, then_writes=8)
    shown("a block that only the receiver holds is not reused", kept and all(holds(tensor, 6) for tensor in later))
    receiver.let_go()
    before = torch.cuda.memory_allocated()
    torch.cuda.ipc_collect()
    shown("it comes back once the receiver lets go", before - torch.cuda.memory_allocated() >= 6 * MIB)

    receiver.end()


def mapped() -> None:
    stitched, _neighbours = stitched_block()
    share(stitched, "a stitched tensor", mapped=True)


def spilled() -> None:
    moonpool.install("spill")
    torch.cuda.set_per_process_memory_fraction(100 * MIB / torch.cuda.mem_get_info()[1])
    both, on_host = block(120), block(6)
    require(moonpool.stats()["host_live_bytes"] > on_host.nbytes, "nothing has spilled")
    receiver = Receiver()
    receiver.exchange("a tensor that has spilled in part", both)
    receiver.exchange("one that is wholly in host pages", on_host)
    receiver.end()


def plain() -> None:
    share(block(200), "a tensor of 200 MiB", mapped=False)
