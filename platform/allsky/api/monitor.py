"""What the driver does with a run's events: track them, draw them and tell the user."""

from pathlib import Path

from allsky.api.progress import Progress, log
from allsky.models.card import ModelCard
from allsky.tracking.runs import TrackedRun
from allsky.train.events import Event, Measured, Pictured, Started

_TOLERABLE_DATA_WAIT = 0.1
_DATA_WAIT_REPORTS = 5


class Monitor:
    """A `Reporter`."""

    def __init__(
        self, run: TrackedRun, card: ModelCard, pictures: Path, progress: Progress
    ) -> None:
        self.run, self.card, self.pictures, self.progress = run, card, pictures, progress
        self.resumed_from: int | None = None
        self._steps = 0
        self._latest: dict[str, float] = {}
        self._starved_reports = 0
        self._warned = False

    def __call__(self, event: Event) -> None:
        try:
            self._handle(event)
        except Exception as error:  # a run outlives its tracker, and unsent metrics stay pending
            if not self._warned:
                log.warning("Tracking failed, and training goes on: %s", error)
            self._warned = True

    def _handle(self, event: Event) -> None:
        match event:
            case Started(step, steps, setup):
                self.resumed_from, self._steps = step, steps
                self.run.set_tags({f"setup.{name}": value for name, value in setup.items()})
                log.info(", ".join(f"{k.replace('_', ' ')}: {v}" for k, v in setup.items()))
                if step:
                    log.info("Resuming from step %d.", step)
                self.progress(step, steps)
            case Measured(by_step):
                for step, metrics in by_step.items():
                    self.run.log_metrics(step, metrics)
                    self._latest |= metrics
                self._flag_data_wait(metrics.get("data_wait_share"))
                self.progress(step, self._steps, self._note())
                self.run.flush_if_due()
            case Pictured(step, picture):
                from allsky.report.figures import draw

                file = self.pictures / f"{picture.name}-step-{step:07d}.png"
                draw(picture, file, f"{self.card.name}, step {step}", synthetic=self.card.synthetic)
                self.run.log_file(file, "pictures")

    def _note(self) -> str:
        formats = {"loss": "loss {:.4f}", "val_loss": "val {:.4f}", "samples_per_s": "{:.1f}/s"}
        shown = (form.format(self._latest[k]) for k, form in formats.items() if k in self._latest)
        return "  ".join(shown)

    def _flag_data_wait(self, share: float | None) -> None:
        if share is None or self._starved_reports >= _DATA_WAIT_REPORTS:
            return
        self._starved_reports = self._starved_reports + 1 if share > _TOLERABLE_DATA_WAIT else 0
        if self._starved_reports == _DATA_WAIT_REPORTS:
            log.warning(
                "Workers spend %.0f%% of their time waiting for data. Put the store on faster "
                "storage, or leave more cores free for reading.",
                100 * share,
            )
            self.run.set_tags({"data_starved": True})
