"""Small models of many families. Each function gives a model on the CPU, and a function that runs it on a device."""

import functools

import torch

TEXT = {"vocab_size": 2000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TEXT | LAYERS | {"num_key_value_heads": 2}
TWO_SIDES = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
TWO_SIDES |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
PICTURE = LAYERS | {"image_size": 32, "patch_size": 8}


def ids(length=24):
    return torch.randint(10, 1000, (2, length))


def padded(length=24):
    mask = (torch.arange(length) < torch.tensor([[length], [length * 2 // 3]])).long()
    return {"input_ids": ids(length) * mask, "attention_mask": mask}


def labelled():
    inputs = padded()
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def unpadded():
    return {"input_ids": ids(), "attention_mask": torch.ones(2, 24, dtype=torch.long)}


def packed():
    return {"input_ids": ids()[:1], "position_ids": torch.arange(24)[None] % 10, "use_cache": False}


def pixels(size=32):
    return {"pixel_values": torch.randn(2, 3, size, size)}


def boxes():
    labels = [{"class_labels": torch.arange(count) % 2, "boxes": torch.rand(count, 4) / 2 + 0.1} for count in (1, 3)]
    mask = torch.ones(2, 64, 64, dtype=torch.long).index_fill(2, torch.arange(40, 64), 0)
    return pixels(64) | {"pixel_mask": mask, "labels": labels}


def picture_in_text():
    text = ids()[:1].index_fill(1, torch.arange(3, 19), 5)
    return {"input_ids": text, "pixel_values": torch.randn(1, 3, 32, 32)}


def sound():
    return {
        "input_values": torch.randn(2, 4000),
        "attention_mask": padded(4000)["attention_mask"],
        "labels": ids(3) % 30,
    }


def speech():
    return {"input_features": torch.randn(2, 80, 60), "decoder_input_ids": ids()}


def of_transformers(auto, kind, inputs, method="__call__", **config):
    def build():
        import transformers

        model = getattr(transformers, f"AutoModel{auto}").from_config(transformers.AutoConfig.for_model(kind, **config))
        return model, method, (), inputs()

    return build


def generating(kind, auto="ForCausalLM", config=DECODER, **options):
    """The CPU's weights must not end it early either."""
    inputs = lambda: padded() | {"max_new_tokens": 4, "min_new_tokens": 4} | options  # noqa: E731
    return of_transformers(auto, kind, inputs, "generate", **config)


def of_timm(name, size=64, **options):
    def build():
        import timm

        return timm.create_model(name, **options), "__call__", (torch.randn(2, 3, size, size),), {}

    return build


def of_torchvision(name, *sizes, **options):
    def build():
        import torchvision

        return torchvision.models.get_model(name, **options), "__call__", (torch.rand(sizes),), {}

    return build


def of_diffusers(name, inputs, **config):
    def build():
        import diffusers

        return getattr(diffusers, name)(**config), "__call__", (), inputs()

    return build


class Sampler(torch.nn.Module):
    def __init__(self, scheduler):
        super().__init__()
        self.scheduler, self.network = scheduler, torch.nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, sample):
        import diffusers

        scheduler = getattr(diffusers, self.scheduler)()
        scheduler.set_timesteps(4, device=sample.device)
        for timestep in scheduler.timesteps:
            sample = scheduler.step(self.network(sample), timestep, sample).prev_sample
        return sample


def sampling(scheduler):
    return lambda: (Sampler(scheduler), "__call__", (torch.randn(2, 4, 8, 8),), {})


def noisy(**more):
    return lambda: {"sample": torch.randn(2, 4, 16, 16), "timestep": torch.tensor([3, 900])} | more


causal = functools.partial(of_transformers, "ForCausalLM")
UNET = {"in_channels": 4, "out_channels": 4, "block_out_channels": (32, 64), "layers_per_block": 1}
T5 = TEXT | {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
RESNET = {"model_type": "resnet", "depths": [1, 1], "hidden_sizes": [16, 32], "out_features": ["stage2"]}
LLAVA = {"text_config": DECODER | {"model_type": "llama"}, "vision_config": PICTURE, "image_token_index": 5}

# No shape in these depends on a weight.
FIXED = {
    "llama": causal("llama", labelled, **DECODER),
    "llama-unpadded": causal("llama", unpadded, **DECODER),
    "llama-packed": causal("llama", packed, **DECODER),
    "mistral": causal("mistral", labelled, **DECODER, sliding_window=8),
    "gemma2": causal("gemma2", labelled, **DECODER, head_dim=16, sliding_window=8),
    "qwen3": causal("qwen3", unpadded, **DECODER, head_dim=16),
    "gpt2": causal("gpt2", labelled, **TEXT, n_embd=64, n_layer=2, n_head=4),
    "bloom": causal("bloom", labelled, **TEXT, hidden_size=64, n_layer=2, n_head=4),
    "opt": causal("opt", labelled, **TEXT, **LAYERS, ffn_dim=96, word_embed_proj_dim=64),
    "mamba": causal("mamba", labelled, **TEXT, hidden_size=64, num_hidden_layers=2),
    "bert": of_transformers("ForMaskedLM", "bert", labelled, **TEXT, **LAYERS),
    "roberta": of_transformers("", "roberta", unpadded, **TEXT, **LAYERS),
    "deberta": of_transformers("", "deberta-v2", padded, **TEXT, **LAYERS, relative_attention=True, position_buckets=8),
    "longformer": of_transformers(
        "",
        "longformer",
        lambda: padded() | {"global_attention_mask": (ids() % 9 == 0).long()},
        **TEXT,
        **LAYERS,
        attention_window=8,
    ),
    "t5": of_transformers("ForSeq2SeqLM", "t5", labelled, **T5),
    "bart": of_transformers(
        "ForSequenceClassification",
        "bart",
        lambda: {"input_ids": ids().index_fill(1, torch.tensor([23]), 2)},
        **TEXT,
        **TWO_SIDES,
    ),
    "whisper": of_transformers("", "whisper", speech, **TEXT, **TWO_SIDES, max_source_positions=30),
    "wav2vec2": of_transformers("ForCTC", "wav2vec2", sound, **LAYERS, conv_dim=(16,) * 7),
    "vit": of_transformers("", "vit", pixels, **PICTURE),
    "swin": of_transformers(
        "", "swin", pixels, image_size=32, embed_dim=16, depths=[2, 2], num_heads=[2, 2], window_size=4
    ),
    "clip": of_transformers("", "clip", lambda: padded() | pixels(), text_config=TEXT | LAYERS, vision_config=PICTURE),
    "llava": of_transformers("ForImageTextToText", "llava", picture_in_text, **LLAVA),
    "detr": of_transformers("ForObjectDetection", "detr", boxes, **TWO_SIDES, backbone_config=RESNET, num_queries=9),
    "llama-greedy": generating("llama"),
    "llama-beams": generating("llama", num_beams=3),
    "t5-greedy": generating("t5", "ForSeq2SeqLM", T5),
    "convnext": of_timm("convnext_atto"),
    "efficientnet": of_timm("efficientnet_b0"),
    "maxvit": of_timm("maxvit_pico_rw_256", img_size=64),
    "beit": of_timm("beit_base_patch16_224", img_size=64, depth=1),
    "resnet": of_torchvision("resnet18", 2, 3, 64, 64),
    "swin-v2": of_torchvision("swin_v2_t", 2, 3, 64, 64),
    "lraspp": of_torchvision("lraspp_mobilenet_v3_large", 2, 3, 64, 64, weights_backbone=None),
    "unet": of_diffusers(
        "UNet2DModel",
        noisy(),
        **UNET,
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"],
    ),
    "conditional-unet": of_diffusers(
        "UNet2DConditionModel",
        noisy(encoder_hidden_states=torch.ones(2, 5, 1280)),
        **UNET,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
    ),
    "vae": of_diffusers("AutoencoderKL", lambda: {"sample": torch.randn(2, 3, 16, 16)}),
    "dit": of_diffusers(
        "DiTTransformer2DModel",
        lambda: {
            "hidden_states": torch.randn(2, 4, 8, 8),
            "timestep": torch.tensor([3, 900]),
            "class_labels": torch.tensor([1, 2]),
        },
        num_layers=1,
        num_attention_heads=2,
        sample_size=8,
    ),
    "euler": sampling("EulerDiscreteScheduler"),
    "dpm-solver": sampling("DPMSolverMultistepScheduler"),
    "flow-matching": sampling("FlowMatchEulerDiscreteScheduler"),
}

# These choose experts or boxes by their weights.
VARYING = {
    "mixtral": causal("mixtral", labelled, **DECODER, experts_implementation="eager"),
    "switch": of_transformers(
        "ForSeq2SeqLM",
        "switch_transformers",
        labelled,
        **T5,
        num_sparse_encoder_layers=2,
        num_decoder_layers=2,
        num_sparse_decoder_layers=2,
    ),
    "faster-rcnn": of_torchvision(
        "fasterrcnn_mobilenet_v3_large_320_fpn", 1, 3, 64, 64, weights_backbone=None, min_size=64
    ),
    "ssdlite": of_torchvision("ssdlite320_mobilenet_v3_large", 1, 3, 64, 64, weights_backbone=None, num_classes=3),
}
