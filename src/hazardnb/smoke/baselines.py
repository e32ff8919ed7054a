"""The networks of the paper's Table 3, and two linear baselines.

Each builder takes the width multiplier and returns a model that maps (N, 3, 40, 40) to densities, (N,).
"""

from collections.abc import Iterable
from typing import Literal

import torch
from timm.models.resnet import BasicBlock, ResNet
from torch import Tensor, nn
from torchvision.models.vgg import cfgs, make_layers

from hazardnb.smoke.model import (
    RegressionHead,
    build_conv_block,
    build_dccnn,
    build_dense_head,
    build_max_pool,
    build_pooled_head,
    initialize_weights,
    scale_channels,
)


def build_sequential_cnn(
    layer_specs: list[int | Literal["M"]], width: float, batch_norm: bool, stem_kernel_size: int = 3
) -> nn.Module:
    """Return a VGG-style network with a dense head.

    Args:
        layer_specs: The channel count of each convolution, and "M" for each of three max poolings.
        width: Multiplier of every channel count.
        batch_norm: Whether convolutions are followed by batch normalization.
        stem_kernel_size: Kernel size of the first convolution. All others are 3×3.
    """
    layers: list[nn.Module] = []
    in_channels = 3
    for spec in layer_specs:
        if spec == "M":
            layers.append(build_max_pool())
        else:
            out_channels = scale_channels(spec, width)
            kernel_size = 3 if layers else stem_kernel_size
            layers.append(build_conv_block(in_channels, out_channels, kernel_size, batch_norm))
            in_channels = out_channels
    head = build_dense_head(in_channels * 5 * 5, 2048, width)
    return initialize_weights(nn.Sequential(*layers, head))


def build_alexnet(width: float, batch_norm: bool | None = None) -> nn.Module:
    """Return AlexNet with a 5×5 stem of stride 1. Its own 11×11 stem of stride 4 is too large for 40 px.

    By default it has `batch_norm` only at full width, where it trains under the paper's optimizer. DCCNN
    fails to train under that optimizer without batch normalization.
    """
    if batch_norm is None:
        batch_norm = width >= 1
    return build_sequential_cnn(
        [64, "M", 192, "M", 384, 256, 256, "M"], width, batch_norm, stem_kernel_size=5
    )


def build_dncnn(width: float) -> nn.Module:
    """Return our reconstruction of DNCNN: eight normalized convolutions, three poolings, a dense head."""
    return build_sequential_cnn([32, 32, 64, "M", 64, 128, "M", 256, 384, 256, "M"], width, batch_norm=True)


def build_dcnn(width: float) -> nn.Module:
    """Return our reconstruction of DCNN: DCCNN without its attention and its 1×1 convolutions."""
    return build_dccnn(width, attention=None, pointwise_convs=False)


def build_vgg16(width: float) -> nn.Module:
    """Return torchvision's VGG16 with batch normalization. Its five poolings leave a 1×1 feature map."""
    layer_specs = [spec if spec == "M" else scale_channels(spec, width) for spec in cfgs["D"]]
    head = build_dense_head(scale_channels(512, width), 4096, width)
    body = make_layers(layer_specs, batch_norm=True)
    return initialize_weights(nn.Sequential(body, head))


def build_resnet18(width: float) -> nn.Module:
    """Return timm's ResNet-18, with its ImageNet stem of stride 4. The paper does not state a depth."""
    # Training with much fewer than 16 channels crashes torch on CPUs without AVX-512.
    channels = tuple(max(16, scale_channels(count, width)) for count in (64, 128, 256, 512))
    body = ResNet(BasicBlock, (2, 2, 2, 2), num_classes=0, global_pool="", channels=channels)  # type: ignore[arg-type]
    head = initialize_weights(build_pooled_head(channels[-1]))
    return nn.Sequential(body, head)


class RidgeBaseline(nn.Module):
    """Ridge regression on nine features: the mean, contrast and gradient magnitude of each color channel.

    Args:
        width: Unused. Every model builder takes the width multiplier.
    """

    feature_count = 9

    def __init__(self, width: float) -> None:
        super().__init__()
        self.head = RegressionHead(self.feature_count)

    def extract_features(self, patches: Tensor) -> Tensor:
        """Return the (N, `feature_count`) features of (N, 3, H, W) patches."""
        brightness = patches.mean(dim=(2, 3))
        contrast = patches.std(dim=(2, 3))
        vertical_gradient = patches.diff(dim=2).abs().mean(dim=(2, 3))
        horizontal_gradient = patches.diff(dim=3).abs().mean(dim=(2, 3))
        gradient_magnitude = vertical_gradient + horizontal_gradient
        return torch.cat([brightness, (contrast + 0.01).log(), (gradient_magnitude + 0.01).log()], dim=1)

    @torch.no_grad()
    def fit_closed_form(self, batches: Iterable[Tensor], densities: Tensor, l2_penalty: float = 1.0) -> None:
        """Solve the normal equations and store the solution as the weights.

        Args:
            batches: The normalized training patches, in batches of (n, 3, H, W).
            densities: (N,) labels, in the order of `batches`.
            l2_penalty: Weight of the squared norm of the coefficients. The intercept is not penalized.
        """
        features = torch.cat([self.extract_features(patches) for patches in batches])
        feature_means = features.mean(dim=0)
        centered_features = (features - feature_means).double()
        gram_matrix = centered_features.T @ centered_features + l2_penalty * torch.eye(self.feature_count)
        coefficients = torch.linalg.solve(gram_matrix, centered_features.T @ densities.double()).float()
        self.head.weight.copy_(coefficients)
        self.head.bias.copy_(densities.mean() - coefficients @ feature_means)

    def forward(self, patches: Tensor) -> Tensor:
        return self.head(self.extract_features(patches))


class MeanBaseline(RidgeBaseline):
    """Predicts the mean training density: ridge regression whose only feature is constant."""

    feature_count = 1

    def extract_features(self, patches: Tensor) -> Tensor:
        """Return (N, 1) zeros."""
        return patches.new_zeros(len(patches), 1)
