"""The temporal filter that turns per-frame detection scores into a fire alarm."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hazardnb.deploy.alarm import WINDOW_SECONDS, Alarm
from hazardnb.errors import HazardError

__all__ = ["Alarm", "apply_temporal_filter", "compute_frame_score", "select_score_threshold"]


def compute_frame_score(detections: np.ndarray) -> float:
    """Return the highest score of (K, 5) detections with rows x0, y0, x1, y1, score, or 0 if K is 0."""
    return float(detections[:, 4].max(initial=0))


def select_score_threshold(positive_scores: Sequence[float], negative_scores: Sequence[float]) -> float:
    """Return the midpoint of the fire-free frames' 99th and the fire frames' 25th score percentile."""
    return float(np.percentile(negative_scores, 99) + np.percentile(positive_scores, 25)) / 2


def apply_temporal_filter(
    scores: Iterable[float], threshold: float, frame_rate: float, window_seconds: float = WINDOW_SECONDS
) -> Iterator[bool]:
    """Yield the alarm state for each frame of a video with a constant frame rate.

    Args:
        scores: Each frame's highest detection score.
        threshold: A frame is flagged if its score exceeds this.
        frame_rate: Frames per second.
        window_seconds: The length of the alarm's window.
    """
    if not frame_rate > 0:
        raise HazardError(f"frame_rate must be a positive number of frames per second, not {frame_rate}.")
    alarm = Alarm(window_seconds)
    for score in scores:
        yield alarm.step(bool(score > threshold), 1 / frame_rate)
