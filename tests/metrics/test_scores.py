import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from skimage.metrics import structural_similarity

from allsky.inference.baselines import interpolate
from allsky.metrics.intervals import GroupSums
from allsky.metrics.ssim import ssim_map


def mean_of(sums):
    return sums.scores("task", "method", lambda totals: {"mean": totals[:, 0] / totals[:, 1]})[0]


def summed(groups, values):
    sums = GroupSums()
    sums.add(np.asarray(groups), np.column_stack([values, np.ones(len(values))]))
    return sums


@pytest.mark.parametrize("noise", [0.003, 0.1])
def test_ssim_agrees_with_scikit_image(noise):
    generator = np.random.default_rng(0)
    first = 0.4 + gaussian_filter(generator.random((128, 128)), 3)
    second = first + noise * generator.standard_normal(first.shape)
    expected, expected_map = structural_similarity(first, second, data_range=1, full=True)
    found = ssim_map(*(torch.tensor(image).float()[None, None] for image in (first, second)))
    assert found.mean().item() == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(found[0, 0], expected_map[3:-3, 3:-3], atol=2e-3)


def test_ssim_leaves_out_every_window_with_a_gap():
    first = torch.rand(1, 1, 32, 32)
    first[..., 16, 16] = torch.nan
    assert ssim_map(first, torch.rand(1, 1, 32, 32)).isnan().sum() == 49


def test_interpolation_agrees_with_scipy_and_crosses_wide_holes():
    image, hidden = torch.rand(128, 128), torch.rand(128, 128) < 0.6
    visible = (~hidden).double().numpy()
    sums = [
        gaussian_filter(f, 3, mode="constant", truncate=9)
        for f in (image.numpy() * visible, visible)
    ]
    expected = np.where(hidden, sums[0] / sums[1], image)
    np.testing.assert_allclose(interpolate(image, hidden, 3), expected, atol=1e-5)

    hidden[:] = True
    hidden[0, 0] = False
    np.testing.assert_allclose(interpolate(image, hidden), image[0, 0].item(), atol=1e-5)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-99, 99)), min_size=1, max_size=40))
def test_a_score_does_not_depend_on_order_or_batching(samples):
    one_by_one = GroupSums()
    for group, value in reversed(samples):
        one_by_one.add(np.array([group]), np.array([[value, 1]]))
    assert mean_of(one_by_one) == mean_of(summed(*zip(*samples, strict=True)))
    assert mean_of(one_by_one).value == pytest.approx(np.mean([value for _, value in samples]))


@pytest.mark.parametrize("groups", [200, 6000])
def test_intervals_follow_the_groups_and_not_the_samples(groups):
    values = np.random.default_rng(0).standard_normal(groups).repeat(5)
    sums = summed(np.arange(groups).repeat(5), values)
    score = mean_of(sums)
    assert len(sums) <= 2000
    assert score.high - score.low == pytest.approx(2 * 1.96 / groups**0.5, rel=0.15)


def test_one_group_has_no_interval():
    assert mean_of(summed([1, 1], [2, 4])).low is None


def test_a_ratio_that_some_resamples_cannot_form_has_no_interval():
    sums = GroupSums()
    sums.add(np.arange(2), np.array([[1.0, 1.0], [1.0, 0.0]]))
    (score,) = sums.scores("task", "model", lambda totals: {"bias": totals[:, 0] / totals[:, 1]})
    assert (score.value, score.low, score.high) == (2, None, None)
