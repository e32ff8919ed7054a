"""Training frames of the presence gate: augmented views of clips and photos, with a label for each cell."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from hazardnb.data.frames import read_picture
from hazardnb.physics.camera import add_glare, convert_to_float, convert_to_uint8
from hazardnb.smoke.labeller import Labeller
from hazardnb.smoke.photos import Photo
from hazardnb.smoke.simulator import add_sensor_artifacts, composite_smoke, sample_plume
from hazardnb.smoke.structures import DENSITY_THRESHOLD, PATCH_SIZE, Clip, rasterize_boxes

GATE_GRID_SHAPE = (10, 14)  # rows and columns
SMOKE, NO_SMOKE, UNKNOWN = 1, 0, -1
MIN_SMOKE_COVERAGE = 0.3  # of a cell, for the label SMOKE
FRAME_SIDES = (256, 320, 480, 640)  # the long side of a view, in pixels
PHOTO_SIDE_PROBABILITIES = (0.4, 0.45, 0.1, 0.05)
CLIP_SIDE_PROBABILITIES = (0, 0.4, 0.3, 0.3)
REAL_SMOKE_WEIGHT = 3


class View(NamedTuple):
    """One training frame.

    Attributes:
        frame: (H, W, 3) uint8 RGB.
        labels: `SMOKE`, `NO_SMOKE` or `UNKNOWN` for each cell, as int8 of the shape `GATE_GRID_SHAPE`.
        weight: The factor of its loss.
    """

    frame: np.ndarray
    labels: np.ndarray
    weight: float = 1


def compute_cell_labels(smoke_mask: np.ndarray, unknown_mask: np.ndarray) -> np.ndarray:
    """Reduce two (H, W) Boolean masks to cell labels. However small the smoke, one cell is `SMOKE`."""
    smoke_coverage, unknown_coverage = (
        cv2.resize(mask.astype(np.float32), GATE_GRID_SHAPE[::-1], interpolation=cv2.INTER_AREA)
        for mask in (smoke_mask, smoke_mask | unknown_mask)
    )
    labels = np.where(unknown_coverage > 0, UNKNOWN, NO_SMOKE).astype(np.int8)
    if smoke_mask.any():
        labels[smoke_coverage >= min(MIN_SMOKE_COVERAGE, smoke_coverage.max())] = SMOKE
    return labels


def _sample_window(rng: np.random.Generator, smoke_mask: np.ndarray, min_scale: float) -> tuple[slice, slice]:
    """Return a window with sides of at least `min_scale` of the image's, around smoke if there is any."""
    shape = np.array(smoke_mask.shape)
    sides = np.clip(rng.uniform(min_scale, 1.15) * np.exp(rng.uniform(-0.12, 0.12, 2)), 0, 1) * shape
    center = rng.random(2) * shape
    if smoke_mask.any():
        center = np.array(np.unravel_index(rng.choice(np.flatnonzero(smoke_mask)), smoke_mask.shape))
    top, left = np.clip(center - sides * rng.uniform(0.2, 0.8, 2), 0, shape - sides).astype(int)
    return np.s_[top : top + int(sides[0]), left : left + int(sides[1])]


def _augment_frame(frame: np.ndarray, rng: np.random.Generator, side: int) -> np.ndarray:
    """Resize `frame` to a long side of `side` pixels, and vary its colors, sharpness and glare."""
    scale = side / max(frame.shape)
    size = [max(64, round(scale * length)) for length in frame.shape[1::-1]]
    frame = cv2.resize(frame, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    if rng.random() < 0.3:
        return frame
    saturation = rng.uniform(0.5, 1.3) if rng.random() < 0.85 else 0
    gains = np.exp(rng.uniform(-0.25, 0.25) + rng.uniform(-0.07, 0.07, (3, 1)))
    frame = cv2.transform(frame, gains * (saturation * np.eye(3) + (1 - saturation) / 3))
    frame = cv2.LUT(frame, convert_to_uint8(np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.35, 0.35))))
    if rng.random() < 0.15:
        frame = cv2.GaussianBlur(frame, (0, 0), rng.uniform(0.6, 1.5))
    return convert_to_uint8(add_glare(convert_to_float(frame), rng)) if rng.random() < 0.05 else frame


