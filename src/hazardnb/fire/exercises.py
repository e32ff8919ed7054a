"""The checkers of the fire chapter's exercises. This file contains the solutions."""

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn
from torchvision.ops import distance_box_iou_loss, generalized_box_iou_loss

from hazardnb.fire.alarm import apply_temporal_filter
from hazardnb.fire.box_ops import compute_box_centers, compute_enclosing_boxes, compute_iou_and_union
from hazardnb.fire.losses import assign_atss_targets, assign_fcos_targets
from hazardnb.fire.mobile_detector import IMAGE_SIZE, MobileDetector
from hazardnb.fire.model import DetectorConfig, build_detector, build_paper_detector
from hazardnb.fire.scoring import COCO_SIZE_THRESHOLDS, compute_average_precision
from hazardnb.physics.blackbody import glow
from hazardnb.report.exercises import exercise
from hazardnb.report.timing import gigaflop

BOX_FORMAT_HINT = "A box is x0, y0, x1, y1, so its width is x1 − x0."


def _create_random_boxes() -> np.ndarray:
    """Return (200, 4) boxes of many sizes, as fractions of an image."""
    rng = np.random.default_rng(0)
    top_left = rng.uniform(0, 0.5, (200, 2))
    return np.c_[top_left, top_left + 0.5 * rng.random((200, 2)) ** 2]


def _compute_box_sizes(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2:] - boxes[:, :2]


def _count_by_coco_size(side_lengths: np.ndarray) -> np.ndarray:
    return np.bincount(np.digitize(side_lengths, COCO_SIZE_THRESHOLDS), minlength=3)


def _count_rising_edges(states: np.ndarray) -> int:
    return int((np.diff(states.astype(int), prepend=0) == 1).sum())


@exercise(
    "glow(kelvin)[0] is the red radiance. Divide the hotter by the cooler.",
    {
        "T⁴ holds for the total radiation only. Red light falls much faster.": [(16 / 14) ** 4] * 2,
        "Those are the fractions that remain. The factors are their inverses.": (
            glow(1400)[0] / glow(1600)[0],
            (14 / 16) ** 4,
        ),
    },
)
def cooling_factors() -> tuple[float, float]:
    """The factors by which red radiance and total radiation fall from 1600 K to 1400 K."""
    return glow(1600)[0] / glow(1400)[0], (1600 / 1400) ** 4


@exercise(
    "For Boolean masks, ^ selects the pixels in exactly one mask, and | those in either.",
    {
        "Divide by the area of the union, not of the image.": lambda before, after: np.mean(before ^ after),
        "That is the IoU, the fraction that is unchanged.": lambda before, after: (
            (before & after).sum() / (before | after).sum()
        ),
    },
    trial=lambda function: function(*np.random.default_rng(0).random((2, 20, 20)) < 0.3),
)
def changed_fraction(before: np.ndarray, after: np.ndarray) -> float:
    """The fraction of the union of two (H, W) Boolean masks that is in only one of them."""
    return 1 - (before & after).sum() / (before | after).sum()


@exercise(
    "Multiply each box's width and height by image_size, and compare the smaller with 8.",
    {
        BOX_FORMAT_HINT: lambda boxes, image_size: np.mean(image_size * boxes[:, 2:].min(axis=1) < 8),
        "Check the height as well as the width.": lambda boxes, image_size: np.mean(
            image_size * _compute_box_sizes(boxes)[:, 0] < 8
        ),
    },
    trial=lambda function: function(_create_random_boxes(), 96),
)
def narrow_box_fraction(boxes: np.ndarray, image_size: int) -> float:
    """The fraction of normalized (M, 4) `boxes` with a side under 8 pixels at `image_size`."""
    return (image_size * _compute_box_sizes(boxes) < 8).any(axis=1).mean()


@exercise(
    "The gradient of the GIoU loss has magnitude 1 everywhere. Solve λ × 0.5^(λ − 1) = 1.",
    {"That is the paper's choice, but its gradient at 0.5 has magnitude 3 × 0.25.": 3},
    within=0,
)
def crossover_power() -> int:
    """The power at which the loss is as steep as the GIoU loss at an IoU of exactly 0.5."""
    return next(power for power in range(2, 7) if power * 0.5 ** (power - 1) == 1)


@exercise(
    "An assigner returns each location's box index, or −1. Count along the locations, for each image.",
    {"The first box has index 0, so count the locations with >= 0.": [[0, 0], [0, 0]]},
    within=0,
)
def positive_counts() -> list[list[int]]:
    """The positive locations of a small and a large box, under FCOS and then under ATSS."""
    anchors = build_detector(0.125)(torch.zeros(1, 3, 224, 224)).anchors
    target_boxes = torch.tensor([[[100.0, 100, 124, 124]], [[12, 12, 212, 212]]])
    anchor_scale = DetectorConfig.from_width(0.25).anchor_scale
    counts = []
    for assigner in (assign_fcos_targets, assign_atss_targets):
        is_positive = assigner(anchors, target_boxes, anchor_scale) >= 0
        counts.append(is_positive.sum(dim=1).tolist())
    return counts


@exercise(
    "Which terms of the loss cover every location, and which only the positive ones?",
    {
        "Every location is then a negative sample, which has a classification loss.": "neither",
        "Without a target box, a predicted box has nothing to be compared with.": "both",
    },
)
def negative_batch_gradients() -> str:
    """The outputs that receive a gradient from a batch without any target box."""
    model = build_paper_detector(0.125)
    model.compute_loss(model(torch.ones(2, 3, 96, 96)), target_boxes=torch.zeros(2, 1, 4)).backward()
    score_gradient = model.get_parameter("head.cls_logits.weight").grad
    box_gradient = model.get_parameter("head.bbox_pred.weight").grad
    assert score_gradient is not None and box_gradient is not None
    if score_gradient.any():
        return "both" if box_gradient.any() else "scores"
    return "boxes" if box_gradient.any() else "neither"


