"""Putting a report together from what MLflow holds."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from allsky.errors import listing
from allsky.report.contests import Contest, contests
from allsky.report.document import Block, Document, Notes, Part
from allsky.report.finding import findings
from allsky.report.galleries import gallery_parts
from allsky.report.plots import PALETTE
from allsky.report.run_table import run_table
from allsky.report.runs import League, Run, choose, is_study, leagues, read_runs
from allsky.report.scores import contest_part, every_score
from allsky.report.studies import read_study, study_part
from allsky.report.training import training_plots
from allsky.report.words import plural
from allsky.tracking.archive import Archive

_MOST_CONTESTS = 20
_OPEN_PARTS = 2


def compose(
    names: Sequence[str],
    price_per_hour: float | None,
    most_galleries: int,
    progress: Callable[[int, int], None],
) -> Document:
    archive = Archive()
    records = choose(archive.runs(), names)
    runs = read_runs(archive, records, progress)
    studies = [read_study(archive, n, r) for n, r in records.items() if is_study(r)]
    by_loss, by_score = leagues(runs), contests(runs)
    colours = _colours(by_loss, by_score)

    leaders = [contest.entries[0].run for contest in by_score]
    for league in by_loss:
        leaders += league.runs[: 1 if league.comparable else None]
    curves: list[tuple[League, list[Block]]] = [
        (league, [*training_plots(league, colours, len(runs), price_per_hour)])
        for league in by_loss
    ]
    sections: dict[str, Sequence[Block]] = {
        "Runs": [run_table(league, price_per_hour) for league in by_loss],
        "Scores": _scores(by_score, colours) if runs else [],
        "Training": [
            Part(league.title, plots, folded=number >= _OPEN_PARTS)
            for number, (league, plots) in enumerate(pair for pair in curves if pair[1])
        ],
        "Studies": [study_part(study) for study in studies],
        "Galleries": gallery_parts(archive, list(dict.fromkeys(leaders)), most_galleries),
    }
    states = ", ".join(
        f"{n:,} {state}" for state, n in Counter(r.state for r in runs).most_common()
    )
    finding, others = findings(by_score, by_loss, studies)
    if unread := [run.name for run in runs if run.lacks_scores]:
        whose = listing(unread, most=3)
        finding.append([f"Scores of {whose} are left out: their files in MLflow cannot be read."])
    return Document(
        title=listing(names, most=3) or "All runs",
        summary=f"{plural(len(runs), 'run')}: {states}" if runs else "no runs yet",
        finding=finding,
        other_findings=others,
        synthetic=any(part.synthetic for parts in (runs, studies, by_score) for part in parts),
        sections=[Part(title, list(blocks)) for title, blocks in sections.items() if blocks],
        every_score=partial(every_score, by_score),
    )


def _colours(by_loss: Sequence[League], by_score: Sequence[Contest]) -> dict[Run, str]:
    """A run has one colour throughout, and those that are drawn together seldom share it."""
    colours: dict[Run, str] = {}
    groups = [[entry.run for entry in contest.entries] for contest in by_score]
    for runs in (*groups, *(league.runs for league in by_loss)):
        uses = Counter(colours[run] for run in runs if run in colours)
        for run in (run for run in runs if run not in colours):
            colours[run] = min(PALETTE, key=uses.__getitem__)
            uses[colours[run]] += 1
    return colours


def _scores(by_score: Sequence[Contest], colours: dict[Run, str]) -> list[Block]:
    if not by_score:
        return [Notes(["No run has scores yet. To add them: allsky evaluate models:/NAME STORE"])]
    notes = ["Scores are ranked only beside those of the same samples and protocol."]
    if (more := len(by_score) - _MOST_CONTESTS) > 0:
        notes.append(f"{plural(more, 'more evaluation')} of fewer runs are only in the export.")
    parts = [
        contest_part(contest, colours, folded=number >= _OPEN_PARTS)
        for number, contest in enumerate(by_score[:_MOST_CONTESTS])
    ]
    return [Notes(notes), *parts] if len(parts) > 1 else [*parts]
