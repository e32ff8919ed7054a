"""The shipped detector's network, its augmentation and losses, and the graph that is exported."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou

from hazardnb.data.augment import create_tensor_like, jitter_colors, normalize_images
from hazardnb.deploy.export import MOBILENET_CHECKPOINT
from hazardnb.fire.box_ops import MAX_DETECTIONS, HeadOutput, apply_nms, compute_box_areas, pad_detections
from hazardnb.fire.losses import FCOSLoss
from hazardnb.fire.model import Detector, FCOSHead, FeaturePyramid, zero_initialize
from hazardnb.fire.task import DetectionObjective, apply_random_affine, clip_targets, resize_to_square
from hazardnb.training.loop import Batch

IMAGE_SIZE = 192
PYRAMID_CHANNELS = 64
CLASSIFIER_CHANNELS = 256
IMAGE_LOSS_WEIGHT = 0.5
SATURATION = 0.5  # Above this probability the classifier leaves the ranking of the boxes unchanged.
SCORE_THRESHOLD = 0.05
NMS_IOU_THRESHOLD = 0.5
BOX_VOTING_IOU_THRESHOLD = 0.6


class MobileNetBackbone(nn.Module):
    """MobileNetV2 without its last stage. If `pretrained`, it starts from ImageNet weights."""

    channels = (32, 96, 160)

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        mobilenet = timm.create_model(MOBILENET_CHECKPOINT, pretrained)
        stem = [mobilenet.get_submodule("conv_stem"), mobilenet.get_submodule("bn1")]
        blocks = list(mobilenet.get_submodule("blocks").children())
        stage_layers = (stem + blocks[:3], blocks[3:5], blocks[5:6])
        self.stages = nn.ModuleList(nn.Sequential(*layers) for layers in stage_layers)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (N, 3, H, W) images to feature maps with `channels` channels at strides 8, 16 and 32."""
        feature_maps = []
        features = images
        for stage in self.stages:
            features = stage(features)
            feature_maps.append(features)
        return feature_maps

    def get_early_layers(self) -> list[nn.Module]:
        """Return the layers whose input has a stride under 8. They have few weights but large activations."""
        *layers, stride_8_blocks = self.stages[0].children()
        return [*layers, next(stride_8_blocks.children())]