def _compute_iou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    return 1 - compute_iou_and_union(boxes, targets)[0]


def _compute_relative_distance(boxes: Tensor, targets: Tensor, reference_boxes: Tensor) -> Tensor:
    """Return the distance between the centers, divided by the diagonal of `reference_boxes`."""
    distances = (compute_box_centers(boxes) - compute_box_centers(targets)).norm(dim=-1)
    return distances / (reference_boxes[..., 2:] - reference_boxes[..., :2]).norm(dim=-1)


@exercise(
    "Compute 1 − IoU, the squared distance between the centers, and the enclosing box's squared diagonal.",
    {
        "That is 1 − IoU. Add the penalty for the distance between the centers.": _compute_iou_loss,
        "That is the GIoU loss. DIoU penalizes a distance, not an empty area.": generalized_box_iou_loss,
        "Square both the distance and the diagonal.": lambda boxes, targets: (
            _compute_iou_loss(boxes, targets)
            + _compute_relative_distance(boxes, targets, compute_enclosing_boxes(boxes, targets))
        ),
        "Divide by the diagonal of the enclosing box, not of the target box.": lambda boxes, targets: (
            _compute_iou_loss(boxes, targets) + _compute_relative_distance(boxes, targets, targets) ** 2
        ),
    },
    trial=lambda function: function(*torch.from_numpy(100 * _create_random_boxes()[:40]).float().split(20)),
)
def diou_loss(predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """The (K,) distance-IoU losses of (K, 4) pairs of boxes."""
    return distance_box_iou_loss(predicted_boxes, target_boxes)


@exercise(
    "Draw many rows of five standard normal numbers, and average the maximum of each row.",
    {"Each setting has a mean of 0, but the best is selected after the noise is added.": 0},
    within=0.07,
)
def best_of_five() -> float:
    """The expected maximum of five standard normal variables."""
    return stats.norm.expect(lambda score: 5 * score * stats.norm.cdf(score) ** 4)


@exercise(
    "Compute the IoU, and count how many of the thresholds 0.5, 0.55, ..., 0.95 it reaches.",
    {
        "The intersection is 0.9 of a box, but the union has grown to 1.1.": (100, 90),
        "AP is not the IoU. At each of ten thresholds, a detection is a true or a false positive.": (100, 82),
    },
)
def shifted_box_ap() -> tuple[float, float]:
    """AP50 and AP, in percent, of a detection that is shifted by a tenth of its width."""
    scores = compute_average_precision([np.array([[0.0, 0, 50, 50]])], [np.array([[5.0, 0, 55, 50, 1]])])
    return 100 * scores["ap50"], 100 * scores["ap"]


@exercise(
    "A box is small if its area is under 32², and large if it is over 96².",
    {
        BOX_FORMAT_HINT: lambda boxes: _count_by_coco_size(boxes[:, 2:].prod(axis=1) ** 0.5),
        "COCO uses the area, not the longer side.": lambda boxes: _count_by_coco_size(
            _compute_box_sizes(boxes).max(axis=1)
        ),
    },
    within=0,
    trial=lambda function: function(400 * _create_random_boxes()),
)
def size_counts(boxes: np.ndarray) -> np.ndarray:
    """The numbers of small, medium and large boxes among (M, 4) `boxes` in pixels."""
    return _count_by_coco_size(_compute_box_sizes(boxes).prod(axis=1) ** 0.5)


@exercise(
    "apply_temporal_filter(flags, 0.5, 25) yields the alarm's state per frame. Count its rising edges.",
    {
        "That counts the frames in which the alarm is active.": lambda flags: sum(
            apply_temporal_filter(flags, 0.5, 25)
        ),
        "That counts runs of flagged frames. A short run does not trigger the alarm.": _count_rising_edges,
    },
    within=0,
    trial=lambda function: function(np.repeat([False, True] * 4, [40, 3, 40, 50, 40, 5, 40, 30])),
)
def alarm_count(flags: np.ndarray) -> int:
    """The number of times that the alarm is triggered by per-frame `flags` at 25 frames per second."""
    return _count_rising_edges(np.fromiter(apply_temporal_filter(flags, 0.5, 25), bool))


@exercise(
    "ExportWrapper.forward shows the shape of the network's input. Pass that shape to gigaflop.",
    {
        "That is one image. The network also processes its horizontal flip.": lambda network: gigaflop(
            network, (1, 3, IMAGE_SIZE, IMAGE_SIZE)
        )
    },
    trial=lambda function: function(nn.Conv2d(3, 8, 3)),
)
def deployed_gflops(network: nn.Module) -> float:
    """The GFLOP that `network` needs for one frame, with test-time augmentation."""
    return gigaflop(network, (2, 3, IMAGE_SIZE, IMAGE_SIZE))


@exercise(
    "The frame's height is resized to 192 pixels, and the finest stride is 8 of them.",
    {
        "That is the height after the frame has been resized.": 8,
        "That is the width. The frame is resized to a square, so its height shrinks less.": 80,
    },
)
def smallest_flame_height() -> float:
    """The height, in the pixels of a 1920×1080 frame, of the shipped detector's finest stride."""
    anchors = MobileDetector().eval()(torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE)).dense.anchors
    return 1080 / IMAGE_SIZE * anchors.strides.min().item()
