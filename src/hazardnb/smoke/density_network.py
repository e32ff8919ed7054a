"""The shipped model's density network: a fully convolutional network, its loss and its training crops.

Training samples have the columns `image`, (N, 256, 256, 3) uint8, and `target`, (N, 32, 32, 3) uint8. For
each 8×8 cell the target holds, scaled to 0..255, the density, the fraction of pixels whose density is
known, and the fraction that are inside a smoke box but have no density.
"""

import logging
from collections.abc import Iterator

import cv2
import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from hazardnb.data.augment import flip_horizontally, jitter_colors, normalize_images
from hazardnb.data.samples import Samples, concatenate_samples
from hazardnb.deploy.export import MOBILENET_CHECKPOINT
from hazardnb.physics.camera import add_glare, convert_to_float, convert_to_uint8
from hazardnb.physics.scenery import draw_van
from hazardnb.smoke.labeller import Labeller, compute_local_mean, convert_to_gray
from hazardnb.smoke.model import build_conv_block
from hazardnb.smoke.scoring import BOX_MARGIN
from hazardnb.smoke.simulator import add_sensor_artifacts, composite_smoke, sample_plume
from hazardnb.smoke.structures import Clip, rasterize_boxes
from hazardnb.training.loop import Batch

CROP_SIZE = 256  # pixels
OUTPUT_STRIDE = 8  # pixels
REAL_SMOKE_FRACTION = 0.25
SMOKE_FREE_FRACTION = 0.25  # the remaining crops have composited smoke
MIN_VISIBLE_CHANGE = 0.05  # intensity in 0..1


class DensityNet(nn.Module):
    """A truncated MobileNetV2 with a feature pyramid: (N, 3, H, W) -> density logits, (N, H/8, W/8).

    Args:
        pretrained: Whether the encoder loads its ImageNet weights.
        channels: Channel count of each pyramid level.
    """

    def __init__(self, pretrained: bool = False, channels: int = 48) -> None:
        super().__init__()
        logging.getLogger("timm").setLevel(logging.ERROR)  # timm warns about the unused classifier weights
        self.encoder = timm.create_model(
            MOBILENET_CHECKPOINT, pretrained, features_only=True, out_indices=(1, 2, 3)
        )
        del self.encoder.blocks[5:]  # type: ignore[union-attr, operator]
        self.lateral_convs = nn.ModuleList(
            build_conv_block(in_channels, channels, kernel_size=1) for in_channels in (96, 32, 24)
        )
        self.output_convs = nn.ModuleList(build_conv_block(channels, channels) for _ in self.lateral_convs)
        self.head = nn.Conv2d(channels, 1, kernel_size=1)
        nn.init.constant_(self.head.bias, -2)  # type: ignore[arg-type]

    def forward(self, frames: Tensor) -> Tensor:
        return self.decode_features(self.encode_frames(frames))

    def encode_frames(self, frames: Tensor) -> list[Tensor]:
        """Return the encoder's three feature maps, from the finest to the coarsest."""
        # Halving the resolution doubles the receptive field, at a quarter of the cost.
        return list(self.encoder(functional.avg_pool2d(frames, 2)))

    def decode_features(self, feature_maps: list[Tensor]) -> Tensor:
        """Return the density logits for the result of `encode_frames`."""
        coarsest_map, *finer_maps = reversed(feature_maps)

        features = self.output_convs[0](self.lateral_convs[0](coarsest_map))
        for level, feature_map in enumerate(finer_maps, start=1):
            upsampled = functional.interpolate(features, feature_map.shape[2:])
            features = self.output_convs[level](self.lateral_convs[level](feature_map) + upsampled)

        with torch.autocast(features.device.type, enabled=False):  # bfloat16 would round the densities
            return self.head(features.float())[:, 0]


class DensityMapObjective:
    """The augmentation and loss of `DensityNet`."""

    def preprocess_batch(self, batch: Batch, augment: bool) -> tuple[Tensor, Batch]:
        """Return normalized (N, 3, 256, 256) images, and the targets scaled to 0..1."""
        if not augment:
            return normalize_images(batch["image"]), {"target": batch["target"] / 255}
        images = jitter_colors(normalize_images(flip_horizontally(batch["image"])), 0.5)
        return images, {"target": flip_horizontally(batch["target"]) / 255}

    def compute_loss(self, output: Tensor, targets: Batch) -> Tensor:
        """Return the mean loss over all cells. `output` holds the (N, H/8, W/8) logits."""
        density, known_fraction, unlabeled_smoke_fraction = targets["target"].unbind(-1)
        # Cross-entropy ranks faint smoke above none. The L1 loss pulls smoke-free cells to zero.
        cross_entropy = functional.binary_cross_entropy_with_logits(output, density, reduction="none")
        l1_loss = (output.sigmoid() - density).abs()
        # Smoke in a box that has no density label should reach a logit of 0, which is a density of 0.5.
        hinge_loss = functional.relu(-output).clamp(max=4)
        labeled_loss = known_fraction * (cross_entropy + 2 * l1_loss)
        return (labeled_loss + 0.5 * unlabeled_smoke_fraction * hinge_loss).mean()


def sample_clip_crops(clip: Clip, crop_count: int) -> Samples:
    """Return `crop_count` crops: first those of the clip's own smoke, then smoke-free and composited ones."""
    rng = clip.create_rng()
    chunks = list(_sample_real_smoke_crops(clip, rng, int(REAL_SMOKE_FRACTION * crop_count)))
    while len(chunks) < crop_count:
        has_smoke = rng.random() > SMOKE_FREE_FRACTION / (1 - REAL_SMOKE_FRACTION)
        chunks.append(_sample_synthetic_crop(clip, rng, has_smoke))
    return concatenate_samples(chunks)


