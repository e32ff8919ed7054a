"""Single photos with and without smoke, from the public datasets of other scenes than wildfire cameras."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hazardnb.data.box_labels import read_yolo, select_boxes
from hazardnb.data.datasets import get_public_dataset
from hazardnb.data.frames import read_image_size

NEGATIVE_DATASET_NAME = "hard-negatives"
SMOKE_DATASET_NAME = "fire-photos"
PHOTO_DATASET_NAMES = (NEGATIVE_DATASET_NAME, SMOKE_DATASET_NAME)
CLASS_NAMES = {0: "fire", 1: "other", 2: "smoke"}


@dataclass(frozen=True)
class Photo:
    """An image file and its (n, 4) integer bounding boxes of smoke. A photo without boxes has no smoke."""

    path: Path
    smoke_boxes: np.ndarray

    @property
    def has_smoke(self) -> bool:
        """Whether the photo has a smoke box."""
        return len(self.smoke_boxes) > 0


def list_photos(dataset_name: str, split: str) -> list[Photo]:
    """Return the photos in one split of a dataset of `PHOTO_DATASET_NAMES`, which must be downloaded.

    Photos with a fire box but no smoke box are left out, because many of them show unlabeled smoke.
    """
    dataset = get_public_dataset(dataset_name)
    directory = dataset.require_downloaded()
    files = [entry.file for entry in dataset.read_manifest() if entry.split == split]
    image_files = [Path(file) for file in files if file.endswith(".jpg")]
    if dataset_name == NEGATIVE_DATASET_NAME:
        return [Photo(directory / file, np.empty((0, 4), np.int64)) for file in image_files]

    photos = []
    for file in image_files:
        label_path = directory.joinpath("labels", *file.parts[1:]).with_suffix(".txt")
        size = read_image_size(directory / file)
        annotation = read_yolo(label_path, CLASS_NAMES, size)
        smoke_boxes = select_boxes(annotation, ["smoke"], size, label_path).boxes.round().astype(np.int64)
        if len(smoke_boxes) or all(label == "other" for label, _ in annotation.boxes):
            photos.append(Photo(directory / file, smoke_boxes))
    return photos
