"""Training of models from transformers: in full, with LoRA, with QLoRA and under FSDP."""

from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .kit import Reset, adamw, decoder, load, on_meta, second_step, token_ids


def quantized(model: Any) -> Any:
    """NF4 in every linear layer but the head, as a load with BitsAndBytesConfig leaves it."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for parent in list(model.model.modules()):
        for name, old in parent.named_children():
            if isinstance(old, nn.Linear):
                new = Linear4bit(old.in_features, old.out_features, False, torch.float16, False, "nf4", device="meta")
                weight = torch.empty(old.weight.shape, dtype=torch.float16, device="cuda")
                new.weight = Params4bit(weight, False, compress_statistics=False, quant_type="nf4", module=new).to(
                    "cuda"
                )
                new.bias = old.bias
                setattr(parent, name, new)
    model.is_loaded_in_4bit = True
    return peft.prepare_model_for_kbit_training(load(model))


def checkpoint(network: Any) -> None:
    network.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    network.enable_input_require_grads()


def adapters(reset_peak: Reset, model: str, batch: int, length: int, rank: int, attention: str, nf4: bool) -> None:
    base = decoder(model, {"use_cache": False}, dtype=torch.float16, attn_implementation=attention)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM", target_modules=targets)
    if nf4:
        network = peft.get_peft_model(quantized(base), lora)
    else:
        with on_meta():
            network = peft.get_peft_model(base, lora)
    checkpoint(load(network).train())
    optimizer, ids = adamw(network), token_ids(base.config.vocab_size, batch, length)
    attend = functional.scaled_dot_product_attention

    # The source expands grouped keys and values, since the kernel that it pins cannot take them.
    def expanded(
        query: Tensor, key: Tensor, value: Tensor, *rest: Any, enable_gqa: bool = False, **named: Any
    ) -> Tensor:
        groups = query.size(1) // key.size(1)
        key, value = (part.repeat_interleave(groups, 1) if groups > 1 else part for part in (key, value))
        return attend(query, key, value, *rest, **named)

    def step() -> None:
        optimizer.zero_grad()
        output = network(input_ids=ids, labels=ids)
        output.loss.backward()
        optimizer.step()

    functional.scaled_dot_product_attention = expanded
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        second_step(step, reset_peak)


def autocast(reset_peak: Reset, model: str, batch: int, length: int) -> None:
    """The source picks bf16 even on a T4, since PyTorch says that it is supported."""
    causal, config = model == "gpt2", transformers.AutoConfig.for_model(model)
    with on_meta():
        network = (transformers.AutoModelForCausalLM if causal else transformers.AutoModel).from_config(config)
    optimizer, ids = adamw(load(network).train()), token_ids(config.vocab_size, batch, length)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            output = network(input_ids=ids, labels=ids) if causal else network(input_ids=ids)
            loss = output.loss if causal else output.last_hidden_state.float().pow(2).mean()
        loss.backward()
        optimizer.step()

    second_step(step, reset_peak)


def first_step(reset_peak: Reset, model: str, method: str) -> None:
    """One step of Qwen3.5 on 128 tokens, of which the first half have no label."""
    config = {"use_cache": False, "head_dim": 256, "linear_num_value_heads": 16}
    network = decoder(model, config, dtype=torch.bfloat16, attn_implementation="sdpa").train()
    vocabulary, layer = network.config.vocab_size, type(network.model.layers[0])
    if method.startswith("lora"):
        lora = peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", target_modules="all-linear")
        with on_meta():
            network = peft.get_peft_model(network, lora)
    if method == "lora-checkpointed":
        checkpoint(network)
    load(network)
    if method == "fsdp":
        from torch.distributed.fsdp import FullyShardedDataParallel, wrap

        network = FullyShardedDataParallel(
            network, auto_wrap_policy=wrap.ModuleWrapPolicy({layer}), backward_prefetch=None
        )
    ids, positions = token_ids(vocabulary, 1, 128), torch.arange(128).repeat(3, 1, 1).cuda()
    labels = ids.masked_fill(positions[0] < 64, -100)
    optimizer = torch.optim.AdamW([weight for weight in network.parameters() if weight.requires_grad], foreach=False)
    reset_peak()
    output = network(input_ids=ids, labels=labels, position_ids=positions, use_cache=False)
    output.loss.backward()
    optimizer.step()
