"""pipeline.py model|sequential|group: a small Stable Diffusion with random weights, under each kind of offload."""

import sys

import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler, StableDiffusionPipeline, UNet2DConditionModel
from figures import MODEL, peaks, report
from transformers import AutoTokenizer, CLIPTextConfig, CLIPTextModel

tokenizer = AutoTokenizer.from_pretrained(MODEL, model_max_length=77)
pipeline = StableDiffusionPipeline(
    vae=AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(64, 128, 256, 256),
    ),
    text_encoder=CLIPTextModel(CLIPTextConfig(num_hidden_layers=4)),
    tokenizer=tokenizer,
    unet=UNet2DConditionModel(sample_size=64, block_out_channels=(128, 256, 512, 512), cross_attention_dim=512),
    scheduler=EulerDiscreteScheduler(steps_offset=1),
    safety_checker=None,
    feature_extractor=None,
    requires_safety_checker=False,
).to(dtype=torch.float16)
if sys.argv[1] == "group":
    pipeline.enable_group_offload(torch.device("cuda"), offload_type="leaf_level", use_stream=True)
else:
    getattr(pipeline, f"enable_{sys.argv[1]}_cpu_offload")()
for count in 1, 2:
    images = pipeline("A pool under the moon", num_inference_steps=4, num_images_per_prompt=count).images
    assert [image.size for image in images] == [(512, 512)] * count
report(**peaks(), allocated_after=torch.cuda.memory_allocated())
