"""Measures quantized and sparse attention in vision transformers at a high resolution, against float32.

Their attention is a diffusion transformer's: thousands of patches that all see each other. They make no image, so the
picture is of their last layer's features, whose three principal components in float32 are red, green and blue.
"""

from __future__ import annotations

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.cbook
import numpy as np
import PIL.Image
import torch
import transformers
from matplotlib.figure import Figure

from bench import accuracy, models
from bench.measure import cosine, print_row, require_native

MODELS = {"DINOv2-small": "facebook/dinov2-small", "ViT-base": "google/vit-base-patch16-224"}
MODES = accuracy.MODES | {name: accuracy.SPARSE_MODES[name] for name in ("50% kept", "25% kept")}
SIDE = 64  # patches


def pixels_of(image: PIL.Image.Image, size: int, name: str) -> torch.Tensor:
    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    colours = (np.asarray(image.resize((size, size))) / 255 - settings["image_mean"]) / settings["image_std"]
    return torch.from_numpy(colours).float().permute(2, 0, 1)[None]


def pictures_of(features: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each is [SIDE, SIDE, 3] from 0 to 1, along the axes and over the range of the first."""
    exact = next(iter(features.values()))
    axes = torch.linalg.svd(exact - exact.mean(0), full_matrices=False).Vh[:3].T
    low, high = (exact @ axes).aminmax(dim=0)
    return {name: ((x @ axes - low) / (high - low)).clamp(0, 1).view(SIDE, SIDE, 3) for name, x in features.items()}


def psnr(picture: torch.Tensor, exact: torch.Tensor) -> float:
    return -10 * math.log10((picture - exact).square().mean())


@torch.no_grad()
def measure(label: str, name: str, image: PIL.Image.Image) -> dict[str, torch.Tensor]:
    """Prints a table with a column for each mode, and returns the pictures."""
    model: Any = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    run = partial(model, interpolate_pos_encoding=True)
    pixels = pixels_of(image, SIDE * model.config.patch_size, name)
    layers, features = models.layers_of(run, pixels), {"float32": run(pixels)[0][0, 1:]}
    print()
    print_row(label, *MODES, header=True)
    for number, layer in enumerate(layers, 1):
        exact = layer.sdpa()
        print_row(f"Layer {number}", *(f"{cosine(mode(layer), exact):.5f}" for mode in MODES.values()))
    for mode_name, mode in MODES.items():
        with models.attention_by(mode):
            features[mode_name] = run(pixels)[0][0, 1:]
    pictures = pictures_of(features)
    print_row("Last features", *(f"{cosine(features[mode], features['float32']):.5f}" for mode in MODES))
    print_row("PSNR", *(f"{psnr(pictures[mode], pictures['float32']):.1f} dB" for mode in MODES))
    return pictures


def draw(pictures: dict[str, dict[str, torch.Tensor]], path: Path) -> None:
    figure = Figure(figsize=(1.7 * (len(MODES) + 1), 2 * len(pictures)), layout="constrained")
    for row, (label, own) in zip(figure.subplots(len(pictures), len(MODES) + 1), pictures.items(), strict=True):
        for axes, (name, picture) in zip(row, own.items(), strict=True):
            axes.imshow(picture.numpy(), interpolation="nearest")
            axes.set_axis_off()
            below = label if name == "float32" else f"{psnr(picture, own['float32']):.1f} dB"
            axes.set_title(f"{name}\n{below}", fontsize=9)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="the default is matplotlib's sample photograph")
    parser.add_argument("--out", type=Path, help="a PNG file for the pictures")
    arguments = parser.parse_args()
    try:
        image = PIL.Image.open(arguments.image or matplotlib.cbook.get_sample_data("grace_hopper.jpg")).convert("RGB")
    except OSError as error:
        parser.error(f"cannot read the image: {error}")
    print(require_native())
    pictures = {label: measure(label, name, image) for label, name in MODELS.items()}
    if arguments.out:
        draw(pictures, arguments.out)


if __name__ == "__main__":
    main()
