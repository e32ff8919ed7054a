"""Checkers of the chapter's exercises. Each decorated function is a reference solution."""

from collections.abc import Callable
from functools import cache, partial
from itertools import count

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from hazardnb.physics.camera import convert_to_float, convert_to_uint8
from hazardnb.physics.scattering import veil
from hazardnb.report.exercises import exercise
from hazardnb.report.plots import trace_output_shapes
from hazardnb.report.timing import gigaflop
from hazardnb.smoke.density_network import DensityNet
from hazardnb.smoke.labeller import Labeller, SlopeEstimator
from hazardnb.smoke.model import build_dccnn, build_shallow_model
from hazardnb.smoke.scoring import compute_patch_metrics
from hazardnb.smoke.simulator import simulate_clip
from hazardnb.smoke.structures import Clip

PredictFunction = Callable[[np.ndarray], np.ndarray]


@cache
def _simulate_hall_clip() -> Clip:
    return simulate_clip(8, smoky=1)


@cache
def _count_patch_gflops() -> float:
    return gigaflop(build_dccnn(1.0), (1, 3, 40, 40))


def _generate_noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape)


def _count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@exercise(
    "What fraction of the light passes the first plume, and what fraction of that passes the second?",
    {
        "Densities do not add: the second plume blocks half of what the first transmits.": 1.0,
        "That is the transmission. The density is one minus the transmission.": 0.25,
    },
)
def combined_density() -> float:
    """The density of two plumes of density 0.5, one behind the other."""
    behind_first_plume = veil(np.zeros((1, 1, 3)), 0.5, 1)
    return float(veil(behind_first_plume, 0.5, 1)[0, 0, 0])


@exercise(
    "What happens to the difference between two pixels? Which method uses the whole frame?",
    {
        "The slope estimator has no exposure correction. It reports any loss of contrast as smoke.": (0, 0),
        "The labeller first divides by a gain that the whole frame shares.": (0.3, 0.3),
        "0.7 is the slope, t. The density is 1 − t.": (0.7, 0),
    },
    within=0.06,
)
def dark_frame_densities() -> list[float]:
    """The median density that `SlopeEstimator` and `Labeller` report for a frame darkened by 30%."""
    clip = _simulate_hall_clip()
    dark_frame = convert_to_uint8(0.7 * convert_to_float(clip.frames[0]))
    estimators = [SlopeEstimator(clip.background_frames), Labeller(clip.background_frames)]
    return [np.nanmedian(estimator(dark_frame)) for estimator in estimators]


@exercise(
    "Given only the image, how does this differ from the previous exercise?",
    {"That is the ground truth. How does the labeller treat a change of the whole frame?": 0.4},
    within=0.05,
)
def full_frame_density() -> float:
    """The median density that `Labeller` reports when dark smoke fills the frame."""
    clip = _simulate_hall_clip()
    frame = convert_to_uint8(veil(convert_to_float(clip.frames[0]), 0.6, 0.15))
    return np.nanmedian(Labeller(clip.background_frames)(frame))


@exercise(
    "The diagram gives the output shape of the last pooling. Each of those values feeds 2,048 units.",
    {
        "The features are not pooled to one pixel: each channel is still 5 × 5.": 384 * 2048,
        "That is the second dense layer. The first has more inputs.": 2048 * 2048,
        "Three poolings have reduced the 40 × 40 pixels by then.": 384 * 40 * 40 * 2048,
    },
)
def dense_weight_count() -> int:
    """The number of weights in the first dense layer of sub-channel 1."""
    with torch.device("meta"):
        return max(weight.numel() for weight in build_shallow_model(1.0).parameters())


@exercise(
    "The convolutions keep the height and width, and each of three poolings halves them.",
    {
        "That is for 40 pixels. None of these layers fixes the size.": (384, 5, 5),
        "A larger image has more pixels, not more channels.": (768, 10, 10),
    },
    within=0,
)
def large_patch_shape() -> tuple[int, ...]:
    """The output shape of the shallow branch for an 80×80 patch."""
    return trace_output_shapes(build_dccnn(1.0), torch.zeros(1, 3, 80, 80), ["shallow"])["shallow"]


def _normalize_features(
    features: Tensor,
    scale: Tensor,
    shift: Tensor,
    dims: tuple[int, ...] = (0, 2, 3),
    correction: int = 0,
    exponent: float = 0.5,
) -> Tensor:
    """Batch normalization with the defaults. Other arguments give the usual mistakes."""
    centered = features - features.mean(dims, keepdim=True)
    variance = features.var(dims, correction=correction, keepdim=True)
    return scale[:, None, None] * centered / (variance + 1e-5) ** exponent + shift[:, None, None]


