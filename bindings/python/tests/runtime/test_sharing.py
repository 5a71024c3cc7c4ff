"""Tensors in mapped memory, sent to other processes."""

import contextlib
import ctypes
import errno
import multiprocessing
import os
import pickle
import re
import resource
import signal
import socket
import struct
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest
import torch
from jobs import MIB, alloc, launch, on_moonpool, printed
from torch.multiprocessing.reductions import reduce_tensor

import moonpool

NOBODY = 65534
backed = on_moonpool(MOONPOOL_FAKE_BACKED="1", MOONPOOL_SOCKETS="none")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
held: list[Any] = []


def fake() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def serve(pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # So that this process ends if its parent is killed.
    while True:
        try:
            function, arguments = pipe.recv()
            answer = function(*arguments)
            del arguments
            violation = ctypes.create_string_buffer(256)  # A peer is killed before the fake would fail its exit.
            assert not fake().fake_cuda_violations(violation, ctypes.c_size_t(len(violation))), violation.value
        except Exception as error:
            answer = error.with_traceback(None)
        pipe.send(answer)


class Peer:
    """Another process, which calls what it is sent. It is forked, so it must be made before CUDA starts."""

    def __init__(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, self.pipe), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, function: Callable[..., Any], *arguments: object) -> Any:
        self.pipe.send((function, arguments))
        if isinstance(answer := self.pipe.recv(), Exception):
            raise answer
        return answer

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


def hold(*things: object) -> None:
    held.extend(things)


def let_go() -> None:
    held.clear()


def on_held(function: Callable[..., Any], *arguments: object) -> Any:
    return function(held[-1], *arguments)


