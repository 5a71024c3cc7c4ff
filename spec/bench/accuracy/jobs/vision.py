"""Training of torchvision's classifiers."""

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

from .kit import Reset, adamw, load, on_meta, second_step, token_ids

IMAGENET_TRAINING, IMAGENET_VALIDATION = 1_281_167, 50_000


def classifier(name: str) -> nn.Module:
    with on_meta():
        model = torchvision.models.get_model(name)
    return load(model)


def images(count: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, 3, 224, 224, device="cuda"), token_ids(1000, count)


def autocast(reset_peak: Reset, model: str, batch: int) -> None:
    network = classifier(model)
    optimizer, (pixels, labels) = adamw(network), images(batch)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(network(pixels), labels)
        loss.backward()
        optimizer.step()

    second_step(step, reset_peak)


def epoch(reset_peak: Reset, model: str, batch: int) -> None:
    """An epoch of ImageNet in fp32, cut to its first batches and its last, short one, and then its validation."""
    network = classifier(model)
    network(images(2)[0])  # The source prints a summary of the layers, for which it runs two images.
    optimizer = torch.optim.Adam(network.parameters(), foreach=True)
    for training, total in [(True, IMAGENET_TRAINING), (False, IMAGENET_VALIDATION)]:
        network.train(training)
        for count in (batch, batch, batch, total % batch):
            pixels, labels = images(count)
            if training:
                optimizer.zero_grad()
            with torch.set_grad_enabled(training):
                logits = network(pixels)
                loss = functional.cross_entropy(logits, labels)
            if training:
                loss.backward()
                optimizer.step()
