"""Box-supervised segmentation: masks derived from bounding boxes, and the scoring of masks against boxes.

A box is (x0, y0, x1, y1) in pixels. Masks that are derived from boxes are model-labelled. They serve as
training targets only, and predictions are scored against the boxes themselves.
"""

import string
from collections.abc import Sequence

import cv2
import numpy as np

from hazardnb.segmentation.marked import IGNORE_ID, ImageShape

Rectangle = tuple[int, int, int, int]
ELLIPSE_SCALE = 0.7  # The axes of a pseudo-mask's ellipse, as a fraction of the sides of its box.
BOX_COLOR = (60, 150, 255)
TEXT_COLORS = ((255, 255, 90), (255, 255, 0), (255, 255, 255), (90, 255, 90), (255, 70, 70))
MIN_INSIDE_FRACTION = 0.5  # Of a region's pixels, so a matching region has at most twice the box's area.
MIN_EXTENT_FRACTION = 0.25  # Of a box's width or of its height, so that a speck does not match.


def create_pseudo_mask(boxes: np.ndarray, shape: ImageShape) -> np.ndarray:
    """Return an instance map (H, W) whose foreground is an ellipse at the center of each of `boxes` (n, 4).

    The rest of a box may be object or background, so it is an ignore region. Pixels outside all boxes are
    background. Ids count from 1, in the order of `boxes`.
    """
    instance_map = np.zeros(shape, np.int32)
    y = np.arange(shape[0])[:, None] + 0.5
    x = np.arange(shape[1]) + 0.5
    for instance_id, (left, top, right, bottom) in enumerate(boxes, start=1):
        # Both offsets run from -1 to 1 across the box.
        x_offset = (2 * x - left - right) / (right - left)
        y_offset = (2 * y - top - bottom) / (bottom - top)
        is_in_box = (np.abs(x_offset) <= 1) & (np.abs(y_offset) <= 1)
        instance_map[is_in_box & (instance_map == 0)] = IGNORE_ID
        instance_map[x_offset**2 + y_offset**2 <= ELLIPSE_SCALE**2] = instance_id
    return instance_map


def erase_rectangles(image: np.ndarray, rectangles: Sequence[Rectangle]) -> np.ndarray:
    """Return a copy of `image` (H, W, ...) that is zero inside `rectangles`, whatever they contained."""
    erased_image = np.array(image)
    for left, top, right, bottom in rectangles:
        erased_image[top:bottom, left:right] = 0
    return erased_image


def draw_random_text(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of the RGB `image` (H, W, 3) with three lines of random characters at random positions.

    A network that has only seen images without text takes a camera's burnt-in text for objects.
    """
    image = np.array(image)
    height, width = image.shape[:2]
    for _ in range(3):
        origin = (int(rng.integers(-width // 4, 3 * width // 4)), int(rng.integers(height)))
        color = TEXT_COLORS[min(rng.geometric(0.4), len(TEXT_COLORS)) - 1]
        scale = rng.uniform(0.35, 1)
        thickness = int(rng.integers(1, 3))
        # Overprinted lines resemble a script with more strokes, such as Chinese.
        for _ in range(rng.integers(1, 3)):
            text = "".join(rng.choice(list(string.digits + string.ascii_uppercase + "#%&+-:="), 12))
            cv2.putText(image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, color, thickness, cv2.LINE_AA)
    return image


def draw_boxes(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return a copy of the RGB `image` (H, W, 3) with the outlines of `boxes` (n, 4)."""
    image = np.array(image)
    for left, top, right, bottom in boxes.round().astype(int).tolist():
        cv2.rectangle(image, (left, top), (right - 1, bottom - 1), BOX_COLOR)
    return image


def match_regions_to_boxes(
    prediction: np.ndarray, boxes: np.ndarray, min_area: float
) -> tuple[np.ndarray, int]:
    """Match the connected components of a mask one-to-one with ground-truth boxes.

    A region can match a box if at least half of its pixels lie inside the box, and if it spans a quarter of
    the box's width or height. Of such pairs, those with the most pixels in common are matched first.

    Args:
        prediction: The Boolean mask (H, W).
        boxes: (n, 4).
        min_area: A region with fewer pixels neither matches nor counts as false.

    Returns:
        Whether each box was found (n,), and the number of regions that match no box.
    """
    label_count, region_map, region_stats, _ = cv2.connectedComponentsWithStats(prediction.astype(np.uint8))
    _, _, widths, heights, areas = region_stats.T
    is_unmatched = areas >= min_area
    is_unmatched[0] = False  # Label 0 is the background.

    candidates = []
    for box_index, (left, top, right, bottom) in enumerate(boxes.round().astype(int).clip(0)):
        inside_areas = np.bincount(region_map[top:bottom, left:right].ravel(), minlength=label_count)
        is_inside = inside_areas >= MIN_INSIDE_FRACTION * areas
        is_wide = widths >= MIN_EXTENT_FRACTION * (right - left)
        is_tall = heights >= MIN_EXTENT_FRACTION * (bottom - top)
        for region_id in np.flatnonzero(is_unmatched & is_inside & (is_wide | is_tall)):
            candidates.append((inside_areas[region_id], box_index, region_id))

    is_found = np.zeros(len(boxes), bool)
    for _, box_index, region_id in sorted(candidates, reverse=True):
        if is_unmatched[region_id] and not is_found[box_index]:
            is_found[box_index] = True
            is_unmatched[region_id] = False
    return is_found, int(is_unmatched.sum())
