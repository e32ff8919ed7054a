"""The data structures that the chapter shares: clips, the grid of 40×40 patches, and density bins.

Boxes are (x0, y0, x1, y1) in pixels. A patch is identified by its origin, the top-left pixel (y, x).
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike

BACKGROUND_FRAME_COUNT = 10  # a clip starts with this many smoke-free frames
MIN_FRAME_SIDE = 128  # pixels
MAX_FRAME_SIDE = 800  # pixels; larger frames are downscaled
PATCH_SIZE = 40  # pixels
PATCH_STRIDE = 20  # pixels
DENSITY_BIN_NAMES = ("none", "low", "high", "very high")
DENSITY_BIN_EDGES = (0.2, 0.5, 0.8)
DENSITY_THRESHOLD = DENSITY_BIN_EDGES[0]  # a higher density counts as smoke
SUPPRESSION_FACTOR = 0.19  # scales a rejected density to under the threshold, and preserves the ranking


class FrameArray(Protocol):
    """An (N, H, W, 3) uint8 RGB array, or an `ImageSequence`.

    An integer index returns one frame, and a list of indices returns a `FrameArray`.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[np.ndarray]: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class ImageSequence:
    """Image files that are indexed like an (N, H, W, 3) array, and decoded on access.

    Args:
        paths: The file of each frame.
        load_frame: Decodes one file to an (H, W, 3) uint8 frame of the clip's size.
    """

    def __init__(self, paths: Sequence[Path], load_frame: Callable[[Path], np.ndarray]) -> None:
        self.paths = paths
        self.load_frame = load_frame
        self.shape = (len(paths), *load_frame(paths[0]).shape)

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.load_frame, self.paths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list):
            return ImageSequence([self.paths[position] for position in index], self.load_frame)
        return self.load_frame(self.paths[index])


