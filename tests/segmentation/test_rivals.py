import numpy as np
import pytest
import timm
import torch

from hazardnb.segmentation.layers import ResidualEncoder
from hazardnb.segmentation.losses import compute_bce_dice_loss
from hazardnb.segmentation.mobile import MobileSegmenter
from hazardnb.segmentation.rivals import FCN32, SegNet, UNet, compute_stride_iou_upper_bound

MOBILE_FROZEN_PREFIXES = ("encoder.conv_stem.", "encoder.bn1.", "encoder.blocks.0.", "encoder.blocks.1.")


@pytest.mark.parametrize("build_model", [UNet, SegNet, FCN32, lambda width: MobileSegmenter()])
@pytest.mark.parametrize("shape", [(1, 1), (37, 90)])
def test_one_image_of_any_size_trains_every_unfrozen_parameter(build_model, shape):
    torch.manual_seed(0)
    model = build_model(0.125).train()
    logits = model(torch.randn(1, 3, *shape))
    assert logits.shape == (1, *shape)
    compute_bce_dice_loss(logits, torch.zeros_like(logits)).backward()
    frozen_prefixes = MOBILE_FROZEN_PREFIXES if isinstance(model, MobileSegmenter) else ()
    for name, parameter in model.named_parameters():
        if name.startswith(frozen_prefixes):
            assert parameter.grad is None, name
        else:
            assert parameter.grad is not None and parameter.grad.isfinite().all(), name


def test_encoder_loads_the_leading_channels_of_resnet(monkeypatch):
    torch.manual_seed(0)
    resnet = timm.create_model("resnet18")
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: resnet)
    encoder = ResidualEncoder(0.25)
    encoder.load_pretrained()
    assert torch.equal(encoder.stem[0].weight, resnet.conv1.weight[:16])
    assert torch.equal(encoder.blocks[1].conv1[0].weight, resnet.layer2[0].conv1.weight[:32, :16])
    assert torch.equal(encoder.blocks[3].conv2[0].weight, resnet.layer4[0].conv2.weight[:128, :128])
    assert torch.equal(encoder.blocks[2].shortcut[0].weight, resnet.layer3[0].downsample[0].weight[:64, :32])
    assert torch.equal(encoder.blocks[0].shortcut[0].weight[:, :, 0, 0], torch.eye(16))


def test_stride_limits_iou_only_for_thin_structures():
    block = np.zeros((1, 40, 56), bool)
    block[:, 11:30, 13:45] = True
    stripes = np.zeros_like(block)
    stripes[:, :, ::4] = True
    assert compute_stride_iou_upper_bound(block, 8) > 0.95
    assert compute_stride_iou_upper_bound(stripes, 8) < 0.3
    assert compute_stride_iou_upper_bound(stripes, 1) == 1
