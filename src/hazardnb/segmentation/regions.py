"""The connected regions of a mask, with the geometry that a robotic sorter needs, and their overlays."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from hazardnb.segmentation.scoring import MIN_REGION_FRACTION

CONTOUR_COLOR = (0, 200, 140)
GRASP_COLOR = (255, 110, 0)


@dataclass(frozen=True)
class Region:
    """One connected component of a mask, in the image's pixels.

    Attributes:
        outline: The vertices [x, y] of its outer contour.
        area_px: Its area.
        angle: The direction of its major axis, in degrees from -90 to 90, clockwise from the x axis.
        pick: Its grasp point (x, y).
    """

    outline: list[list[int]]
    area_px: int
    angle: float
    pick: tuple[int, int]


def compute_grasp_point(region_mask: np.ndarray) -> tuple[int, int]:
    """Choose a point (x, y) well inside a region, given as a uint8 mask (H, W).

    The centroid of a curved region may lie outside it. So of the pixels farthest from the boundary, this is
    the one nearest to the centroid.
    """
    boundary_distances = cv2.distanceTransform(np.pad(region_mask, 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
    rows, columns = np.nonzero(boundary_distances >= 0.8 * boundary_distances.max())
    moments = cv2.moments(region_mask)
    centroid_x = moments["m10"] / moments["m00"]
    centroid_y = moments["m01"] / moments["m00"]
    nearest_index = np.hypot(columns - centroid_x, rows - centroid_y).argmin()
    return int(columns[nearest_index]), int(rows[nearest_index])


def regions_of(mask: np.ndarray, min_area_fraction: float = MIN_REGION_FRACTION) -> list[Region]:
    """Extract the connected components of `mask` (H, W), largest first.

    Args:
        mask: Nonzero where the foreground is.
        min_area_fraction: Components that cover less than this fraction of the image are dropped.
    """
    byte_mask = mask.astype(np.uint8)
    # The statistics cost time for every pixel, so they are computed within the foreground's bounding box.
    crop_left, crop_top, crop_width, crop_height = cv2.boundingRect(byte_mask)
    if not crop_width:
        return []
    # OpenCV numbers the components in blocks of 2×2 pixels, so an even origin keeps their order.
    x_offset = crop_left - crop_left % 2
    y_offset = crop_top - crop_top % 2
    crop = byte_mask[y_offset : crop_top + crop_height, x_offset : crop_left + crop_width]
    _, region_map, region_stats, _ = cv2.connectedComponentsWithStats(crop)
    is_large_enough = region_stats[1:, cv2.CC_STAT_AREA] >= min_area_fraction * mask.size
    regions = []
    for region_id in 1 + np.flatnonzero(is_large_enough):
        left, top, width, height, area = region_stats[region_id].tolist()
        region_mask = (region_map[top : top + height, left : left + width] == region_id).view(np.uint8)
        left += x_offset
        top += y_offset
        contours, _ = cv2.findContours(
            region_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top)
        )
        moments = cv2.moments(region_mask)
        angle = np.degrees(np.arctan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"])) / 2
        grasp_x, grasp_y = compute_grasp_point(region_mask)
        regions.append(
            Region(contours[0][:, 0].tolist(), area, round(float(angle), 1), (left + grasp_x, top + grasp_y))
        )
    return sorted(regions, key=lambda region: -region.area_px)


def draw_contours(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a copy of the RGB `image` (H, W, 3) with the contours of `mask` (H, W)."""
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    thickness = 1 + max(mask.shape) // 400
    return cv2.drawContours(np.array(image), contours, -1, CONTOUR_COLOR, thickness)


def _compute_line_thickness(image: np.ndarray) -> int:
    return 1 + max(image.shape) // 700


def draw_outlines(image: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
    """Return a copy of the RGB `image` (H, W, 3) with each region's outer contour."""
    outlines = [np.array(region.outline) for region in regions]
    thickness = _compute_line_thickness(image)
    return cv2.polylines(np.array(image, order="C"), outlines, True, CONTOUR_COLOR, thickness, cv2.LINE_AA)


def draw_grasp_points(image: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
    """Return a copy of the RGB `image` (H, W, 3) with each region's contour, grasp point and major axis."""
    overlay = draw_outlines(image, regions)
    thickness = _compute_line_thickness(image)
    for region in regions:
        angle = np.radians(region.angle)
        half_axis = 14 * thickness * np.array([np.cos(angle), np.sin(angle)])
        start, end = (region.pick + np.array([-half_axis, half_axis])).astype(int).tolist()
        cv2.line(overlay, start, end, GRASP_COLOR, thickness, cv2.LINE_AA)
        cv2.circle(overlay, region.pick, 3 * thickness, GRASP_COLOR, cv2.FILLED, cv2.LINE_AA)
    return overlay