def probes(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A byte in each MiB and the last, so that no page is missed."""
    return [tensor[at : at + 1] for at in (*range(0, len(tensor) - 1, MIB), len(tensor) - 1)]


def write(tensor: torch.Tensor, mark: int) -> None:
    for at, byte in enumerate(probes(tensor)):
        byte.copy_(torch.tensor([(mark + at) % 251], dtype=torch.uint8))


def reads(tensor: torch.Tensor, mark: int) -> bool:
    return all(byte.item() == (mark + at) % 251 for at, byte in enumerate(probes(tensor)))


def marked(mib: float, mark: int) -> torch.Tensor:
    write(tensor := alloc(mib), mark)
    return tensor


def exchange(peer: Peer, tensor: torch.Tensor) -> None:
    write(tensor, 1)
    peer(hold, tensor)
    assert peer(on_held, reads, 1)
    peer(on_held, write, 2)
    assert reads(tensor, 2)
    write(tensor, 3)
    assert peer(on_held, reads, 3)
    peer(let_go)


def collected_mib() -> float:
    torch.cuda.ipc_collect()
    return torch.cuda.memory_allocated() / MIB


def wait_until_collected(mib: float) -> None:
    """The sender's thread hears of a death in its own time."""
    while collected_mib() > mib:
        time.sleep(0.01)


def card_mib() -> float:
    """It counts a page that the sender has released for as long as any process has a mapping or descriptor of it."""
    free, total = torch.cuda.mem_get_info()
    return (total - free) / MIB


def is_card_emptied() -> bool:
    """The sender's thread closes its descriptors of the last pages after it has sent them, in its own time."""
    deadline = time.monotonic() + 5
    while card_mib() and time.monotonic() < deadline:
        time.sleep(0.01)
    return not card_mib()


def descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


# ---- What can be sent ----

spilling = on_moonpool("spill", card_mib=100, MOONPOOL_FAKE_BACKED="1", MOONPOOL_SOCKETS="none")


def cpu_may_use_the_end(tensor: torch.Tensor) -> bool:
    flags, host_numa = ctypes.c_ulonglong(), (ctypes.c_int * 2)(3, 0)
    assert not fake().cuMemGetAccess(ctypes.byref(flags), host_numa, ctypes.c_void_p(tensor[-1:].data_ptr()))
    return bool(flags.value)


@spilling
def test_tensors_that_have_spilled_in_part_or_wholly_are_shared() -> None:
    peer = Peer()
    tensors = alloc(120), alloc(30), alloc(0.5)
    assert moonpool.stats()["host_live_bytes"] == 50.5 * MIB
    for tensor in tensors:
        exchange(peer, tensor)
        assert peer(cpu_may_use_the_end, tensor)
    assert "gets a copy" not in printed()


@spilling
def test_a_queue_delivers_copies_of_host_pages_that_cannot_be_shared() -> None:
    queue = multiprocessing.get_context("fork").Queue()
    held.append(queue)
    peer = Peer()
    held.clear()
    torch.cuda.init()
    fake().fake_cuda_fail(b"cuMemCreate", 1, 2)  # As in a container, no page can name its node.
    tensors = marked(104, 1), marked(4, 2), marked(4, 2)
    for tensor in *tensors, tensors[0][MIB:]:
        queue.put(tensor)
    for mark in 1, 2, 2, 2:
        assert peer(take_and_read, mark)
    assert printed().count("gets a copy") == 1


def take_and_read(mark: int) -> bool:
    """The tensors are kept, so that two with the same contents would be taken for one."""
    held.append(tensor := held[0].get(timeout=100))
    return tensor.is_cuda and reads(tensor, mark) and len({each.data_ptr() for each in held[1:]}) == len(held) - 1


@backed
def test_both_sides_see_writes_to_small_large_and_stitched_tensors_and_views() -> None:
    peer = Peer()
    neighbours = [marked(mib, 9) for mib in (0.01, 0.01, 0.01, 110, 110, 110, 110)]
    small, home = neighbours.pop(1), range(neighbours[2].data_ptr(), neighbours[-1].data_ptr() + 110 * MIB)
    del neighbours[4], neighbours[2]
    stitched = alloc(200)
    assert stitched.data_ptr() not in home and torch.cuda.memory_reserved() == (2 + 440) * MIB
    for tensor in small, alloc(3), alloc(50), stitched, stitched[83 * MIB + 3 : 131 * MIB], stitched[5::2]:
        exchange(peer, tensor)
    assert all(reads(tensor, 9) for tensor in neighbours)


def describe(whole: torch.Tensor, part: torch.Tensor, weight: torch.Tensor, empty: torch.Tensor) -> tuple[object, ...]:
    is_one_storage = whole.untyped_storage() is part.untyped_storage()
    return is_one_storage, part.data_ptr() - whole.data_ptr(), type(weight), weight.tolist(), empty.shape


@backed
def test_views_share_a_storage_and_parameters_and_empty_tensors_arrive() -> None:
    peer = Peer()
    whole, weight = alloc(30), torch.nn.Parameter(torch.tensor([1.0, 2.0]).cuda())
    assert peer(describe, whole, whole[7:], weight, alloc(0)) == (True, 7, torch.nn.Parameter, [1.0, 2.0], (0,))


def hold_rebuilt(pickled: bytes) -> None:
    rebuild, arguments = pickle.loads(pickled)
    hold(rebuild(*arguments))


@backed
def test_a_handle_may_travel_by_any_pickle_and_be_opened_by_several_on_any_thread() -> None:
    peers = Peer(), Peer()
    tensor = marked(30, 1)
    for peer, protocol in zip(peers, (2, 5), strict=True):
        peer(in_thread, hold_rebuilt, pickle.dumps(in_thread(reduce_tensor, tensor), protocol))
    peers[0](on_held, write, 2)
    assert peers[1](on_held, reads, 2) and reads(tensor, 2)


def in_thread(function: Callable[..., Any], *arguments: object) -> Any:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def fill_from_device_0(tensor: torch.Tensor) -> tuple[int, int]:
    tensor.copy_(alloc(3, "cuda:0"))  # PyTorch enables peer access for a copy.
    torch.cuda.set_device(0)
    return tensor.device.index, fake().cuMemsetD8_v2(ctypes.c_uint64(tensor.data_ptr()), 7, ctypes.c_size_t(1))


@on_moonpool(MOONPOOL_FAKE_BACKED="1", MOONPOOL_FAKE_DEVICES="2")
def test_a_received_tensor_keeps_its_device_and_is_open_to_that_devices_peers() -> None:
    peer = Peer()
    for _ in "before peer access is enabled", "and after":
        tensor = alloc(3, "cuda:1")
        assert peer(fill_from_device_0, tensor) == (1, 0) and tensor[0].item() == 7


def test_a_spawned_worker_gets_tensors_as_arguments_and_from_a_queue_and_both_end_cleanly(tmp_path: Path) -> None:
    script = """
import torch

def work(rank, result, queue):
    global kept
    kept = queue.get()
    result.copy_(kept)

if __name__ == "__main__":
    queue, result = torch.multiprocessing.get_context("spawn").Queue(), torch.tensor([0, 0]).cuda()
    queue.put(torch.tensor([7, 8]).cuda())
    torch.multiprocessing.spawn(work, (result, queue))
    print(result.tolist())
"""
    result = launch(script, cwd=tmp_path, MOONPOOL_FAKE_BACKED="1")
    # Under its own allocator too, PyTorch 2.16 destroys a sent tensor's event after the runtime has gone.
    errors = re.sub(r"destroyEvent\(\) ignoring error.*?\(function destroyEvent\)", "", result.stderr, flags=re.S)
    assert result.stdout == "[7, 8]\n" and "Error" not in errors


# ---- Containers and limits ----


def forbid_ptrace() -> None:
    """As a container's seccomp profile does: ptrace, process_vm_readv, process_vm_writev and pidfd_getfd fail."""
    calls = {"x86_64": (101, 310, 311, 438), "aarch64": (117, 270, 271, 438)}[os.uname().machine]
    load_number, skip_unless, give, fail, allow = 0x20, 0x15, 0x06, 0x50000 | errno.EPERM, 0x7FFF0000
    rules = [rule for call in calls for rule in ((skip_unless, 0, 1, call), (give, 0, 0, fail))]
    rules = [(load_number, 0, 0, 0), *rules, (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    libc, no_new_privileges, set_seccomp = ctypes.CDLL(None, use_errno=True), 38, 22
    assert libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.prctl(set_seccomp, ctypes.c_ulong(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
    assert libc.syscall(calls[-1], -1, 0, 0) == -1 and ctypes.get_errno() == errno.EPERM


@backed
def test_it_needs_no_ptrace_rights() -> None:
    forbid_ptrace()
    exchange(Peer(), alloc(50))


@on_moonpool(card_mib=24 * 1024, MOONPOOL_FAKE_BACKED="1")
def test_22_gib_are_shared_under_a_limit_of_1024_descriptors_and_none_stays_open() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    peer = Peer()
    exchange(peer, alloc(1))
    before = descriptors(), peer(descriptors)
    for count in 1, 1100:
        tensors = [alloc(22 * 1024 / count) for _ in range(count)]
        peer(hold, *tensors)
        peer(write_ends)
        assert all(reads(tensor[-1:], at) for at, tensor in enumerate(tensors))
        # A thread of either may have one open for a moment, as while the last connection closes.
        assert descriptors() <= before[0] + 1 and peer(descriptors) <= before[1] + 1
        peer(let_go)
        del tensors


def write_ends() -> None:
    for at, tensor in enumerate(held):
        write(tensor[-1:], at)


def leave_descriptors(count: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    files = []
    with contextlib.suppress(OSError):
        while True:
            files.append(os.dup(1))
    for file in files[:count]:
        os.close(file)


@backed
def test_a_few_spare_descriptors_are_enough_and_a_receiver_with_none_is_told() -> None:
    peer = Peer()
    exchange(peer, alloc(1))
    leave_descriptors(8)
    peer(leave_descriptors, 3)
    exchange(peer, alloc(400))
    peer(leave_descriptors, 1)
    with pytest.raises(RuntimeError, match="out of file descriptors"):
        peer(hold, alloc(1))


# ---- Who gets the pages ----


def pages_given_for(handle: bytes) -> int:
    """Asks as a receiver does, but without checking whose the socket is."""
    _magic, _version, *name, token = struct.unpack("8sQQQ16s", handle)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection, contextlib.suppress(ConnectionError):
        connection.connect("\0moonpool-pages-{:016x}{:016x}".format(*name))
        connection.send(struct.pack("16sQ64sQ", token, 0, b"", 0))
        return len(socket.recv_fds(connection, 4096, 32)[1])
    return 0


@as_root
@on_moonpool("default:page=20MiB")
def test_another_user_gets_no_page_even_with_the_handle() -> None:
    peer = Peer()
    tensor = alloc(50)
    handle = tensor.untyped_storage()._share_cuda_()[1]
    assert peer(pages_given_for, handle) == 3
    peer(hold, alloc(1))
    peer(os.seteuid, NOBODY)
    assert peer(pages_given_for, handle) == 0
    with pytest.raises(RuntimeError, match="runs as another user"):
        peer(hold, tensor)


@on_moonpool()
def test_a_handle_opens_nothing_once_its_block_is_freed_or_if_it_is_damaged() -> None:
    peer = Peer()
    tensor = alloc(50)
    address, (device, handle, *rest) = tensor.data_ptr(), tensor.untyped_storage()._share_cuda_()
    torch.UntypedStorage._release_ipc_counter_cuda(*rest[2:4])
    del tensor
    successor = alloc(50)
    assert successor.data_ptr() == address and successor.untyped_storage()._share_cuda_()[1] != handle
    for bad, words in (handle, "no longer has"), (handle[:-1], "damaged"), (handle[:8] + b"\2" + handle[9:], "release"):
        with pytest.raises(RuntimeError, match=words):
            peer(open_storage, device, bad, *rest)


def open_storage(*arguments: object) -> None:
    torch.cuda.init()
    torch.UntypedStorage._new_shared_cuda(*arguments)


@on_moonpool(None)
def test_a_receiver_without_moonpool_is_told_what_to_do() -> None:
    peer = Peer()
    moonpool.install()
    advice = "only a process under moonpool can receive.*moonpool run.*expandable_segments:False"
    with pytest.raises(AttributeError, match=advice):
        peer(hold, alloc(1))
    with pytest.raises(AttributeError, match=advice):
        peer(hold_rebuilt, pickle.dumps(reduce_tensor(alloc(1))))


def fail_once(function: str, code: int) -> None:
    fake().fake_cuda_fail(function.encode(), code, 1)


@backed
def test_a_drivers_refusal_is_raised_on_its_own_side_and_the_next_try_works() -> None:
    peer, not_supported = Peer(), 801
    tensor = alloc(50)
    fail_once("cuMemExportToShareableHandle", not_supported)
    with pytest.raises(RuntimeError, match="NOT_SUPPORTED.*expandable_segments:False"):
        reduce_tensor(tensor)
    for function in "cuMemAddressReserve", "cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess":
        peer(fail_once, function, not_supported)
        with pytest.raises(RuntimeError, match=f"{function} failed"):
            peer(hold, tensor)
    exchange(peer, tensor)


# ---- Lifetimes ----


@backed
def test_a_block_is_neither_reused_nor_released_until_the_receiver_lets_go() -> None:
    peer = Peer()
    peer(hold, marked(50, 1))
    assert collected_mib() == 50
    torch.cuda.empty_cache()
    later = [marked(50, 2) for _ in range(3)]
    assert peer(on_held, reads, 1)
    del later
    peer(let_go)
    assert collected_mib() == 0
    torch.cuda.empty_cache()
    assert is_card_emptied()


def let_go_with_work_outstanding() -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        held[-1].copy_(alloc(50))
    let_go()


@on_moonpool(MOONPOOL_FAKE_LAG="100")
def test_the_receiver_waits_for_all_its_streams_before_it_unmaps() -> None:
    peer = Peer()
    peer(hold, alloc(50))
    peer(let_go_with_work_outstanding)  # To unmap under a copy is a violation.
    assert collected_mib() == 0


def let_go_beside_a_capture() -> None:
    graph, tensor = torch.cuda.CUDAGraph(), alloc(1)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        tensor.fill_(0)
        in_thread(let_go)
    graph.replay()


@on_moonpool()
def test_letting_go_spares_another_threads_capture_and_unmaps_later() -> None:
    peer = Peer()
    peer(hold, alloc(50))
    peer(let_go_beside_a_capture)
    peer(len, alloc(1))
    assert collected_mib() == 0
    torch.cuda.empty_cache()
    assert is_card_emptied()


@on_moonpool()
def test_the_blocks_of_a_receiver_that_is_killed_come_back_and_no_others() -> None:
    victim, survivor = Peer(), Peer()
    both = alloc(30)
    victim(hold, both, alloc(50), *(alloc(0.25) for _ in range(200)))
    survivor(hold, both)
    one_pickle = pickled_tensor()
    victim(hold_rebuilt, one_pickle)
    survivor(hold_rebuilt, one_pickle)
    del both
    assert collected_mib() == 180
    victim.kill()
    wait_until_collected(80)
    survivor(len, alloc(1))  # By the time that it answers this, the thread has done with the death.
    assert collected_mib() == 80


def pickled_tensor() -> bytes:
    return pickle.dumps(reduce_tensor(marked(50, 1)))


def fork_a_child() -> int:
    if not (child := os.fork()):
        signal.pause()
    return child


@backed
def test_a_tensor_outlives_its_sender_and_one_not_yet_opened_gives_an_error() -> None:
    sender = Peer()
    hold(sender(marked, 50, 1))
    unopened, orphan = sender(pickled_tensor), sender(fork_a_child)
    try:
        sender.kill()
        assert reads(held[0], 1)
        write(held[0], 2)
        assert reads(held[0], 2)
        with pytest.raises(RuntimeError, match="must live until the tensor has been received"):
            hold_rebuilt(unopened)
    finally:
        os.kill(orphan, signal.SIGKILL)
    for counters in Path("/dev/shm").glob(f"torch_{sender.process.pid}_*"):
        counters.unlink()
    let_go()
