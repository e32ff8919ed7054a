"""The presence gate: a classifier that scales the density map down unless the frame shows smoke.

Only its head is trained, on features that are computed once. Training samples have the columns `features`,
(N, 10, 14, 194) float16, `labels`, (N, 10, 14) int8, and `weight`, (N,) float32; see `gate_samples.py`.
"""

import logging
from typing import Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from hazardnb.deploy.export import MOBILENET_CHECKPOINT
from hazardnb.smoke.gate_samples import GATE_GRID_SHAPE, NO_SMOKE, SMOKE
from hazardnb.smoke.model import build_conv_block
from hazardnb.smoke.structures import DENSITY_THRESHOLD, SUPPRESSION_FACTOR
from hazardnb.training.loop import Batch

CELL_SIZE = 16  # pixels of the gate's input, which is 224×160 for every frame
ENCODER_CHANNELS = 96  # of MobileNetV2's fifth stage
GATE_SHARPNESS = 4  # the factor of the logit in the gate's sigmoid
EXCLUDED_LOGIT = -30.0  # replaces the logits that a maximum must not select


class GateHead(nn.Module):
    """Maps the (N, 194, 10, 14) result of `PresenceGate.extract_features` to smoke logits, (N, 10, 14).

    Args:
        semantic_stage: Frozen layers that continue the ImageNet encoder, to 960 channels at half the size.
        channels: Channel count of the hidden layers.
    """

    def __init__(self, semantic_stage: nn.Module, channels: int = 48) -> None:
        super().__init__()
        self.semantic_stage = semantic_stage
        self.dropout = nn.Dropout2d(0.1)
        self.lateral_conv = build_conv_block(2 * ENCODER_CHANNELS + 2, channels, kernel_size=1)
        self.semantic_conv = build_conv_block(960, channels, kernel_size=1)
        self.context_conv = nn.Conv2d(channels, channels, kernel_size=1)
        self.output_conv = build_conv_block(channels, 32)
        self.classifier = nn.Conv2d(32, 1, kernel_size=1)
        nn.init.constant_(self.classifier.bias, -2)  # type: ignore[arg-type]

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the trained layers. The frozen ones keep their ImageNet statistics."""
        super().train(mode)
        self.semantic_stage.eval()
        return self

    def forward(self, features: Tensor) -> Tensor:
        semantic_features = self.semantic_conv(
            self.dropout(self.semantic_stage(features[:, :ENCODER_CHANNELS]))
        )
        hidden = self.lateral_conv(self.dropout(features))
        hidden = hidden + functional.interpolate(semantic_features, GATE_GRID_SHAPE)
        hidden = hidden + self.context_conv(hidden.mean((2, 3), keepdim=True))
        return self.classifier(self.output_conv(hidden))[:, 0]


class PresenceGate(nn.Module):
    """A frozen MobileNetV2 and a trained head, which give the factor for a frame's density map.

    Args:
        pretrained: Whether the encoder loads its ImageNet weights.

    Attributes:
        offset: The frame logit at which the gate is half open. `calibrate_offset` sets it.
    """

    offset: Tensor

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        logging.getLogger("timm").setLevel(logging.ERROR)  # timm warns about the unused classifier weights
        mobilenet = timm.create_model(MOBILENET_CHECKPOINT, pretrained).requires_grad_(False)
        layers = dict(mobilenet.named_modules())
        encoder_names = ["conv_stem", "bn1", *(f"blocks.{index}" for index in range(5))]
        semantic_names = ["blocks.5.0", "blocks.5.1", "blocks.5.2.conv_pw", "blocks.5.2.bn1"]
        self.encoder = nn.Sequential(*(layers[name] for name in encoder_names))
        self.head = GateHead(nn.Sequential(*(layers[name] for name in semantic_names)))
        self.register_buffer("offset", torch.zeros(()))

    def extract_features(self, frames: Tensor, density_features: Tensor, density: Tensor) -> Tensor:
        """Return the head's input, (N, 194, 10, 14).

        Args:
            frames: Normalized frames, (N, 3, H, W).
            density_features: The coarsest feature map of the density network's encoder, (N, 96, h, w).
            density: That network's density for each of its cells, (N, 1, H/8, W/8).
        """
        rows, columns = GATE_GRID_SHAPE

        def resize_to_grid(maps: Tensor, cell_size: int) -> Tensor:
            return functional.interpolate(maps, (cell_size * rows, cell_size * columns), mode="bilinear")

        # Pooling after the resize removes most of the aliasing of bilinear interpolation.
        imagenet_features = self.encoder(functional.avg_pool2d(resize_to_grid(frames, 2 * CELL_SIZE), 2))
        density = 4 * resize_to_grid(density, 4)  # scaled to the range of the other features
        density_statistics = [functional.max_pool2d(density, 4), functional.avg_pool2d(density, 4)]
        return torch.cat([imagenet_features, resize_to_grid(density_features, 1), *density_statistics], dim=1)

    def compute_frame_logits(self, features: Tensor) -> Tensor:
        """Return the (N,) largest cell logit of each frame."""
        return self.head(features).amax((1, 2))

    def forward(self, features: Tensor) -> Tensor:
        """Return the (N,) factors, from `SUPPRESSION_FACTOR` for a closed gate to 1 for an open one."""
        openness = torch.sigmoid(GATE_SHARPNESS * (self.compute_frame_logits(features) - self.offset))
        return SUPPRESSION_FACTOR + (1 - SUPPRESSION_FACTOR) * openness

    def calibrate_offset(self, frame_logits: Tensor, max_densities: Tensor, false_alarm_rate: float) -> None:
        """Raise `offset` until at most `false_alarm_rate` of some smoke-free frames exceed the threshold.

        Args:
            frame_logits: (N,) results of `compute_frame_logits`.
            max_densities: (N,) maxima of the same frames' density maps before the gate.
            false_alarm_rate: A fraction from 0 to under 1.
        """
        # Solve `forward` for the offset at which each frame's maximum is exactly the threshold.
        openness = (DENSITY_THRESHOLD / max_densities - SUPPRESSION_FACTOR) / (1 - SUPPRESSION_FACTOR)
        critical_offsets = frame_logits - openness.clamp(0, 1).logit() / GATE_SHARPNESS
        allowed_count = int(false_alarm_rate * len(critical_offsets))
        required_offset = critical_offsets.sort(descending=True).values[allowed_count] + 1e-3
        self.offset = torch.maximum(self.offset, required_offset)


class GateObjective:
    """The loss of `GateHead`."""

    def preprocess_batch(self, batch: Batch, augment: bool) -> tuple[Tensor, Batch]:
        """Return (N, 194, 10, 14) features. The frames were augmented before their features were computed."""
        features = batch["features"].permute(0, 3, 1, 2).float()
        return features, {"labels": batch["labels"], "weight": batch["weight"]}

    def compute_loss(self, output: Tensor, targets: Batch) -> Tensor:
        """Return the weighted mean over the frames of a cell loss and a loss of the largest logits."""
        logits = output.float().flatten(1)
        has_smoke = targets["labels"].flatten(1) == SMOKE
        has_no_smoke = targets["labels"].flatten(1) == NO_SMOKE

        def average_cells(losses: Tensor, mask: Tensor) -> Tensor:
            return (losses * mask).sum(1) / mask.sum(1).clamp(min=1)

        # softplus(z) and softplus(-z) are the cross-entropies of the logit z for the labels 0 and 1.
        cell_loss = average_cells(functional.softplus(logits), has_no_smoke)
        cell_loss = cell_loss + 0.5 * average_cells(functional.softplus(-logits), has_smoke)
        # One cell opens the gate. So the hardest negative must be low, and one smoke cell must be high.
        hardest_negative = logits.masked_fill(~has_no_smoke, EXCLUDED_LOGIT).amax(1)
        best_positive = logits.masked_fill(~has_smoke, EXCLUDED_LOGIT).amax(1)
        frame_loss = functional.softplus(hardest_negative) + has_smoke.any(1) * functional.softplus(
            -best_positive
        )
        return (targets["weight"] * (cell_loss + frame_loss)).mean()
