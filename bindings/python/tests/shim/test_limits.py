"""The limits among PyTorch's settings: per_process_memory_fraction and throw_on_cudamalloc_oom."""

import ctypes
import time

import pytest
import torch
from jobs import MIB, alloc, as_native, on_moonpool, printed, probe

THROW = "throw_on_cudamalloc_oom:True"
rejects = pytest.mark.skipif("num_oom_rejections" not in torch.cuda.memory_stats.__doc__, reason="this one cannot")


def refuse(mib, device="cuda"):
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\."):
        alloc(mib, device)


def failures():
    return [torch.cuda.memory_stats()[key] for key in ("num_ooms", "num_oom_rejections")]


@as_native(PYTORCH_ALLOC_CONF="per_process_memory_fraction:0.25", MOONPOOL_FAKE_DEVICES="2")
def test_the_fraction_in_the_environment_bounds_each_device_until_the_job_sets_another():
    for device in 1, 0:
        alloc(240, device)
        refuse(260, device)
    assert torch.cuda.get_per_process_memory_fraction(1) == 0.25 and "ignores" not in printed()
    torch.cuda.set_per_process_memory_fraction(0.5, 0)
    alloc(500, 0)
    refuse(260, 1)


@as_native()
def test_the_fraction_alone_changes_nothing_once_cuda_has_started():
    alloc(1)
    torch._C._accelerator_setAllocatorSettings("per_process_memory_fraction:0.25")
    alloc(900)


@rejects
@as_native()
def test_a_request_past_the_fraction_is_rejected_while_the_job_says_so():
    kept, ooms = alloc(400), []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: ooms.append(figures))
    probe().observe_rejections()
    torch._C._accelerator_setAllocatorSettings(f"{THROW},per_process_memory_fraction:0.5")
    refuse(200)
    alloc(100)
    assert failures() == [0, 1] and not ooms
    heard = (ctypes.c_size_t * 3).in_dll(probe(), "rejection")
    while not heard[2]:  # PyTorch tells its observers on another thread.
        time.sleep(0.01)
    assert list(heard) == [200 * MIB, kept.numel(), 1024 * MIB]
    torch._C._accelerator_setAllocatorSettings("throw_on_cudamalloc_oom:False,per_process_memory_fraction:1.0")
    alloc(200)
    refuse(2000)
    assert failures() == [1, 1] and len(ooms) == 1
    torch.cuda.reset_accumulated_memory_stats()
    assert failures() == [0, 0]


@rejects
@as_native(PYTORCH_ALLOC_CONF=f"{THROW},per_process_memory_fraction:0.5")
def test_a_fraction_that_the_job_started_with_gives_ordinary_ooms():
    refuse(600)
    assert failures() == [1, 0] and "ignores" not in printed()


@rejects
@as_native(PYTORCH_ALLOC_CONF=THROW)
def test_memory_that_others_hold_gives_an_ordinary_oom():
    alloc(1)
    probe().supply(ctypes.c_size_t(600 * MIB), 0, None)
    refuse(600)
    assert failures() == [1, 0]


@rejects
@as_native("pytorch", PYTORCH_ALLOC_CONF=THROW)
def test_under_pytorchs_rules_a_rejection_leaves_the_cache_alone():
    alloc(600)
    refuse(700)
    assert torch.cuda.memory_reserved() == 600 * MIB
    return dict(torch.cuda.memory_stats())


@rejects
@on_moonpool(PYTORCH_ALLOC_CONF=THROW)
def test_by_default_a_request_is_rejected_only_if_the_cache_cannot_make_room():
    alloc(600)
    alloc(700)
    refuse(2000)
    assert failures() == [0, 1]
