"""What a sample costs a model of a given size."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from allsky.studies.law_rows import count_levels

_POWERS = np.linspace(0.2, 1.6, 141)


@dataclass(frozen=True)
class SampleCost:
    """Training FLOPs per sample: fixed + factor × N^power. The fixed part is a head, say."""

    fixed: float = 0
    factor: float = 6
    power: float = 1

    def __call__(self, parameters: np.ndarray) -> np.ndarray:
        return self.fixed + self.factor * parameters**self.power

    def __str__(self) -> str:
        fixed = f"{self.fixed:.3g} + " if self.fixed else ""
        return f"{fixed}{self.factor:.3g} N^{self.power:.3g}"


def fit_sample_cost(rows: pd.DataFrame) -> tuple[SampleCost, str]:
    """The cost that a table counted, or else 6 N, with a sentence that says which."""
    if "flops" not in rows:
        return SampleCost(), (
            "The table counts no FLOPs, so a budget is taken as 6ND. That holds where D counts "
            "tokens; for images it is far too low, and the table needs a flops column."
        )
    size, counted = rows["parameters"].to_numpy(), (rows["flops"] / rows["samples"]).to_numpy()
    if np.allclose(counted, SampleCost()(size), rtol=1e-3, atol=0):
        return SampleCost(), "A budget is 6ND FLOPs, as in the table."

    def with_power(power: float) -> tuple[float, SampleCost]:
        shares = np.column_stack([1 / counted, size**power / counted])
        norms = np.linalg.norm(shares, axis=0)
        amounts, misfit = nnls(shares / norms, np.ones(len(size)))
        fixed, factor = np.where(amounts > 1e-6, amounts, 0) / norms
        return misfit, SampleCost(float(fixed), float(factor), float(power))

    powers = _POWERS if count_levels(rows["parameters"]) > 2 else [1]
    cost = min(map(with_power, powers), key=lambda fit: fit[0])[1]
    worst = np.abs(cost(size) / counted - 1).max()
    caution = " Size alone does not set the cost, so the optimum is rough." * int(worst > 0.2)
    return cost, (
        f"A sample costs {cost} FLOPs, which meets the table's counts to {worst:.1%}.{caution}"
    )
