"""What the rebuilds share: models' shapes, a load without weights, and a rank without peers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

Reset = Callable[[], None]
Model = TypeVar("Model", bound=nn.Module)

FIELDS = (
    "model_type hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size "
    "tie_word_embeddings"
)
DECODERS = {
    "tinyllama": ("llama", 2048, 22, 32, 4, 5632, 32000, False),
    "deepseek-coder-1.3b": ("llama", 2048, 24, 16, 16, 5504, 32256, False),
    "llama2-7b": ("llama", 4096, 32, 32, 32, 11008, 32000, False),
    "qwen2.5-1.5b": ("qwen2", 1536, 28, 12, 2, 8960, 151936, True),
    "qwen2.5-7b": ("qwen2", 3584, 28, 28, 4, 18944, 152064, False),
    "qwen3-8b": ("qwen3", 4096, 36, 32, 8, 12288, 151936, False),
    "qwen3.5-0.8b": ("qwen3_5_text", 1024, 24, 8, 2, 3584, 248320, True),
    "qwen3.5-2b": ("qwen3_5_text", 2048, 24, 8, 2, 6144, 248320, True),
}


@contextlib.contextmanager
def on_meta() -> Iterator[None]:
    """Where models are built. It is outside MemTracker's fake tensors, on which `Module.to` fails."""
    with _disable_current_modes(), torch.device("meta"):
        yield


def decoder(name: str, config: dict[str, Any], **options: Any) -> Any:
    """A language model from transformers, on the meta device."""
    import transformers

    shape = transformers.AutoConfig.for_model(**dict(zip(FIELDS.split(), DECODERS[name], strict=True)), **config)
    with on_meta():
        return transformers.AutoModelForCausalLM.from_config(shape, **options)


def load(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Gives a model on the meta device its memory, in the order of `model.cuda()`. Tied weights stay tied."""
    made: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            visit(child)
        for name, old in list(module.named_parameters(recurse=False)):
            if old.is_meta:
                if id(old) not in made:
                    weight = torch.empty(old.shape, dtype=dtype or old.dtype, device="cuda")
                    made[id(old)] = old, nn.Parameter(weight, old.requires_grad)
                setattr(module, name, made[id(old)][1])
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                kind = dtype if dtype and buffer.is_floating_point() else buffer.dtype
                setattr(module, name, torch.zeros(buffer.shape, dtype=kind, device="cuda"))

    visit(model)
    return model


def token_ids(vocabulary: int, *shape: int) -> torch.Tensor:
    return torch.randint(vocabulary, shape).cuda()


def adamw(model: nn.Module) -> torch.optim.AdamW:
    """`foreach` is the default on a GPU. It is spelled out because fake tensors would not get it."""
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], foreach=True)


def second_step(step: Callable[[], object], reset_peak: Reset) -> None:
    step()
    reset_peak()
    step()


def play_first_rank(ranks: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
