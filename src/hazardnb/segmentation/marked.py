"""Segmentation samples and datasets, and their conversion to and from arrays."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from scipy import ndimage

from hazardnb.data.labelme import IGNORE_LABEL
from hazardnb.data.samples import Samples, count_samples

DISTRACTOR_ID = -1  # An annotated object that is not foreground. It trains and scores as background.
IGNORE_ID = -2  # Neither foreground nor background: excluded from the loss and from the metrics.
MAX_INSTANCES = 32  # In a sample's arrays. Further instances are merged into the last one.
CONTACT_DISTANCE = 3  # Instances within this many pixels of each other count as touching.
ImageShape = tuple[int, int]  # Height and width in pixels.


@dataclass(frozen=True)
class Marked:
    """One segmentation sample: an image and its ground truth.

    Attributes:
        picture: The RGB image (H, W, 3), uint8.
        objects: The instance map (H, W) of integers: 0 for background, DISTRACTOR_ID, IGNORE_ID, or the id
            of a foreground instance, counted from 1.
        kinds: The class name of each foreground instance.
        stacked: For each foreground instance, whether another object occludes or touches it.
        boxes: If the annotation consists of bounding boxes, that of each foreground instance (n, 4), as
            x0, y0, x1, y1. `objects` is then model-labelled, and only the boxes are used for scoring.
    """

    picture: np.ndarray
    objects: np.ndarray
    kinds: Sequence[str] = ()
    stacked: Sequence[bool] = ()
    boxes: np.ndarray | None = None

    @property
    def mask(self) -> np.ndarray:
        """The Boolean foreground mask (H, W)."""
        return self.objects > 0

    @property
    def ignore_mask(self) -> np.ndarray:
        """The Boolean mask (H, W) of the pixels that are neither foreground nor background."""
        return self.objects == IGNORE_ID

    @classmethod
    def from_instances(
        cls,
        image: np.ndarray,
        instance_map: np.ndarray,
        labels: Sequence[str],
        foreground_labels: Container[str],
    ) -> Self:
        """Create a sample from an annotation with several classes.

        Args:
            image: The RGB image (H, W, 3), uint8.
            instance_map: 0 for background, or the id of an annotated instance, counted from 1 (H, W).
            labels: The label of each instance. IGNORE_LABEL denotes an ignore region.
            foreground_labels: Instances with these labels are foreground, and the others are distractors.
        """
        new_ids = [0]
        foreground_ids = []
        for instance_id, label in enumerate(labels, start=1):
            if label == IGNORE_LABEL:
                new_ids.append(IGNORE_ID)
            elif label in foreground_labels:
                foreground_ids.append(instance_id)
                new_ids.append(len(foreground_ids))
            else:
                new_ids.append(DISTRACTOR_ID)
        objects = np.array(new_ids, np.int32)[instance_map]

        object_map = np.where(objects == IGNORE_ID, 0, instance_map)
        bounding_slices = ndimage.find_objects(object_map, len(labels))
        class_names = [labels[instance_id - 1] for instance_id in foreground_ids]
        is_occluded = [
            _touches_other_instance(object_map, instance_id, bounding_slices[instance_id - 1])
            for instance_id in foreground_ids
        ]
        return cls(image, objects, class_names, is_occluded)

    def resize(self, shape: ImageShape) -> Self:
        """Return the sample at another size. The instance map is resampled by nearest neighbor."""
        instance_map = cv2.resize(
            self.objects.astype(np.float32), shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT
        )
        scale = np.tile(np.divide(shape, self.objects.shape)[::-1], 2)
        return replace(
            self,
            picture=resize_image(self.picture, shape),
            objects=instance_map.astype(np.int32),
            boxes=None if self.boxes is None else self.boxes * scale,
        )


@dataclass(frozen=True)
class SampleEntry:
    """A sample of a dataset, before it is decoded.

    Attributes:
        name: Identifies the sample in messages, such as a relative path.
        group: The camera, day or scene that it belongs to.
        split: "train", "val" or "test".
        read: Decodes or simulates the sample.
        image_path: The file that contains its image, if any.
        image_hash: `hash_image` of its image, if that was computed to split a user's directory.
    """

    name: str
    group: str
    split: str
    read: Callable[[], Marked]
    image_path: Path | None = None
    image_hash: str | None = None


@dataclass(frozen=True)
class Collection:
    """A segmentation dataset whose samples are decoded on demand.

    Attributes:
        entries: The samples of all splits.
        split_method: How the splits were assigned, as a phrase such as "by subdirectory".
        cache_key: A hash that changes when the contents do, or None if there is none.
        foreground: The labels that are foreground.
        background: The labels that are annotated but are not foreground.
        problems: (file name, what was done about it) for each input that was skipped or interpreted.
        errors: A message for each reason why the dataset cannot be used. Only `check` tolerates them.
    """

    entries: list[SampleEntry]
    split_method: str
    cache_key: str | None
    foreground: Sequence[str] = ()
    background: Sequence[str] = ()
    problems: list[tuple[str, str]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def get_split(self, split: str) -> list[SampleEntry]:
        """Return the entries of the split "train", "val" or "test"."""
        return [entry for entry in self.entries if entry.split == split]


def resize_image(image: np.ndarray, shape: ImageShape) -> np.ndarray:
    """Resize `image` (H, W, C) by area averaging if it shrinks, and bilinearly otherwise."""
    interpolation = cv2.INTER_AREA if shape[0] < len(image) else cv2.INTER_LINEAR
    return cv2.resize(image, shape[::-1], interpolation=interpolation)


def compute_scaled_shape(shape: ImageShape, pixel_count: float) -> ImageShape:
    """Scale `shape` to about `pixel_count` pixels. Both sides are multiples of 16, and at least 32."""
    scale = (pixel_count / np.prod(shape)) ** 0.5
    height, width = 16 * np.maximum(2, np.round(np.array(shape) * scale / 16))
    return int(height), int(width)


def convert_to_arrays(sample: Marked, group: str) -> Samples:
    """Convert a sample to one row of arrays, with the per-instance columns padded to MAX_INSTANCES."""
    class_names = np.zeros((1, MAX_INSTANCES), "U24")
    class_names[0, : len(sample.kinds)] = sample.kinds[:MAX_INSTANCES]
    is_occluded = np.zeros((1, MAX_INSTANCES), bool)
    is_occluded[0, : len(sample.kinds)] = sample.stacked[:MAX_INSTANCES]
    columns = {
        "image": sample.picture[None],
        "instance_map": np.minimum(sample.objects, MAX_INSTANCES).astype(np.int8)[None],
        "group": np.array([group], "U80"),
        "class_names": class_names,
        "is_occluded": is_occluded,
    }
    if sample.boxes is not None:
        columns["boxes"] = np.zeros((1, MAX_INSTANCES, 4), np.float32)
        columns["boxes"][0, : len(sample.boxes)] = sample.boxes[:MAX_INSTANCES]
    return columns


def iterate_samples(samples: Samples) -> Iterator[Marked]:
    """Yield each row of the arrays that `convert_to_arrays` creates as a sample."""
    column_names = ("image", "instance_map", "class_names", "is_occluded")
    for index in range(count_samples(samples)):
        sample = Marked(*(samples[name][index] for name in column_names))
        if "boxes" in samples:
            sample = replace(sample, boxes=samples["boxes"][index, : np.count_nonzero(sample.kinds)])
        yield sample


def _touches_other_instance(
    instance_map: np.ndarray, instance_id: int, bounding_slices: tuple[slice, slice] | None
) -> bool:
    if bounding_slices is None:  # Other instances cover it completely.
        return False
    padded_slices = tuple(
        slice(max(0, axis.start - CONTACT_DISTANCE), axis.stop + CONTACT_DISTANCE) for axis in bounding_slices
    )
    crop = instance_map[padded_slices]
    neighborhood = ndimage.binary_dilation(crop == instance_id, iterations=CONTACT_DISTANCE)
    return not np.isin(crop[neighborhood], (0, instance_id)).all()
