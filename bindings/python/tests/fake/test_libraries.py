"""PyTorch's calls of NVIDIA's libraries on the fake GPU, and the room that they take."""

import ctypes
import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jobs
import pytest
import torch
from jobs import MIB, printed
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def run(job: Callable[..., Any], card: str, options: dict[str, Any] | None = None, **settings: str) -> Any:
    return jobs.run(job, None, 4096, options, MOONPOOL_FAKE_CARD=card, MOONPOOL_FAKE_CONTEXT_BYTES="0", **settings)


def tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda", requires_grad=True)


def temporary_bytes(function: Callable[[], Any]) -> int:
    """How far the peak lies above what is left when it has returned."""
    torch.cuda.reset_peak_memory_stats()
    kept = function()  # noqa: F841
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


# ---- Convolutions ----


def convolve(count: int, channels: int, side: int, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    images, filters = tensor(count, channels, side, side, dtype=dtype), tensor(channels, channels, 3, 3, dtype=dtype)
    return lambda: functional.conv2d(images, filters, padding=1)


def published_convolutions(benchmark: bool = False) -> list[int]:
    torch.backends.cudnn.benchmark = benchmark
    shapes = (2, 64, 128, torch.bfloat16), (2, 64, 128, torch.float32), (4, 128, 64, torch.float32)
    return [temporary_bytes(convolve(*shape)) for shape in shapes]


# Measured on an RTX 3090 Ti, which has the A6000's chip, and on an RTX PRO 5000, for FanBB2333/FakeGPU's
# workspace_profiles.json. Their versions of cuDNN were 9.20 and 9.10.
MEASURED = {"a6000": [8462848, 8536576, 8978944], "rtxpro6000": [8462848, 16925184, 17367552]}


@pytest.mark.parametrize("card", MEASURED)
def test_convolutions_take_the_workspaces_that_cards_do(card: str) -> None:
    if not 91000 <= torch.backends.cudnn.version() < 92100:
        pytest.skip("this cuDNN may choose other engines than those that were measured")
    assert run(published_convolutions, card) == MEASURED[card]


def test_a_benchmark_ends_with_the_first_choice() -> None:
    assert run(published_convolutions, "a6000", {"benchmark": True}) == run(published_convolutions, "a6000")


def convolve_on_a_full_card() -> tuple[int, int, int]:
    convolution = convolve(16, 64, 512, torch.float16)  # The input and the output have 512 MiB each.
    roomy = temporary_bytes(convolution)
    torch.cuda.empty_cache()
    ballast = jobs.alloc(4096 - 2 * 512 - 100)  # noqa: F841
    return roomy, temporary_bytes(convolution), torch.cuda.memory_stats()["num_ooms"]


def test_a_convolution_falls_back_when_its_workspace_does_not_fit() -> None:
    roomy, full, ooms = run(convolve_on_a_full_card, "a100-80")
    assert roomy >= 1024 * MIB and full < 100 * MIB and ooms > 0
    assert run(convolve_on_a_full_card, "a100-80", MOONPOOL_FAKE_LEAST_WORKSPACES="1") == (0, 0, 0)


CONVOLUTION = """
import torch
images = torch.empty(16, 64, 512, 512, dtype=torch.half, device="cuda")
torch.nn.functional.conv2d(images, images.new_empty(64, 64, 3, 3), padding=1)
"""


@pytest.mark.slow
def test_a_job_that_does_not_fit_is_not_told_that_it_needs_a_workspace(tmp_path: Path) -> None:
    words = "fit", "--json", "--card", "768MiB", "--overhead", "0", "--", sys.executable, "-c", CONVOLUTION
    verdict = json.loads(jobs.command(jobs.MOONPOOL, *words, cwd=tmp_path, status=1).stdout)
    assert 1024 * MIB <= verdict["needed_bytes"] <= 1040 * MIB


# ---- Attention and recurrent layers ----


def attend() -> int:
    query, key, value = (tensor(2, heads, 1024, 64, dtype=torch.bfloat16) for heads in (8, 2, 2))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        output = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    gradient = torch.empty_like(output)
    return temporary_bytes(lambda: torch.autograd.grad(output, (query, key, value), gradient, retain_graph=True))


def test_attention_keeps_no_scores_and_sums_the_gradient_of_its_queries_in_32_bits() -> None:
    assert 2 * 8 * 1024 * 64 * 4 <= run(attend, "h100") < 2 * 8 * 1024 * 1024 * 2


def recur() -> list[int]:
    warnings.simplefilter("error")  # PyTorch warns if the weights are not where cuDNN wants them.
    model = nn.LSTM(24, 16, 3, dropout=0.5, bidirectional=True, proj_size=8).cuda()
    assert {weight.untyped_storage().nbytes() for weight in model.parameters()} == {
        sum(weight.nbytes for weight in model.parameters())
    }
    model(nn.utils.rnn.pack_padded_sequence(tensor(10, 4, 24), [10, 5, 3, 1]))[0].data.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    outputs = [kind(123, 320, 4).cuda()(tensor(1000, 25, 123))[0] for kind in (nn.GRU, nn.LSTM)]
    return [output.grad_fn._saved_result3.numel() for output in outputs]


def test_recurrent_layers_reserve_what_a_card_does() -> None:
    # In pytorch/pytorch#2895, a P100 reserves these. The shapes are inferred from its counts of parameters.
    assert run(recur, "t4") == pytest.approx([864000000, 736000000], abs=256)


# ---- The other libraries ----


def transform_and_solve() -> tuple[int, int]:
    signal, matrix = torch.empty(64, 4096, dtype=torch.cfloat, device="cuda"), tensor(1024, 1024).detach()
    return temporary_bytes(lambda: torch.fft.fft(signal)), temporary_bytes(lambda: torch.linalg.eigh(matrix))


def test_a_transform_and_a_solver_take_workspaces() -> None:
    transform, solver = run(transform_and_solve, "a100-80")
    assert transform == 64 * 4096 * 8  # the best case in cuFFT's manual
    assert solver == pytest.approx(17429388, rel=0.05)  # what the cuSOLVER of CUDA 13.0 answers


def call_each_library() -> str:
    linalg, identity = torch.linalg, torch.eye(32)
    for matrix in tensor(32, 32), tensor(40, 32, 32), tensor(600, 600, dtype=torch.float64):
        results = linalg.inv(matrix), linalg.solve(matrix, matrix), linalg.cholesky(matrix), linalg.qr(matrix).Q
        results += linalg.svdvals(matrix), linalg.eigvalsh(matrix), torch.cholesky_solve(matrix, matrix)
        torch.autograd.backward([result.sum() for result in results])
    torch.stft(tensor(2, 4000), 400, window=tensor(400).detach(), return_complex=True).real.sum().backward()

    coo, csr = identity.to_sparse().cuda(), identity.to_sparse_csr().cuda()
    torch.sparse.mm(coo, tensor(32, 8)).sum().backward()
    assert (csr @ csr).values().shape == (32,) and (csr @ tensor(32).detach()).shape == (32,)

    labels = torch.ones(40, dtype=torch.int32)
    torch._cudnn_ctc_loss(tensor(50, 4, 20), labels, [50] * 4, [10] * 4, 0, True, False)[0].sum().backward()
    torch.cudnn_grid_sampler(tensor(2, 3, 8, 8), tensor(2, 8, 8, 2)).sum().backward()

    narrow, one = torch.empty(64, 64, dtype=torch.float8_e4m3fn, device="cuda"), torch.ones((), device="cuda")
    torch._scaled_mm(narrow, narrow.t(), one, one, out_dtype=torch.bfloat16)
    torch._int_mm(narrow.view(torch.int8), narrow.view(torch.int8).t())
    experts = tensor(2, 64, 64, dtype=torch.bfloat16)
    torch._grouped_mm(experts, experts.transpose(1, 2))
    return printed()


def test_ordinary_operators_call_nothing_that_the_fake_lacks() -> None:
    assert "moonpool: the fake GPU lacks" not in run(call_each_library, "h100")


# ---- Libraries that a job opens by itself ----


def call_through_ctypes() -> tuple[int, int, int]:
    """As vLLM calls the runtime and NCCL."""
    runtime = ctypes.CDLL(f"libcudart.so.{(torch.version.cuda or '').split('.')[0]}")
    source, target = torch.tensor([7], device="cuda"), ctypes.c_int64()
    assert runtime.cudaMemcpy(ctypes.byref(target), ctypes.c_void_p(source.data_ptr()), ctypes.c_size_t(8), 4) == 0
    lacking = runtime.cudaMallocPitch()
    assert "the fake GPU lacks cudaMallocPitch" in printed()
    functions = [library.ncclCommInitRank for library in (ctypes.CDLL("libnccl.so.2"), jobs.driver())]
    return target.value, lacking, len({ctypes.cast(function, ctypes.c_void_p).value for function in functions})


def test_a_function_that_is_looked_up_in_the_runtime_or_nccl_is_the_fakes() -> None:
    not_supported = 801
    assert run(call_through_ctypes, "l4") == (7, not_supported, 1)


def make_private_page() -> str:
    torch.empty(1, device="cuda")
    pinned_on_device_0, handle = (ctypes.c_int * 8)(1, 0, 1, 0), ctypes.c_uint64()
    assert jobs.driver().cuMemCreate(ctypes.byref(handle), ctypes.c_size_t(2 * MIB), pinned_on_device_0, 0) == 0
    return printed()


def test_a_jobs_library_may_make_a_page_that_cannot_be_exported() -> None:
    assert "violation" not in run(make_private_page, "l4")


def find_range() -> list[int]:
    """As vLLM's all-reduce finds the segment that it shares."""
    first, second = jobs.alloc(2), jobs.alloc(2)
    start_address, size, found = 11, 12, [ctypes.c_uint64(), ctypes.c_uint64()]
    for attribute, out in zip((start_address, size), found, strict=True):
        assert (
            jobs.driver().cuPointerGetAttribute(ctypes.byref(out), attribute, ctypes.c_uint64(second.data_ptr())) == 0
        )
    return [found[0].value - first.data_ptr(), found[1].value]


def test_a_pointers_range_is_its_segment() -> None:
    assert run(find_range, "l4") == [0, 20 * MIB]


def find_device_of_pinned() -> int:
    """vLLM's second rank makes a tensor of its own card from pinned memory."""
    torch.cuda.set_device(1)
    pinned, device_ordinal, found = torch.empty(1024, pin_memory=True), 9, ctypes.c_int(-1)
    jobs.driver().cuPointerGetAttribute(ctypes.byref(found), device_ordinal, ctypes.c_uint64(pinned.data_ptr()))
    return found.value


def test_pinned_memory_belongs_to_the_device_that_was_current() -> None:
    assert run(find_device_of_pinned, "l4", MOONPOOL_FAKE_DEVICES="2") == 1