class ImageClassifier(nn.Module):
    """Predicts whether an image contains fire, from a feature map with `in_channels` channels."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(in_channels, CLASSIFIER_CHANNELS, 1, bias=False),
            nn.BatchNorm2d(CLASSIFIER_CHANNELS),
            nn.ReLU(),
            nn.Conv2d(CLASSIFIER_CHANNELS, 1, 1),
        )
        zero_initialize(self.layers[-1])

    def forward(self, features: Tensor) -> Tensor:
        """Map (N, C, H, W) features to (N,) logits."""
        location_logits = self.layers(features).flatten(1).float()
        # Log-mean-exp pooling is a smooth maximum, so that a flame at a single location can decide.
        return location_logits.logsumexp(dim=1) - math.log(location_logits.shape[1])


class MobileOutput(NamedTuple):
    """The dense predictions, and the (N,) logits of "this image contains fire"."""

    dense: HeadOutput
    image_logits: Tensor

    def compute_scores(self, saturation: float = 1.0) -> Tensor:
        """Return (N, L) scores: the geometric mean of a location's score and its image's weight.

        The weight is the image's probability divided by `saturation`, and at most 1.
        """
        image_weights = (self.image_logits.sigmoid() / saturation).clamp(max=1)
        return (self.dense.compute_scores() * image_weights[:, None]).sqrt()


class MobileDetector(Detector):
    """FCOS with ATSS on MobileNetV2, and an image-level classifier that rescales the scores of its boxes.

    Args:
        pretrained: Whether the backbone starts from ImageNet weights.
    """

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        self.backbone = MobileNetBackbone(pretrained)
        self.head = FCOSHead(PYRAMID_CHANNELS, strides=(8, 16, 32), depth=2)
        self.neck = FeaturePyramid(self.backbone.channels, PYRAMID_CHANNELS, upsampling="bilinear")
        with torch.random.fork_rng(devices=[]):  # The random draws of pretraining do not depend on it.
            self.classifier = ImageClassifier(self.backbone.channels[-1])
        self.criterion = FCOSLoss("atss", anchor_scale=5)
        self.eval_mode_modules: list[nn.Module] = []

    def forward(self, images: Tensor) -> MobileOutput:
        """Map normalized (N, 3, H, W) images to predictions for every location and every image."""
        feature_maps = self.backbone(images)
        return MobileOutput(self.head(self.neck(feature_maps)), self.classifier(feature_maps[-1]))

    def compute_loss(
        self, output: MobileOutput, target_boxes: Tensor, ignore_boxes: Tensor | None = None
    ) -> Tensor:
        """Return the detection loss plus the classifier's. See `Detector.compute_loss` for the arguments."""
        has_fire = (compute_box_areas(target_boxes) > 0).any(dim=1)
        image_losses = F.binary_cross_entropy_with_logits(
            output.image_logits, has_fire.float(), reduction="none"
        )
        if ignore_boxes is not None:  # An image with only ignore regions may or may not contain fire.
            has_ignore_region = (compute_box_areas(ignore_boxes) > 0).any(dim=1)
            image_losses = image_losses.masked_fill(has_ignore_region & ~has_fire, 0)
        detection_loss = self.criterion(output.dense, target_boxes, ignore_boxes)
        return detection_loss + IMAGE_LOSS_WEIGHT * image_losses.mean()

    def postprocess(self, output: MobileOutput) -> Tensor:
        """Apply NMS to each image, and return (N, 100, 5) detections."""
        predictions = zip(output.compute_scores(), output.dense.boxes, strict=True)
        return pad_detections([apply_nms(scores, boxes) for scores, boxes in predictions])

    def freeze_early_layers(self) -> None:
        """Stop training the backbone's early layers, which removes the costliest part of backpropagation."""
        for layer in self.backbone.get_early_layers():
            self.eval_mode_modules.append(layer.requires_grad_(False))

    def freeze_batch_norm_statistics(self) -> None:
        """Keep the running mean and variance of every batch normalization layer during training."""
        self.eval_mode_modules += [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, except in the frozen modules."""
        super().train(mode)
        for module in self.eval_mode_modules:
            module.eval()
        return self


def apply_cutmix(images: Tensor, targets: Batch) -> tuple[Tensor, Batch]:
    """Replace the right part of half the images with that of another, to mix flames and distractors.

    Args:
        images: (N, 3, S, S) images.
        targets: "boxes" and optionally "ignore_boxes", each (N, M, 4) as fractions of the image.

    Returns:
        The mixed images, and targets of shape (N, 2 * M, 4).
    """
    batch_size = len(images)
    image_size = images.shape[-1]
    cut_columns = torch.randint(image_size // 4, 3 * image_size // 4, (batch_size,), device=images.device)
    cut_columns[batch_size // 2 :] = image_size
    is_left = torch.arange(image_size, device=images.device) < cut_columns[:, None, None, None]
    mixed_images = torch.where(is_left, images, images.roll(1, 0))

    left_windows = create_tensor_like(targets["boxes"], 0, 0, 1, 1).repeat(batch_size, 1, 1)
    right_windows = left_windows.clone()
    left_windows[:, 0, 2] = cut_columns / image_size
    right_windows[:, 0, 0] = cut_columns / image_size
    left_targets = clip_targets(targets, left_windows)
    right_targets = clip_targets({name: boxes.roll(1, 0) for name, boxes in targets.items()}, right_windows)
    mixed_targets = {name: torch.cat([left_targets[name], right_targets[name]], dim=1) for name in targets}
    return mixed_images.contiguous(memory_format=torch.channels_last), mixed_targets


class PretrainingObjective(DetectionObjective):
    """The objective of the first stage, which trains the detector without the image-level classifier."""

    model: MobileDetector

    def augment(self, images: Tensor, targets: Batch) -> tuple[Tensor, Batch]:
        """Apply color jitter, a random affine transform and CutMix. See `apply_cutmix` for the shapes."""
        images = jitter_colors(images, 0.3)
        images, targets = apply_random_affine(images, targets, max_zoom=1.7, max_stretch=1.5)
        return apply_cutmix(images, targets)

    def compute_loss(self, output: MobileOutput, targets: Batch) -> Tensor:
        """Return the scalar detection loss."""
        return self.model.criterion(output.dense, targets["boxes"], targets.get("ignore_boxes"))


@dataclass(frozen=True)
class MobileDetectorObjective(DetectionObjective):
    """The objective of the detector and its classifier, on images that are resized to `image_size` pixels."""

    image_size: int = IMAGE_SIZE

    def augment(self, images: Tensor, targets: Batch) -> tuple[Tensor, Batch]:
        """Apply a random affine transform, color jitter and CutMix. See `apply_cutmix` for the shapes."""
        images, targets = apply_random_affine(
            images, targets, max_zoom=1.5, max_stretch=1.4, output_size=self.image_size
        )
        return apply_cutmix(jitter_colors(images, 0.25), targets)


class ExportWrapper(nn.Module):
    """The exported graph: resizing, the detector, flip test-time augmentation, NMS and box voting."""

    stored_key_prefixes: ClassVar[Mapping[str, str]] = {
        "model.neck.lateral_convs.": "model.neck.lateral.",
        "model.neck.output_convs.": "model.neck.smooth.",
        "model.head.classification_tower.": "model.head.what.",
        "model.head.regression_tower.": "model.head.where.",
        "model.head.cls_logits.": "model.head.classify.",
        "model.head.bbox_pred.": "model.head.locate.",
    }

    def __init__(self, model: MobileDetector) -> None:
        super().__init__()
        self.model = model

    def forward(self, frames: Tensor) -> Tensor:
        """Map (1, H, W, 3) uint8 RGB to (1, K, 5) rows of x0, y0, x1, y1 and score, highest score first."""
        images = normalize_images(resize_to_square(frames, IMAGE_SIZE))
        output = self.model(torch.cat([images, images.flip(3)]))
        original_boxes, flipped_boxes = output.dense.boxes.clamp(0, IMAGE_SIZE) / IMAGE_SIZE
        x0, y0, x1, y1 = flipped_boxes.unbind(dim=1)
        boxes = torch.cat([original_boxes, torch.stack([1 - x1, y0, 1 - x0, y1], dim=1)])
        mean_image_logits = output.image_logits.mean().expand(2)
        scores = MobileOutput(output.dense, mean_image_logits).compute_scores(SATURATION).flatten()
        detections = apply_nms(scores, boxes, NMS_IOU_THRESHOLD, SCORE_THRESHOLD)[:MAX_DETECTIONS]

        # Box voting: each kept box becomes the weighted mean of the candidates that overlap it.
        is_voter = box_iou(detections[:, :4], boxes) > BOX_VOTING_IOU_THRESHOLD
        weights = torch.where(is_voter, scores**4, 0.0)
        voted_boxes = weights @ boxes / weights.sum(dim=1, keepdim=True).clamp(min=1e-9)
        height, width = frames.shape[1:3]
        pixel_boxes = voted_boxes * torch.tensor([width, height, width, height])
        return torch.cat([pixel_boxes, detections[:, 4:]], dim=1)[None]
