"""What an evaluation returns."""

from dataclasses import dataclass

from allsky.metrics.intervals import Score


@dataclass(frozen=True)
class Evaluation:
    """Scores with all that is needed to tell whether two of them may be compared."""

    model: str
    split: str
    samples: int
    left_out: int
    """Test samples that were not scored, because the model trained at their time and place."""
    protocol: str
    data_fingerprint: str
    synthetic: bool
    notes: list[str]
    scores: list[Score]
