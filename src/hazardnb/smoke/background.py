"""The background of a fixed camera, learned from its video, which tells smoke from static look-alikes.

Smoke moves, whereas a grey wall or a hazy valley does not. So a density is kept only where the image has
recently differed from the background. Nothing here imports torch.
"""

import math
from typing import Literal

import cv2
import numpy as np

from hazardnb.physics.camera import convert_to_float
from hazardnb.smoke.labeller import apply_band_pass, convert_to_gray
from hazardnb.smoke.structures import DENSITY_THRESHOLD, SUPPRESSION_FACTOR

WORKING_SIDE = 160  # pixels on the long side, at which frames are compared
LEARNING_SECONDS = 2.0
ADAPTATION_SECONDS = 600.0  # the background's time constant, which follows the daylight
PERSISTENCE_SECONDS = 1.0  # the time constant of a change, so that a passing object does not count
MIN_CHANGE = 0.03  # intensity in 0..1
CHANGE_RADIUS = 2  # pixels at the working size within which a change counts
MIN_TEXTURE_CORRELATION = 0.5  # below it, the camera has moved or the whole view has changed

BackgroundStatus = Literal["learning", "used", "unusable"]


class BackgroundFilter:
    """Scales down the density of regions that do not change, in the consecutive frames of one video."""

    def __init__(self) -> None:
        self._background = np.empty((0, 0), np.float32)
        self._persistence = np.empty((0, 0), np.float32)
        self._age_seconds = 0.0
        self._frame_count = 0
        self._was_lost = False

    def filter_density(
        self, frame: np.ndarray, density: np.ndarray, elapsed: float
    ) -> tuple[np.ndarray, BackgroundStatus]:
        """Process the next frame.

        Args:
            frame: (H, W, 3) uint8 RGB.
            density: The model's (H, W) float32 density for this frame alone.
            elapsed: The seconds since the previous frame.

        Returns:
            The filtered density, and "used". Otherwise `density` itself: with "learning" during the first
            `LEARNING_SECONDS`, and with "unusable" until the view has been stable for that long again.
        """
        scale = WORKING_SIDE / max(density.shape)
        size = [max(1, round(scale * length)) for length in density.shape[::-1]]
        image = convert_to_gray(convert_to_float(cv2.resize(frame, size, interpolation=cv2.INTER_AREA)))
        if self._background.shape != image.shape or not _show_same_view(image, self._background):
            self._was_lost = self._frame_count > 0
            self._background = image
            self._persistence = np.zeros_like(image)
            self._age_seconds = 0.0
            self._frame_count = 1
            return density, "unusable" if self._was_lost else "learning"

        self._age_seconds += elapsed
        self._frame_count += 1
        exposure_gain = np.median((image[::2, ::2] + 0.01) / (self._background[::2, ::2] + 0.01))
        has_changed = cv2.blur(np.abs(image / exposure_gain - self._background), (3, 3)) > MIN_CHANGE
        self._persistence += _compute_update_rate(elapsed, PERSISTENCE_SECONDS) * (
            has_changed - self._persistence
        )
        if self._age_seconds < LEARNING_SECONDS:
            self._background += (image - self._background) / self._frame_count
            return density, "unusable" if self._was_lost else "learning"

        kernel_size = (2 * CHANGE_RADIUS + 1, 2 * CHANGE_RADIUS + 1)
        is_moving = cv2.dilate((self._persistence > 0.5).astype(np.float32), np.ones(kernel_size, np.uint8))
        # Smoke is kept out of the background, so that a steady plume is not absorbed.
        has_smoke = cv2.resize(density, size, interpolation=cv2.INTER_AREA) * is_moving > DENSITY_THRESHOLD
        self._background += (
            _compute_update_rate(elapsed, ADAPTATION_SECONDS) * ~has_smoke * (image - self._background)
        )
        factor = SUPPRESSION_FACTOR + (1 - SUPPRESSION_FACTOR) * cv2.blur(is_moving, (5, 5))
        return density * cv2.resize(np.minimum(factor, 1), density.shape[::-1]), "used"


def _compute_update_rate(elapsed: float, time_constant: float) -> np.float32:
    """Return the weight of a new value in an exponential moving average. Both arguments are in seconds."""
    return np.float32(1 - math.exp(-elapsed / time_constant))


def _show_same_view(image: np.ndarray, background: np.ndarray) -> bool:
    """Return whether the textures of two (H, W) gray images are correlated, or both have none."""
    texture, background_texture = apply_band_pass(image), apply_band_pass(background)
    noise_floor = 1e-7  # the variance of a texture far below one gray level
    covariance = (texture * background_texture).mean() + noise_floor
    variances = ((texture**2).mean() + noise_floor) * ((background_texture**2).mean() + noise_floor)
    return bool(covariance > MIN_TEXTURE_CORRELATION * math.sqrt(variances))