def _run_batch_norm(solution: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    features = torch.from_numpy(_generate_noise(2, 3, 2, 4)).float()
    return solution(features, torch.tensor([0.5, 1.0, 2.0]), torch.tensor([-1.0, 0.0, 1.0]))


@exercise(
    "Take the statistics over dim=(0, 2, 3) with keepdim=True, and reshape scale and shift to (C, 1, 1).",
    {
        "That normalizes each image by itself (instance normalization). Include the batch axis.": partial(
            _normalize_features, dims=(2, 3)
        ),
        "That mixes the channels of each image (layer normalization). Each channel has its own statistics.": (
            partial(_normalize_features, dims=(1, 2, 3))
        ),
        "That uses one mean and variance for everything. Each channel has its own.": partial(
            _normalize_features, dims=(0, 1, 2, 3)
        ),
        "torch.var divides by n − 1 by default, and BN by n. Pass correction=0.": partial(
            _normalize_features, correction=1
        ),
        "That divides by the variance. Divide by its square root.": partial(_normalize_features, exponent=1),
        "The normalization is right. Now multiply by scale and add shift.": lambda features, scale, shift: (
            _normalize_features(features, torch.ones_like(scale), torch.zeros_like(shift))
        ),
    },
    within=2e-3,
    trial=_run_batch_norm,
)
def batch_norm_output(features: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Batch normalization of (N, C, H, W) features in training mode, with a (C,) scale and shift."""
    return nn.functional.batch_norm(features, None, None, scale, shift, training=True)


def _average_over_rotations(predict: PredictFunction, patches: np.ndarray) -> np.ndarray:
    return np.mean([predict(np.rot90(patches, k, (1, 2))) for k in range(4)], axis=0)


def _predict_weighted_sum(patches: np.ndarray) -> np.ndarray:
    """A stand-in model whose output depends on the orientation of its (N, 4, 4, 3) input."""
    return (patches * _generate_noise(4, 4, 3)).sum(axis=(1, 2, 3))


@exercise(
    "Rotate axes 1 and 2 by 0 to 3 quarter turns, with and without a flip. Return one value for each patch.",
    {
        "That is four orientations. Each of them also has a mirror image.": _average_over_rotations,
        "That is one orientation.": lambda predict, patches: predict(patches),
    },
    within=1e-4,
    trial=lambda solution: solution(_predict_weighted_sum, _generate_noise(5, 4, 4, 3)),
)
def orientation_average(predict: PredictFunction, patches: np.ndarray) -> np.ndarray:
    """Test-time augmentation: the mean prediction over the eight orientations of (N, H, W, 3) patches."""
    flipped_patches = patches[:, ::-1]
    return (_average_over_rotations(predict, patches) + _average_over_rotations(predict, flipped_patches)) / 2


@exercise(
    "The half-width is t × 0.005 / √n, and t is scipy.stats.t.ppf(0.975, n − 1).",
    {
        "That makes one standard error 0.0013. A 95% confidence interval spans about two on each side.": 15,
        "Close, but 1.96 is for a known standard deviation. Use Student's t, which is a little larger.": 57,
    },
    within=0,
)
def required_seed_count() -> int:
    """The number of seeds for a half-width below 0.0013 at a standard deviation of 0.005."""
    return next(n for n in count(2) if stats.t.ppf(0.975, n - 1) * 0.005 / n**0.5 < 0.0013)


@exercise(
    "The errors are uniform between 0 and 0.5. Give the accuracy in percent.",
    {
        "The tolerance applies in both directions, from 0.4 to 0.6.": (0.25, 10),
        "0.5 is the largest error, not the mean error.": (0.5, 20),
    },
)
def constant_prediction_metrics() -> tuple[float, float]:
    """The MAE, and the percentage within 0.1, of predicting 0.5 for uniformly distributed densities."""
    metrics = compute_patch_metrics(np.full(10_001, 0.5), np.linspace(0, 1, 10_001))
    return metrics["mae"], metrics["k10"]


@exercise(
    "The ablation's variants show the two options. Pass the width on to build_dccnn.",
    {
        "The skip connection is still there.": partial(build_dccnn, attention=None),
        "The attention is still there.": partial(build_dccnn, skip_connection=False),
    },
    within=0,
    trial=lambda build_model: (model := build_model(0.125)) and _count_parameters(model),
)
def ablated_model(width: float) -> nn.Module:
    """DCCNN without attention and without the skip connection."""
    return build_dccnn(width, attention=None, skip_connection=False)


@exercise(
    "gigaflop(build_dccnn(1.0), (1, 3, 40, 40)) counts one patch. Use the width and height given.",
    {"That is for one patch. A frame has many.": lambda width, height: _count_patch_gflops()},
    trial=lambda solution: solution(320, 200),
)
def patchwise_gflops(width: int, height: int) -> float:
    """The GFLOP that DCCNN needs to cover a frame of `width` × `height` pixels."""
    return (width // 40) * (height // 40) * _count_patch_gflops()


@exercise(
    "A convolution does the same work at every pixel.",
    {"Both the height and the width double.": 2, "No layer compares every pixel with every other.": 16},
)
def gflops_growth_factor() -> float:
    """The factor by which the operations of `DensityNet` grow when both sides of the frame double."""
    return gigaflop(DensityNet(), (1, 3, 192, 256)) / gigaflop(DensityNet(), (1, 3, 96, 128))


@exercise(
    "Slice the frame in steps of 40, and assemble the maps with np.block, one list for each row.",
    {"That passes the whole frame to the model.": lambda model, frame: model(frame)},
    within=1e-4,
    trial=lambda solution: solution(lambda image: image[..., 0] - image.mean(), _generate_noise(80, 120, 3)),
)
def patchwise_density_map(model: PredictFunction, frame: np.ndarray) -> np.ndarray:
    """The (H, W) density map that `model` gives when it receives `frame` one 40×40 patch at a time."""
    rows = np.vsplit(frame, len(frame) // 40)
    return np.block([[model(patch) for patch in np.hsplit(row, row.shape[1] // 40)] for row in rows])
