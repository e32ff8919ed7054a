"""The deployment network, a truncated MobileNetV2 with a light decoder, and its augmentation and loss."""

from dataclasses import dataclass
from typing import Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from hazardnb.data.augment import INPUT_LIMIT, create_tensor_like, jitter_colors, normalize_images
from hazardnb.deploy.export import MOBILENET_CHECKPOINT
from hazardnb.segmentation.layers import (
    PixelClassifier,
    Segmenter,
    build_conv_block,
    load_imagenet_weights,
    upsample_like,
)
from hazardnb.segmentation.losses import compute_bce_dice_loss, compute_masked_loss, create_target_masks
from hazardnb.segmentation.marked import IGNORE_ID
from hazardnb.segmentation.task import ImagesAndMasks, sample_affine_matrices, sample_uniform, warp_affine
from hazardnb.training.loop import Batch

CROP_SIZE = 160  # The side of a training crop, in pixels.
LUMINOUS_CROP_SIZE = 256
COPY_PASTE_PROBABILITY = 0.7
CROP_CENTER_STRIDE = 4  # The spacing, in pixels, of the grid from which crop centers are drawn.
CROP_CENTER_JITTER = 0.35  # As a fraction of the crop's side.
FROZEN_STAGE_COUNT = 2  # MobileNetV2's stages at strides 2 and 4.
NO_COPY_PASTE = -1  # The "paste_group" of an image whose objects are never pasted.


def normalize_local_contrast(images: Tensor) -> Tensor:
    """Express normalized `images` (N, 3, H, W) relative to the mean brightness of their surroundings.

    An object then looks much the same in a dark scene as in a bright one. The surroundings are about 48 px
    wide. The offset of 0.3 limits the gain on sensor noise, and the last term keeps some of the brightness.
    """
    intensity = images + INPUT_LIMIT  # Black is now 0.
    block_means = functional.avg_pool2d(intensity, 16).mean(dim=1, keepdim=True)
    local_mean = functional.avg_pool2d(block_means, 3, stride=1, padding=1, count_include_pad=False)
    local_mean = upsample_like(local_mean, images)
    return 2 * (intensity - local_mean) / (local_mean + 0.3) + 0.3 * (local_mean - INPUT_LIMIT)