@dataclass(frozen=True)
class Clip:
    """A sequence of frames from one fixed camera, real or simulated.

    Attributes:
        name: Name of the video or frame directory.
        camera: Name of the camera, which is the group for splitting.
        split: "train", "val" or "test".
        frames: (N, H, W, 3) uint8 RGB.
        smoke_free_frame_count: Number of leading frames that are known to have no smoke.
        boxes: Frame index to (n, 4) integer bounding boxes of smoke.
        density: (N, H, W) ground-truth density, 1 - t. Only simulated clips have it.
        duplicated_frame_count: Number of leading frames that are copies of a background image, or that
            belong to an earlier block of the same clip.
        ignore_boxes: Frame index to (n, 4) integer boxes that are neither smoke nor background.
    """

    name: str
    camera: str
    split: str
    frames: FrameArray
    smoke_free_frame_count: int
    boxes: dict[int, np.ndarray]
    density: np.ndarray | None = None
    duplicated_frame_count: int = 0
    ignore_boxes: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        """Frame height and width in pixels."""
        return self.frames.shape[1], self.frames.shape[2]

    @property
    def is_annotated(self) -> bool:
        """Whether any frame has a bounding box or an ignore region."""
        return bool(self.boxes or self.ignore_boxes)

    @property
    def background_frames(self) -> np.ndarray:
        """The (10, H, W, 3) leading frames from which the background is estimated."""
        return np.stack([self.frames[index] for index in range(BACKGROUND_FRAME_COUNT)])

    @property
    def smoke_free_indices(self) -> range:
        """Indices of the smoke-free frames. Background frames are included only if there are no others."""
        if self.smoke_free_frame_count > BACKGROUND_FRAME_COUNT:
            return range(BACKGROUND_FRAME_COUNT, self.smoke_free_frame_count)
        return range(self.smoke_free_frame_count)

    @property
    def smoke_indices(self) -> list[int]:
        """Indices of the frames with a box or, without annotations, of all after the smoke-free ones."""
        if self.is_annotated:
            return list(self.boxes)
        return list(range(self.smoke_free_frame_count, len(self.frames)))

    def create_rng(self) -> np.random.Generator:
        """Return a generator seeded by `name`, so that a clip's samples do not depend on other clips."""
        return np.random.default_rng(zlib.crc32(self.name.encode()))

    def slice_by_fraction(self, start: float, stop: float) -> Self:
        """Return the background frames, then one block each of the smoke-free and the smoke frames.

        Args:
            start: Start of both blocks, as a fraction in 0..1.
            stop: End of both blocks, as a fraction in 0..1.
        """

        def slice_indices(indices: range | list[int]) -> list[int]:
            return list(indices[round(start * len(indices)) : round(stop * len(indices))])

        smoke_free_indices = slice_indices(range(BACKGROUND_FRAME_COUNT, self.smoke_free_frame_count))
        kept_indices = [
            *range(BACKGROUND_FRAME_COUNT),
            *smoke_free_indices,
            *slice_indices(self.smoke_indices),
        ]

        def reindex_boxes(boxes: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
            return {new: boxes[old] for new, old in enumerate(kept_indices) if old in boxes}

        return replace(
            self,
            frames=self.frames[kept_indices],
            smoke_free_frame_count=BACKGROUND_FRAME_COUNT + len(smoke_free_indices),
            boxes=reindex_boxes(self.boxes),
            ignore_boxes=reindex_boxes(self.ignore_boxes),
            duplicated_frame_count=BACKGROUND_FRAME_COUNT if start > 0 else self.duplicated_frame_count,
        )


def get_density_bin(density: ArrayLike) -> np.ndarray:
    """Return indices into `DENSITY_BIN_NAMES`. A density on an edge belongs to the higher bin."""
    return np.digitize(np.asarray(density), DENSITY_BIN_EDGES)


def rasterize_boxes(boxes: np.ndarray | None, shape: tuple[int, ...], margin: int = 0) -> np.ndarray:
    """Return a Boolean mask of `shape`, (H, W), of the pixels within `margin` of the (n, 4) integer boxes."""
    mask = np.zeros(shape, bool)
    for x0, y0, x1, y1 in [] if boxes is None else boxes:
        mask[max(0, y0 - margin) : y1 + margin, max(0, x0 - margin) : x1 + margin] = True
    return mask


def compute_patch_origins(
    box: np.ndarray | tuple[int, int, int, int], stride: int = PATCH_STRIDE
) -> np.ndarray:
    """Return the (n, 2) origins of a grid of patches that is centered in `box` and lies inside it."""
    x0, y0, x1, y1 = box
    top = y0 + (y1 - y0 - PATCH_SIZE) % stride // 2
    left = x0 + (x1 - x0 - PATCH_SIZE) % stride // 2
    ys = np.arange(top, y1 - PATCH_SIZE + 1, stride)
    xs = np.arange(left, x1 - PATCH_SIZE + 1, stride)
    return np.stack(np.meshgrid(ys, xs, indexing="ij"), axis=-1).reshape(-1, 2)


def compute_frame_patch_origins(shape: tuple[int, int], stride: int = PATCH_STRIDE) -> np.ndarray:
    """Return the (n, 2) origins of a grid of patches over a frame of `shape` (height, width)."""
    height, width = shape
    return compute_patch_origins((0, 0, width, height), stride)


def compute_box_patch_origins(
    boxes: np.ndarray, shape: tuple[int, int], stride: int = PATCH_STRIDE
) -> np.ndarray:
    """Return the (n, 2) origins of the patches inside the (k, 4) `boxes`, clipped to a frame of `shape`.

    A box with a side under 40 pixels contains no patch.
    """
    height, width = shape
    clipped_boxes = np.clip(boxes, 0, (width, height, width, height))
    return np.concatenate([compute_patch_origins(box, stride) for box in clipped_boxes])


def extract_patches(image: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return the (n, 40, 40, C) patches of an (H, W, C) `image` at the (n, 2) `origins`."""
    windows = np.lib.stride_tricks.sliding_window_view(image, (PATCH_SIZE, PATCH_SIZE), axis=(0, 1))
    return np.moveaxis(windows[origins[:, 0], origins[:, 1]], 1, -1)


def compute_patch_means(values: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return the (n,) means of a finite (H, W) map over the patches at the (n, 2) `origins`."""
    integral = cv2.integral(values.astype(np.float32), sdepth=cv2.CV_64F)
    top, left = origins.T
    bottom = top + PATCH_SIZE
    right = left + PATCH_SIZE
    sums = integral[bottom, right] - integral[top, right] - integral[bottom, left] + integral[top, left]
    return sums / PATCH_SIZE**2
