"""Measuring how much the text that is burnt into a belt's frames reveals about their labels."""

import cv2
import numpy as np

from hazardnb.data.frames import read_picture
from hazardnb.segmentation.marked import Collection

CAPTION_COLOR = (255, 255, 90)
ALARM_RECTANGLE = (0, 36, 136, 68)  # Where a frame of `coal-belt` names the alarm, as x0, y0, x1, y1.
LabelledImages = tuple[np.ndarray, np.ndarray]  # uint8 RGB images (N, H, W, 3), and Boolean labels (N,).


def draw_caption(image: np.ndarray, text: str) -> np.ndarray:
    """Return a copy of the RGB `image` (H, W, 3) with `text` inside ALARM_RECTANGLE."""
    left, _, _, bottom = ALARM_RECTANGLE
    origin = (left + 10, bottom - 10)
    return cv2.putText(np.array(image), text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.6, CAPTION_COLOR, 2)


def classify_by_caption(train_images: np.ndarray, train_labels: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Give each image the majority label of the training images with the closest caption.

    A caption is the set of yellow pixels in ALARM_RECTANGLE, so the belt is never seen.
    """
    left, top, right, bottom = ALARM_RECTANGLE
    crops = np.concatenate([part[:, top:bottom, left:right] for part in (train_images, images)])
    is_yellow = crops[..., 1].astype(int) - crops[..., 2] > 100
    train_captions, captions = np.split(is_yellow, [len(train_images)])
    predictions = []
    for caption in captions:
        distances = (train_captions != caption).sum(axis=(1, 2))
        predictions.append(train_labels[distances == distances.min()].mean() > 0.5)
    return np.array(predictions)


def read_original_frames(dataset: Collection, *splits: str) -> LabelledImages:
    """Return the frames of `splits` with their text, and whether each has a labelled object."""
    entries = [entry for entry in dataset.entries if entry.split in splits and entry.image_path]
    images = [read_picture(entry.image_path) for entry in entries if entry.image_path]
    return np.array(images), np.array([len(entry.read().kinds) > 0 for entry in entries])
