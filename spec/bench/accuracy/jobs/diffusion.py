"""Pipelines from diffusers in bf16, with token ids in place of a tokenizer."""

from typing import Any

import diffusers
import torch
import transformers

from .kit import Reset, load, on_meta, token_ids

STEPS = 2


def loaded(kind: Any, *args: Any, **settings: Any) -> Any:
    with on_meta():
        model = kind(*args, **settings)
    return load(model, torch.bfloat16).eval()


def t5_xxl() -> Any:
    config = transformers.T5Config(
        d_model=4096, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu"
    )
    return loaded(transformers.T5EncoderModel, config)


@torch.no_grad()
def flux(reset_peak: Reset, batch: int) -> None:
    """FLUX.1-dev, at 1024 by 1024."""
    vae = loaded(
        diffusers.AutoencoderKL,
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
        latent_channels=16,
        sample_size=1024,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    config = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12, eos_token_id=2
    )
    clip, t5 = loaded(transformers.CLIPTextModel, config), t5_xxl()
    transformer = loaded(diffusers.FluxTransformer2DModel, guidance_embeds=True)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipeline = diffusers.FluxPipeline(scheduler, vae, clip, None, t5, None, transformer)
    print(f"weights: {torch.cuda.memory_allocated() / 2**30:.3f} GiB, published 31.438")
    pooled = clip(token_ids(config.vocab_size, 1, 77)).pooler_output.repeat(batch, 1)
    prompt = t5(token_ids(t5.config.vocab_size, 1, 512))[0].repeat(batch, 1, 1)
    pipeline(prompt_embeds=prompt, pooled_prompt_embeds=pooled, num_inference_steps=STEPS, output_type="pt")


@torch.no_grad()
def cogvideox(reset_peak: Reset) -> None:
    """CogVideoX-5b, for 49 frames of 720 by 480."""
    t5, vae = t5_xxl(), loaded(diffusers.AutoencoderKLCogVideoX)
    transformer = loaded(
        diffusers.CogVideoXTransformer3DModel,
        num_attention_heads=48,
        num_layers=42,
        use_rotary_positional_embeddings=True,
    )
    scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing")
    pipeline = diffusers.CogVideoXPipeline(None, t5, vae, transformer, scheduler)
    print(f"weights: {torch.cuda.memory_allocated() / 2**30:.3f} GiB, published 19.764")
    prompt, negative = (t5(token_ids(t5.config.vocab_size, 1, 226))[0] for _ in range(2))
    pipeline(
        prompt_embeds=prompt,
        negative_prompt_embeds=negative,
        use_dynamic_cfg=True,
        num_inference_steps=STEPS,
        output_type="pt",
    )
