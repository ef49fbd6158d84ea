from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from allsky.inference.predict import tiling
from allsky.inference.predict.tiling import DownwardBlend, Tiling, blend_across, strips

lengths = st.integers(1, 70)
shapes = st.sampled_from([(16, 16), (16, 4), (16, 1), (4, 16), (7, 7)])
overlaps = st.sampled_from([0, 0.1, 0.25, 0.5, 0.75])


def through_tiles(image, shape, overlap, network):
    down, across = (Tiling(side, *shape, overlap) for side in image.shape[1:])
    blend, rows = DownwardBlend(down), []
    read = strips(lambda top, bottom: image[:, top:bottom], down, across, range(len(down)))
    for row, strip in enumerate(read):
        outputs = (network(strip[..., x : x + across.tile_px]) for x in across.starts)
        rows.append(blend.add(row, blend_across(across, enumerate(outputs), (1, down.out_px))))
    return np.concatenate(rows, axis=1)


def resized(image, tile_px, out_px):
    if out_px >= tile_px:
        return image.repeat(out_px // tile_px, axis=1).repeat(out_px // tile_px, axis=2)
    return image[:, :: tile_px // out_px, :: tile_px // out_px]


@given(lengths, shapes, overlaps)
def test_weights_add_up_to_one_and_each_output_is_finished_once(length, shape, overlap):
    axis = Tiling(length, *shape, overlap)
    ones = ((n, np.ones(axis.out_px)) for n in range(len(axis)))
    np.testing.assert_allclose(blend_across(axis, ones, ()), 1, rtol=1e-6)
    assert (axis.weights > 0).all()
    finished = [n for tile in range(len(axis)) for n in range(1000)[axis.finished(tile)]]
    assert finished == list(range(axis.out_length))


@given(lengths, lengths, shapes, overlaps)
def test_a_local_network_gives_what_it_would_on_the_whole_image(height, width, shape, overlap):
    image = np.random.default_rng(0).random((1, height, width), np.float32)
    tiled = through_tiles(image, shape, overlap, lambda tile: resized(tile, *shape))
    np.testing.assert_allclose(tiled, resized(image, *shape), atol=1e-6)


@given(lengths, shapes, overlaps, st.integers(1, 400), st.data())
def test_any_stretch_of_rows_reads_each_pixel_once(length, shape, overlap, least, data):
    down, across = Tiling(length, *shape, overlap), Tiling(20, *shape, overlap)
    first = data.draw(st.integers(0, len(down) - 1))
    rows = range(first, data.draw(st.integers(first + 1, len(down))))
    image, reads = np.arange(length * 20, dtype=np.float32).reshape(1, length, 20), []

    def read(top, bottom):
        reads.append((top, bottom))
        return image[:, top:bottom]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "_LEAST_READ_PIXELS", least)
        for row, strip in zip(rows, strips(read, down, across, rows), strict=True):
            wanted = image[:, down.starts[row] :][:, : down.tile_px]
            assert strip.shape == (1, down.tile_px, across.padded_px)
            np.testing.assert_array_equal(strip[:, : wanted.shape[1], :20], wanted)
    assert all(before[1] == after[0] for before, after in pairwise(reads))


@given(st.integers(33, 150), st.sampled_from([0.25, 0.5]))
def test_tiles_that_disagree_leave_no_step(length, overlap):
    axis = Tiling(length, 32, 32, overlap)
    row = blend_across(axis, ((n, np.full(32, n % 2)) for n in range(len(axis))), ())
    assert np.abs(np.diff(row)).max() < 0.5


@given(shapes, st.integers(0, 15))
def test_a_flag_reaches_the_outputs_over_its_pixel_alone(shape, pixel):
    axis = Tiling(shape[0], *shape, 0)
    bits = (np.arange(shape[0]) == pixel % shape[0]).astype(np.uint8)
    reach_px = max(1, shape[0] / shape[1]) / 2
    over = np.abs(axis.centres - pixel % shape[0]) < reach_px
    np.testing.assert_array_equal(axis.gather_bits(bits, 0), over)