def _create_sample(image: np.ndarray, pixel_target: np.ndarray) -> Samples:
    """Average an (H, W, 3) float32 target over the output cells, and return one sample."""
    cell_count = CROP_SIZE // OUTPUT_STRIDE
    target = cv2.resize(pixel_target, (cell_count, cell_count), interpolation=cv2.INTER_AREA)
    target[..., 0] /= np.maximum(target[..., 1], 1e-3)  # the mean density of the known pixels
    return {"image": image[None], "target": convert_to_uint8(target)[None]}


def _sample_crop_window(
    rng: np.random.Generator, shape: tuple[int, int], point: np.ndarray
) -> tuple[slice, slice]:
    """Return a square window of random scale around `point`, (y, x), within a frame of `shape`."""
    side = min(int(CROP_SIZE * np.exp(rng.uniform(-0.6, 0.45))), *shape)
    top, left = np.clip(point - side * rng.uniform(0.15, 0.85, 2), 0, np.subtract(shape, side)).astype(int)
    return np.s_[top : top + side, left : left + side]


def _resize_crop(image: np.ndarray) -> np.ndarray:
    interpolation = cv2.INTER_AREA if len(image) > CROP_SIZE else cv2.INTER_CUBIC
    return cv2.resize(image, (CROP_SIZE, CROP_SIZE), interpolation=interpolation)


def _augment_background(intensity: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply changes that are not smoke: a gamma curve, and sometimes a shadow, a van or glare."""
    intensity = intensity ** np.exp(rng.uniform(-0.35, 0.55), dtype=np.float32)
    if rng.random() < 0.3:
        coarse_shadow = rng.random((3, 3), np.float32)
        shadow = cv2.resize(coarse_shadow, (CROP_SIZE, CROP_SIZE), interpolation=cv2.INTER_CUBIC)
        intensity *= 1 - 0.45 * np.clip(shadow, 0, 1)[..., None]
    if rng.random() < 0.2:
        center_x, bottom_y = rng.integers(CROP_SIZE // 4, CROP_SIZE, 2).tolist()
        draw_van(intensity, rng, center_x, bottom_y)
    return add_glare(intensity, rng) if rng.random() < 0.3 else intensity


def _sample_synthetic_crop(clip: Clip, rng: np.random.Generator, has_smoke: bool) -> Samples:
    """Crop a smoke-free frame and, if `has_smoke`, composite a plume over it."""
    frame = clip.frames[rng.integers(clip.smoke_free_frame_count)]
    image = _resize_crop(frame[_sample_crop_window(rng, clip.shape, rng.random(2) * clip.shape)])
    if rng.random() < 0.7:
        image = add_sensor_artifacts(_augment_background(convert_to_float(image), rng), rng)
    pixel_target = np.zeros((CROP_SIZE, CROP_SIZE, 3), np.float32)
    pixel_target[..., 1] = 1  # every density is known
    if has_smoke:
        plume = sample_plume(rng, CROP_SIZE, length=np.exp(rng.uniform(np.log(60), np.log(550))))
        image, pixel_target[..., 0] = composite_smoke(image, plume, rng)
    return _create_sample(image, pixel_target)


def _sample_real_smoke_crops(clip: Clip, rng: np.random.Generator, crop_count: int) -> Iterator[Samples]:
    """Yield up to `crop_count` crops around the clip's own smoke, with the labeller's densities."""
    if not clip.smoke_indices:
        return
    labeller = Labeller(clip.background_frames)
    frame_indices, repeat_counts = np.unique(rng.choice(clip.smoke_indices, crop_count), return_counts=True)
    for index, repeat_count in zip(frame_indices, repeat_counts, strict=True):
        frame = clip.frames[index]
        smoke_mask = np.ones(clip.shape, bool)
        if clip.is_annotated:
            smoke_mask = rasterize_boxes(clip.boxes[index], clip.shape)
        if not smoke_mask.any():
            continue
        ignore_mask = rasterize_boxes(clip.ignore_boxes.get(index), clip.shape) & ~smoke_mask

        # Smoke extends beyond its box, so a visible change near an annotation has an unknown density.
        observed = convert_to_float(frame)
        difference = np.abs(observed / labeller.estimate_exposure_gain(observed) - labeller.background)
        has_changed = compute_local_mean(convert_to_gray(difference)) > MIN_VISIBLE_CHANGE
        kernel = np.ones((2 * BOX_MARGIN + 1, 2 * BOX_MARGIN + 1))
        is_near_annotation = cv2.dilate((smoke_mask | ignore_mask).astype(np.uint8), kernel) > 0

        density = labeller(frame)
        is_labeled = smoke_mask & np.isfinite(density)
        is_known = (is_labeled | ~(has_changed & is_near_annotation)) & ~ignore_mask
        # Without annotations, a change that the labeller rejects need not be smoke.
        is_unlabeled_smoke = smoke_mask & ~is_known if clip.is_annotated else np.zeros(clip.shape, bool)
        pixel_target = np.dstack([np.where(is_labeled, density, 0), is_known, is_unlabeled_smoke])
        for point in rng.choice(np.argwhere(smoke_mask), repeat_count):
            window = _sample_crop_window(rng, clip.shape, point)
            yield _create_sample(_resize_crop(frame[window]), pixel_target[window].astype(np.float32))
