"""Laws fitted to synthetic studies, whose truth is known."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allsky.api.fit_law import fit_law as fit_source
from allsky.errors import UserError
from allsky.files import home
from allsky.studies import law_solver
from allsky.studies.law import fit_law
from allsky.studies.law_rows import MAX_ROWS
from support import real_data

LARGE = {"E": 1.8, "A": 480, "alpha": 0.35, "B": 2100, "beta": 0.37}
SMALL = {"E": 0.02, "A": 1.5, "alpha": 0.4, "B": 1.2, "beta": 0.45}


def true_loss(truth, parameters, samples):
    by_size = truth["A"] / parameters ** truth["alpha"]
    return truth["E"] + by_size + truth["B"] / samples ** truth["beta"]


def true_best_size(truth, flops):
    _, a, alpha, b, beta = truth.values()
    return (alpha * a / (beta * b) * (flops / 6) ** beta) ** (1 / (alpha + beta))


def independent(random, points, noise=0.01, tails=np.inf):
    runs = pd.DataFrame(
        {
            "parameters": 10 ** random.uniform(7, 10, points),
            "samples": 10 ** random.uniform(9, 12, points),
        }
    )
    luck = random.standard_t(min(tails, 1e6), points)
    return runs.assign(loss=true_loss(LARGE, **runs) * np.exp(noise * luck))


def study(random, sizes=4, budgets=5, seeds=2, *, row=0.003, run=0.006, tilt=0, seed=0):
    """Each size and seed is one run, with a branch for each budget. Noise is relative."""
    size, budget, repeat = np.array(list(product(range(sizes), range(budgets), range(seeds)))).T
    runs = pd.DataFrame({"parameters": 2e4 * 4.0**size, "samples": 1e3 * 2.5**budget})
    label = size * seeds + repeat
    shifts, tilts = random.standard_normal((2, sizes * seeds))[:, label]
    luck = row * random.standard_normal(len(runs)) + seed * random.standard_normal(seeds)[repeat]
    luck += run * shifts + tilt * tilts * (budget - budget.mean()) / max(budget.std(), 1)
    return runs.assign(loss=true_loss(SMALL, **runs) * np.exp(luck), run=label, seed=repeat)


def repeating(random, pools=(500, 3000, 1e6), limit=15):
    """A study for each count of distinct samples, in which repeats are worth less and less."""
    runs = pd.concat(
        [study(random, 4, 5, 1).assign(distinct_samples=pool) for pool in pools], ignore_index=True
    )
    epochs = np.maximum(runs["samples"] / runs["distinct_samples"], 1)
    worth = runs["samples"] / epochs * (1 + limit * (1 - np.exp(-(epochs - 1) / limit)))
    luck = runs["loss"] / true_loss(SMALL, runs["parameters"], runs["samples"])
    return runs.assign(
        loss=true_loss(SMALL, runs["parameters"], worth) * luck,
        run=runs["run"] + runs["distinct_samples"],
    )


@pytest.fixture
def random():
    return np.random.default_rng(0)


def says(notes, words):
    return any(words in note for note in notes)


DESIGNS = {
    "20 runs": lambda random: independent(random, 20),
    "20 runs, heavy tails": lambda random: independent(random, 20, tails=3),
    "45 runs": lambda random: independent(random, 45),
    "80 runs": lambda random: independent(random, 80),
    "250 runs, heavy tails": lambda random: independent(random, 250, tails=3),
    "3 × 4 × 2": lambda random: study(random, 3, 4, 2),
    "3 × 5 × 3": lambda random: study(random, 3, 5, 3),
    "4 × 4 × 1": lambda random: study(random, 4, 4, 1),
    "5 × 5 × 1": lambda random: study(random, 5, 5, 1),
    "4 × 4 × 2, no run effect": lambda random: study(random, 4, 4, 2, run=0),
    "4 × 5 × 2, runs differ in slope": lambda random: study(random, 4, 5, 2, tilt=0.004),
    "5 × 5 × 3, seed effect": lambda random: study(random, 5, 5, 3, seed=0.006),
    "4 × 4 × 2, noisy runs": lambda random: study(random, 4, 4, 2, row=0.002, run=0.03),
    "4 × 5 × 1, noisy runs": lambda random: study(random, 4, 5, 1, row=0.002, run=0.03),
    "4 × 4 × 2, seed effect": lambda random: study(random, 4, 4, 2, run=0.003, seed=0.01),
    "4 × 5 × 1, three data sets": repeating,
}


def coverage(design, trials, draws):
    """How often each interval holds the truth. The best size is for ten times the most compute."""
    random, outcomes = np.random.default_rng(2), []
    for _ in range(trials):
        runs = DESIGNS[design](random)
        law, truth = fit_law(runs, draws=draws), SMALL if "run" in runs else LARGE
        flops = 10 * law.flops_of(runs).max()
        pairs = {name: (getattr(law, name), value) for name, value in truth.items()}
        pairs["best size"] = law.optimum(flops).parameters, true_best_size(truth, flops)
        if law.R:
            pairs["R"] = law.R, 15
        inside = {name: e.low <= value <= e.high for name, (e, value) in pairs.items()}
        outcomes.append(inside | {"determined": law.determined})
    return pd.DataFrame(outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_intervals_cover_the_truth(design):
    shares = coverage(design, trials=400, draws=400).mean()
    print(f"\n{design}: {(100 * shares).round(1).to_dict()}")
    determined = shares.pop("determined")
    assert shares.min() >= 0.9
    # Where the law is mostly reported as undetermined, wide intervals mislead nobody.
    assert shares.max() <= 0.99 or determined < 0.5


def test_intervals_cover_the_truth_in_a_few_trials():
    designs = ("20 runs", "80 runs", "3 × 4 × 2", "5 × 5 × 3, seed effect")
    outcomes = pd.concat(coverage(design, trials=30, draws=200) for design in designs)
    assert 0.9 <= outcomes.drop(columns="determined").mean(axis=None) <= 0.99


def test_the_published_chinchilla_fit():
    found = fit_source(real_data("scaling/chinchilla.csv"), drop_highest=5)
    assert (found["points"], found["determined"]) == (240, True)
    assert says(found["notes"], "÷ 6N")
    published = {"E": (1.817, 0.026), "alpha": (0.348, 0.015), "beta": (0.366, 0.021)}
    for name, (value, error) in published.items():
        assert found[name]["value"] == pytest.approx(value, abs=error)
        assert found[name]["high"] - found[name]["low"] == pytest.approx(3.92 * error, rel=0.2)


@settings(max_examples=20)
@given(st.floats(0.15, 0.9), st.floats(0.15, 0.9), st.floats(-4, 4))
def test_exact_losses_give_back_their_law_in_any_unit(alpha, beta, log_unit):
    unit = 10**log_unit
    truth = {"E": unit, "A": unit * 1e5**alpha, "alpha": alpha, "B": unit * 1e4**beta, "beta": beta}
    runs = study(np.random.default_rng(0))[["parameters", "samples"]].drop_duplicates()
    law = fit_law(runs.assign(loss=true_loss(truth, **runs)), draws=20)
    assert {name: getattr(law, name).value for name in truth} == pytest.approx(truth, rel=1e-3)
    assert law.optimum(1e12).parameters.value == pytest.approx(true_best_size(truth, 1e12), 1e-2)


def test_derivatives_match_differences(random):
    points = law_solver.Points(*random.normal(size=(2, 9)), random.uniform(1, 40, 9))
    theta, steps = np.array([[0.5, -1, 0.3, -2, 0.4, 2]]), 1e-6 * np.eye(6)
    up, down = (law_solver.log_loss(theta + sign * steps, points) for sign in (1, -1))
    np.testing.assert_allclose(law_solver.jacobian(theta, points)[0], (up - down) / 2e-6, atol=1e-7)


@pytest.mark.parametrize("seeds", [2, 20])
def test_branches_taken_as_runs_would_give_narrower_intervals(random, seeds):
    runs = study(random, 4, 5, seeds, row=0.001, run=0.01).drop(columns="seed")
    whole, apart = fit_law(runs, draws=300), fit_law(runs.drop(columns="run"), draws=300)
    assert whole.alpha.factor - 1 > 1.4 * (apart.alpha.factor - 1)
    assert says(apart.notes, "`run` column") and not says(whole.notes, "`run` column")


def test_the_order_of_rows_changes_nothing(random):
    runs = study(random)
    assert fit_law(runs).summary() == fit_law(runs.sample(frac=1, random_state=0)).summary()


@pytest.mark.parametrize(
    ("make", "cause", "has_intervals"),
    [
        (lambda r: study(r, sizes=2), "Too few model sizes", False),
        (lambda r: study(r, budgets=2), "Too few data budgets", False),
        (lambda r: study(r, sizes=3, seeds=1), "Add a second seed", False),
        (lambda r: independent(r, 5), "Too few pairs", False),
        (lambda r: independent(r, 30).eval("samples = 20 * parameters"), "collinear", False),
        (lambda r: study(r).assign(loss=1.0), "does not fall with size", True),
        (lambda r: study(r).eval("loss = 1 / loss"), "does not fall with data", True),
        (lambda r: study(r).eval("loss = loss - 0.025"), "E to its bound", True),
        (lambda r: study(r, 4, 4, 2, run=0.05), "alpha", True),
    ],
)
def test_it_says_why_points_cannot_determine_the_law(random, make, cause, has_intervals):
    summary = fit_law(make(random), draws=200).summary([1e12])
    assert not summary["determined"] and says(summary["doubts"], cause)
    assert (summary["alpha"]["low"] is not None) == has_intervals
    json.dumps(summary, allow_nan=False)


def test_failed_rows_are_reported_and_change_nothing(random):
    runs = study(random).assign(status="Finished")
    failed = runs[:4].assign(loss=[0.5, np.nan, np.inf, -1], status=["failed", *["finished"] * 3])
    law = fit_law(pd.concat([runs, failed, runs[:1]], ignore_index=True))
    assert law.alpha == fit_law(runs).alpha
    for words in ("row 40: the status is failed", "rows 41, 42: the loss", "row 43", "row 44"):
        assert says(law.notes, words)
    with pytest.raises(UserError, match=r"0 usable rows.*status is running"):
        fit_law(runs.assign(status="running"))
    with pytest.raises(UserError, match="the limit is"):
        fit_law(independent(random, MAX_ROWS + 1))


def test_a_wild_point_is_named_and_pulls_little(random):
    runs = independent(random, 40)
    runs.loc[3, "loss"] *= 50
    law = fit_law(runs)
    assert law.determined and law.alpha.value == pytest.approx(LARGE["alpha"], abs=0.05)
    assert says(law.notes, "row 3")


def test_repetition_is_fitted_or_left_out_or_explained(random):
    law = fit_law(repeating(random))
    assert law.R.value == pytest.approx(15, rel=0.1)
    assert law.predict(1e5, 1e5, 500).low > law.predict(1e5, 1e5).high

    law = fit_law(repeating(random, limit=1e9))
    assert law.R is None and law.rows["epochs"].max() <= 4 and says(law.notes, "pass 4 epochs")

    law = fit_law(study(random).assign(distinct_samples=98))
    assert law.R is None and len(law.rows) == 40 and says(law.notes, "not training on more data")


def test_the_optimum_spends_counted_flops(random):
    runs = study(random, row=0, run=0).eval("flops = samples * (5e7 + 400 * parameters)")
    law, sizes = fit_law(runs, draws=20), np.geomspace(1e3, 1e8, 10_000)
    losses = true_loss(SMALL, sizes, 1e13 / (5e7 + 400 * sizes))
    best = law.optimum(1e13)
    assert best.parameters.value == pytest.approx(sizes[losses.argmin()], rel=0.01)
    assert best.loss.value == pytest.approx(losses.min(), rel=1e-3)
    assert not says(best.notes, "far outside") and says(law.optimum(1e16).notes, "far outside")


def test_the_check_notices_large_runs_that_leave_the_law(random):
    runs = independent(random, 60)
    assert fit_law(runs).check.mean_error < 0.02
    compute = runs["parameters"] * runs["samples"]
    runs.loc[compute > compute.quantile(0.8), "loss"] *= 1.15
    assert says(fit_law(runs).notes, "miss the largest")


def test_a_study_by_name_from_the_command_line(cli, random, tmp_path):
    runs = study(random).eval("flops = 400 * parameters * samples")
    runs = runs.assign(size="s", distinct_samples=1e6, synthetic=True, held_out=runs.index == 39)
    (folder := home() / "studies" / "law").mkdir(parents=True)
    runs.to_csv(folder / "cells.csv", index=False)

    status, out, err = cli("fit-law", "law", "--json", "--budget", "1e13")
    assert status == 0, err
    found = json.loads(out)
    assert (found["points"], found["runs"], found["synthetic"]) == (39, 8, True)
    assert abs(found["held_out"][0]["error"]) < 0.03 and found["optima"][0]["flops"] == 1e13

    out = cli("fit-law", folder, "--plot", tmp_path / "law.svg")[1]
    assert "SYNTHETIC" in out and "Held out" in out
    assert "epochs of 1,000,000 distinct" in (tmp_path / "law.svg").read_text()
    for arguments, cause in (
        (["lw"], "Studies: "),
        (["law", "--budget", "nan"], "count of FLOPs"),
        (["law", "--plot", folder / "cells.csv"], "--plot takes"),
    ):
        status, _, err = cli("fit-law", *arguments)
        assert status == 2 and cause in err
