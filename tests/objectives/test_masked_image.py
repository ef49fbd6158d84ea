import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from allsky.models.chip_model import pixel_mask
from allsky.objectives.augment import crop_boxes, resized_crop
from allsky.objectives.masked_image import MaskedImage, draw_masks
from allsky.objectives.settings import MaskedImageSettings
from allsky.schedule import fixed_rows, mix
from allsky.store.packing import pack
from support import CPU, card_for, random_chips, random_model


@pytest.fixture(scope="module")
def model():
    return random_model(card_for())


@pytest.fixture
def batch(model):
    """Three chips with gaps, the last of which only pads."""
    chips = random_chips(model, 3).numpy()
    chips[0, 2] = chips[1, :, :40] = np.nan
    return fixed_rows(0, 3, 3).batch(chips=pack(chips)) | {"weight": np.float32([1, 1, 0])}


def test_masks_hide_154_cells_and_favour_none():
    masks = draw_masks(mix(np.arange(2000)), 0.6)
    assert set(masks.sum((1, 2))) == {154}
    assert np.abs(masks.mean(0) - 154 / 256).max() < 0.05


@pytest.mark.parametrize("training", [False, True])
def test_the_loss_is_the_plain_mean_over_hidden_valid_pixels(model, batch, training):
    objective = MaskedImage(MaskedImageSettings(), card_for(drop_path=0))
    example = objective.example(batch, CPU, training=training)
    errors = (model.reconstruct(example.chips, example.mask) - example.chips).abs() / model.scale
    scored = errors[:2][(pixel_mask(example.mask) & errors.isfinite())[:2]]
    assert example.count == len(scored) < 2 * 154 * 64 * 14
    torch.testing.assert_close(objective.loss_sum(model, example) / example.count, scored.mean())


def test_smoothing_gives_the_gradient_of_pytorchs_smooth_l1(model, batch):
    objective = MaskedImage(MaskedImageSettings(smoothing=0.1), model.card)
    example = objective.example(batch, CPU, training=False)
    cells, _ = model.predict_cells(example.chips, example.mask, example.tokens)
    errors = (cells - example.targets) * example.weights
    expected = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum", beta=0.1)
    gradients = [
        torch.autograd.grad(loss, model.head.bias)
        for loss in (objective.loss_sum(model, example), expected)
    ]
    torch.testing.assert_close(*gradients)


@given(st.integers(0, 2**32), st.floats(0.01, 1))
def test_crops_lie_inside_the_chip(seed, min_area):
    boxes = crop_boxes(mix(seed, np.arange(50)), min_area)
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= 128).all()
    assert (boxes[:, 2] * boxes[:, 3] >= 0.85 * min_area * 128**2).all()


def test_the_crop_equals_slicing_then_bicubic_resizing():
    images = torch.rand(1, 2, 128, 128)
    expected = F.interpolate(images[..., 5:105, 12:122], (128, 128), mode="bicubic")
    found = resized_crop(images, torch.tensor([[5.0, 12, 100, 110]]))
    torch.testing.assert_close(found[..., 3:-3, 3:-3], expected[..., 3:-3, 3:-3], atol=1e-4, rtol=0)