class BrightnessRefinement(nn.Module):
    """Sharpens coarse logits with a brightness threshold that the network sets for each location.

    Two gains are predicted at the decoder's resolution and upsampled. One multiplies the brightness of each
    pixel, and the other its contrast with its surroundings. No convolution runs at the full resolution.

    Args:
        in_channels: The channel count of the decoder's features.
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.gain_conv = nn.Conv2d(in_channels, 2, kernel_size=1)
        nn.init.zeros_(self.gain_conv.weight)
        self.gain_conv.bias = nn.Parameter(torch.ones(2))

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        """Return the correction (N, 1, H, W) to the logits of the normalized `images` (N, 3, H, W)."""
        brightness = (images[:, :1] + images[:, 1:2] + images[:, 2:]) / 3
        contrast = brightness - upsample_like(functional.avg_pool2d(brightness, 8), brightness)
        gains = upsample_like(self.gain_conv(features).float().contiguous(), images)
        # The constants set the initial threshold, near white, and the initial slopes.
        return 3 * gains[:, :1] * (brightness - 1.5) + 4 * gains[:, 1:] * contrast


class MobileSegmenter(Segmenter):
    """MobileNetV2 up to stride 16, and a decoder that adds skip connections down to stride 4.

    The stem and the first two stages are frozen, which saves a quarter of a training step.

    Args:
        pretrained: If True, the encoder starts from ImageNet weights.
        is_luminous: If True, the foreground glows. The encoder then sees the images at half their size, and
            `BrightnessRefinement` restores the detail. Otherwise it sees their local contrast.
    """

    def __init__(self, pretrained: bool = False, is_luminous: bool = False) -> None:
        super().__init__()
        self.encoder = timm.create_model(MOBILENET_CHECKPOINT, features_only=True, out_indices=(1, 2, 3))
        del self.encoder.blocks[5:]  # type: ignore[union-attr, operator]
        if pretrained:
            load_imagenet_weights(self.encoder, MOBILENET_CHECKPOINT)
        for layer in self._list_frozen_layers():
            layer.requires_grad_(False)
        # At strides 16 and 8. Each stage projects to the channel count of the next skip connection.
        self.stages = nn.ModuleList(
            nn.Sequential(
                build_conv_block(in_channels, in_channels),
                build_conv_block(in_channels, out_channels, kernel_size=1),
            )
            for in_channels, out_channels in ((96, 32), (32, 24))
        )
        self.head = build_conv_block(24, 24, groups=24)
        self.classifier = PixelClassifier(24)
        self.refinement = BrightnessRefinement(24) if is_luminous else None

    def train(self, mode: bool = True) -> Self:
        """Set the mode. The frozen layers keep their batch normalization statistics in either mode."""
        super().train(mode)
        for layer in self._list_frozen_layers():
            layer.eval()
        return self

    def compute_logits(self, images: Tensor) -> Tensor:
        if self.refinement is None:
            encoder_input = normalize_local_contrast(images)
        else:
            encoder_input = functional.avg_pool2d(images, 2)
        *skip_connections, features = self.encoder(encoder_input)
        for stage, skip_features in zip(self.stages, reversed(skip_connections), strict=True):
            features = upsample_like(stage(features), skip_features) + skip_features
        features = self.head(features)
        logits = upsample_like(self.classifier(features), images)
        return logits if self.refinement is None else logits + self.refinement(features, images)

    def _list_frozen_layers(self) -> list[nn.Module]:
        names = ["conv_stem", "bn1", *(f"blocks.{index}" for index in range(FROZEN_STAGE_COUNT))]
        return [self.encoder.get_submodule(name) for name in names]


def sample_random_crops(
    images: Tensor, instance_maps: Tensor, crop_size: int, is_upright: Tensor
) -> ImagesAndMasks:
    """Take one rotated, scaled and mirrored square crop from each image.

    Half of the crops are centered near an annotated object, and half anywhere.

    Args:
        images: Float images (N, 3, H, W).
        instance_maps: (N, H, W).
        crop_size: The side of a crop, in pixels.
        is_upright: Boolean (N,). Such an image is only tilted slightly and never turned upside down, as
            suits a camera with perspective. Half of the others are rotated by any angle.
    """
    _, height, width = instance_maps.shape
    is_object = (instance_maps != 0) & (instance_maps != IGNORE_ID)
    has_object = functional.max_pool2d(is_object.float()[:, None], CROP_CENTER_STRIDE).flatten(1)
    center_weights = has_object + has_object.mean(dim=1, keepdim=True) + 1e-9
    grid_indices = torch.multinomial(center_weights, 1)[:, 0]
    grid_width = width // CROP_CENTER_STRIDE
    centers = CROP_CENTER_STRIDE * torch.stack([grid_indices % grid_width, grid_indices // grid_width], dim=1)
    centers = centers + sample_uniform(CROP_CENTER_JITTER * crop_size, images, 2)
    image_size = create_tensor_like(centers, width, height)
    # Crops stay mostly inside the image, since beyond its border they show only its reflection.
    limits = (1 - 2 * CROP_CENTER_JITTER * crop_size / image_size).clamp(min=0.2)
    normalized_centers = (2 * centers / image_size - 1).clamp(-limits, limits)

    is_upright = is_upright[:, None, None]
    rotations = sample_affine_matrices(
        images, max_rotation_degrees=180, max_scale=1.4, max_shear=0.15, flip=True
    )
    tilts = sample_affine_matrices(images, max_rotation_degrees=10, max_scale=1.25, flip=True)
    tilts = torch.where(is_upright & (tilts[:, 1:, 1:] < 0), -tilts, tilts)
    matrices = torch.where(is_upright | (sample_uniform(1, images, 1, 1) < 0), tilts, rotations)
    return warp_affine(images, instance_maps, matrices, normalized_centers, (crop_size, crop_size))


def apply_copy_paste(images: Tensor, instance_maps: Tensor, is_destination: Tensor) -> ImagesAndMasks:
    """Paste onto each selected image the annotated objects of the image before it, with a drop shadow.

    Args:
        images: Normalized images (N, 3, H, W).
        instance_maps: (N, H, W).
        is_destination: Boolean (N,), the images to paste onto.
    """
    pasted_images = images.roll(1, dims=0)
    pasted_instances = instance_maps.roll(1, dims=0).masked_fill(~is_destination[:, None, None], 0)
    is_pasted = pasted_instances != 0
    opacity = functional.avg_pool2d(is_pasted.float()[:, None], kernel_size=3, stride=1, padding=1)
    shading = 1 - 0.6 * functional.avg_pool2d(opacity, kernel_size=5, stride=1, padding=2)
    shaded_images = (images + INPUT_LIMIT) * shading - INPUT_LIMIT
    images = torch.lerp(shaded_images, pasted_images, opacity)
    return images, torch.where(is_pasted, pasted_instances, instance_maps)


@dataclass(frozen=True)
class MobileSegmenterObjective:
    """The augmentation and the loss of the deployment model, for the samples of `mix_datasets`.

    Attributes:
        use_copy_paste: If True, objects are pasted onto images of their own dataset to simulate occlusion.
        is_luminous: See `MobileSegmenter`. Its crops are larger, since it halves them.
    """

    use_copy_paste: bool
    is_luminous: bool = False

    def preprocess_batch(self, batch: Batch, augment: bool) -> tuple[Tensor, Batch]:
        """Convert stored samples to normalized images (N, 3, H, W), and with `augment` to target masks."""
        if not augment:
            return normalize_images(batch["image"]), {}
        paste_groups, order = batch["paste_group"].sort(stable=True)
        crops, instance_maps = sample_random_crops(
            batch["image"][order].movedim(3, 1).float(),
            batch["instance_map"][order],
            LUMINOUS_CROP_SIZE if self.is_luminous else CROP_SIZE,
            batch["is_upright"][order],
        )
        images = normalize_images(crops.movedim(1, 3))
        if self.use_copy_paste:
            is_destination = (paste_groups == paste_groups.roll(1)) & (paste_groups != NO_COPY_PASTE)
            is_destination &= torch.rand(len(images), device=images.device) < COPY_PASTE_PROBABILITY
            images, instance_maps = apply_copy_paste(images, instance_maps, is_destination)
        return jitter_colors(images, 0.3), {"masks": create_target_masks(instance_maps)}

    def compute_loss(self, output: Tensor, targets: Batch) -> Tensor:
        """Compute cross-entropy plus Dice loss of the logits `output` (N, H, W) outside ignore regions."""
        return compute_masked_loss(compute_bce_dice_loss, output, targets["masks"])