def _sample_view(
    image: np.ndarray,
    smoke_mask: np.ndarray,
    unknown_mask: np.ndarray,
    rng: np.random.Generator,
    side_probabilities: tuple[float, ...],
    add_plume: bool = False,
) -> View:
    """Crop, flip and augment an image with its (H, W) masks. If `add_plume`, composite smoke over it."""
    window = _sample_window(rng, smoke_mask, min_scale=0.45)
    frame, smoke_mask, unknown_mask = image[window], smoke_mask[window], unknown_mask[window]
    frame = _augment_frame(frame, rng, rng.choice(FRAME_SIDES, p=side_probabilities))
    if add_plume:
        short_side = min(frame.shape[:2])
        plume = sample_plume(rng, short_side, length=short_side * np.exp(rng.uniform(-1, 0.4)))
        frame, density = composite_smoke(frame, plume, rng)
        smoke_mask, unknown_mask = density > DENSITY_THRESHOLD, density > 0.02
    elif rng.random() < 0.25:  # Otherwise the artifacts would identify the composites.
        frame = add_sensor_artifacts(convert_to_float(frame), rng)
    labels = compute_cell_labels(smoke_mask, unknown_mask)
    return View(frame[:, ::-1], labels[:, ::-1]) if rng.random() < 0.5 else View(frame, labels)


def iterate_photo_views(photo: Photo, rng: np.random.Generator) -> Iterator[View]:
    """Yield one view of a photo with smoke. Of one without, yield two or three, the third with a plume.

    With the same scene on both sides of the label, the gate cannot tell the label from the scene.
    """
    image = read_picture(photo.path)
    smoke_mask = rasterize_boxes(photo.smoke_boxes, image.shape[:2])
    # The boxes of these photos are loose and incomplete, so the rest of a photo with smoke is unknown.
    unknown_mask = np.full(smoke_mask.shape, photo.has_smoke)
    yield _sample_view(image, smoke_mask, unknown_mask, rng, PHOTO_SIDE_PROBABILITIES)
    if not photo.has_smoke:
        yield _sample_view(image, smoke_mask, unknown_mask, rng, PHOTO_SIDE_PROBABILITIES)
        if rng.random() < 0.6:
            yield _sample_view(image, smoke_mask, unknown_mask, rng, PHOTO_SIDE_PROBABILITIES, add_plume=True)


def iterate_smoke_frames(
    clip: Clip, frame_count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield up to `frame_count` random frames of the clip's own smoke, with replacement only if necessary.

    In a clip without annotations the labeller locates the smoke, and a frame without any is left out.

    Yields:
        The frame, the (H, W) mask of its smoke, and the mask of the pixels that may or may not be smoke.
    """
    if not clip.smoke_indices:
        return
    labeller = None if clip.is_annotated else Labeller(clip.background_frames)
    for index in np.resize(rng.permutation(clip.smoke_indices), frame_count):
        frame = clip.frames[index]
        if labeller is None:
            smoke_mask = rasterize_boxes(clip.boxes[index], clip.shape)
            # Smoke extends beyond its box, by a distance that grows with the frame.
            unknown_mask = rasterize_boxes(clip.boxes[index], clip.shape, margin=max(clip.shape) // 8)
            unknown_mask |= rasterize_boxes(clip.ignore_boxes.get(index), clip.shape)
        else:
            smoke_mask = (
                cv2.blur(np.nan_to_num(labeller(frame)), (PATCH_SIZE, PATCH_SIZE)) > DENSITY_THRESHOLD
            )
            unknown_mask = np.ones(clip.shape, bool)
        if smoke_mask.any():
            yield frame, smoke_mask, unknown_mask


def iterate_clip_views(clip: Clip, view_count: int) -> Iterator[View]:
    """Yield about `view_count` views: 40% of the clip's own smoke, 40% smoke-free, 20% with a plume added."""
    rng = clip.create_rng()
    # Real smoke on a fixed camera is the scarcest kind of view, and the closest to the model's purpose.
    weight = REAL_SMOKE_WEIGHT if clip.density is None else 1
    for frame, smoke_mask, unknown_mask in iterate_smoke_frames(clip, round(0.4 * view_count), rng):
        yield _sample_view(frame, smoke_mask, unknown_mask, rng, CLIP_SIDE_PROBABILITIES)._replace(
            weight=weight
        )
    empty_mask = np.zeros(clip.shape, bool)
    for view_index in range(round(0.6 * view_count)):
        frame = clip.frames[rng.integers(clip.smoke_free_frame_count)]
        add_plume = view_index % 3 == 2
        yield _sample_view(frame, empty_mask, empty_mask, rng, CLIP_SIDE_PROBABILITIES, add_plume)
