import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from allsky.tracking.archive import Archive
from allsky.tracking.curves import Curve, read_curves, save_curves
from allsky.tracking.runs import TrackedRun
from reports import tracked


@given(st.integers(0, 5000), st.integers(4, 300), st.integers(0, 99))
def test_thinning_keeps_the_ends_and_the_extremes_and_invents_nothing(count, points, seed):
    values = np.random.default_rng(seed).normal(size=count)
    steps, kept = Curve(np.arange(count), values).thinned(points)
    assert len(steps) <= points and (np.diff(steps) > 0).all()
    assert (kept == values[steps]).all()
    if count:
        assert {0, count - 1, values.argmin(), values.argmax()} <= set(steps)


def test_spikes_of_one_step_outlive_two_thinnings_even_below_the_first_loss():
    steps = np.arange(1, 100_001)
    losses = 1 / np.sqrt(steps)
    losses[[30_000, 61_234, 99_998]] *= 1.5
    assert {30_001, 61_235, 99_999} <= set(Curve(steps, losses).thinned(1000).thinned(40).steps)


def test_a_resumed_run_is_read_from_its_history_until_it_ends_again():
    def last_losses():
        record = next(record for record in archive.runs() if record.id == run.id)
        return read_curves(archive, record)["loss"].values[-2:].tolist()

    archive, run = Archive(), TrackedRun(tracked("resumed-curve", 1.0, status="KILLED").id)
    run.log_metrics(6, {"loss": 0.5})
    run.flush()
    assert last_losses() == [1.0, 0.5]
    replayed = [(5, {"loss": 9}), (6, {"loss": 8}), (6, {"loss": 7}), (7, {"loss": np.nan})]
    save_curves(run, replayed)
    run.end("FINISHED")
    assert last_losses() == [9, 7]
