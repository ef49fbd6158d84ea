"""What the runs show, in a sentence or two."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from allsky.metrics.intervals import Score
from allsky.report.contests import Contest, apart, merit
from allsky.report.document import Name, Sentence
from allsky.report.runs import League, Run
from allsky.report.studies import BUDGET_FACTORS, StudyResult
from allsky.report.words import count, metric_words, number, plural, rough

_MOST_OTHERS = 5
_MOST_SENTENCES = 3

Challengers = dict[str, tuple[str, Score]]
"""For each task, the name and score of the best among some others."""


def findings(
    contests: Sequence[Contest], leagues: Sequence[League], studies: Sequence[StudyResult]
) -> tuple[list[Sentence], list[Sentence]]:
    """The finding itself, and what else the report shows.

    Scores that compare runs come before losses that do, and both before a run that stands alone.
    """
    scored = {entry.run for contest in contests for entry in contest.entries}
    rivals = [_by_scores(contest) for contest in contests if len(contest.entries) > 1]
    alone = [_by_scores(contest) for contest in contests if len(contest.entries) == 1]
    for league in leagues:
        if not set(league.ranked) <= scored:
            sentence = _labelled(_by_loss(league), league.synthetic)
            (rivals if len(league.ranked) > 1 else alone).append(sentence)
    told: list[Sentence] = [
        _labelled([Name(study.name), f": {' '.join(said[:_MOST_SENTENCES])}"], study.synthetic)
        for study in studies
        if (said := study.findings.sentences) and not study.findings.ranked
    ]
    best = [*rivals, *told, *alone] or [_no_ranking(leagues)]
    sizes = [_labelled(_next_size(study), study.synthetic) for study in studies if study.law]
    sizes = sizes or [["No scaling law is fitted here, so the size to train next is unknown."]]
    return [best[0], sizes[0]], [*best[1:], *sizes[1:]][:_MOST_OTHERS]


def _no_ranking(leagues: Sequence[League]) -> Sentence:
    if any(run.final_loss is not None for league in leagues for run in league.runs):
        return ["No two finished runs share their data and their loss, so none is best."]
    return ["No run has finished with a validation loss, so none is best yet."]


def _labelled(sentence: Sentence, synthetic: bool) -> Sentence:
    return ["SYNTHETIC: "] * synthetic + sentence


def _by_scores(contest: Contest) -> Sentence:
    own: dict[str, Score] = {}
    rivals: Challengers = {}
    baselines: Challengers = {}
    for task, metric in contest.headlines.items():
        first, *others = contest.models(task)
        own[task] = first.scores[metric]
        for rows, found in ((others, rivals), (contest.baselines(task), baselines)):
            if known := [(row.label, row.scores[metric]) for row in rows if metric in row.scores]:
                found[task] = max(known, key=lambda pair: merit(pair[1]))
    place = f"is the best of {len(contest.entries)} runs" if rivals else "was scored"
    verdict = (_on_one_task if len(own) == 1 else _on_many_tasks)(own, rivals, baselines)
    text = f" {place} on the {contest.evaluation.split} split. {verdict}"
    return _labelled([Name(contest.entries[0].run.name), text], contest.synthetic)


def _on_one_task(own: dict[str, Score], rivals: Challengers, baselines: Challengers) -> str:
    ((task, score),) = own.items()
    text = f"Its {metric_words(score.metric)} is {number(score.value)}."
    if rivals:
        label, theirs = rivals[task]
        text += f" Its lead over {label} ({number(theirs.value)}) {_margin(score, theirs)}."
    if baselines:
        label, theirs = baselines[task]
        named = f"the best baseline, {label} ({number(theirs.value)})"
        if merit(score) > merit(theirs):
            text += f" It beats {named}, by a margin that {_margin(score, theirs)}."
        else:
            text += f" It does not beat {named}."
    return text


def _on_many_tasks(own: dict[str, Score], rivals: Challengers, baselines: Challengers) -> str:
    claims, clear = [], []
    for others, verb, noun in (
        (rivals, "leads", "lead"),
        (baselines, "beats every baseline", "win over the baselines"),
    ):
        won = [task for task, (_, theirs) in others.items() if merit(own[task]) > merit(theirs)]
        claims += [f"{verb} on {len(won)} of {plural(len(others), 'task')}"] * bool(others)
        if outside := sum(bool(apart(own[task], others[task][1])) for task in won):
            clear.append(f"its {noun} on {outside}")
    by = " or ".join(dict.fromkeys(metric_words(s.metric.partition("_")[0]) for s in own.values()))
    margins = (
        f"Outside the 95% intervals: {' and '.join(clear)}."
        if clear
        else "No margin in its favour is outside the 95% intervals."
    )
    return f"In {by} it {', and '.join(claims)}. {margins}" if claims else ""


def _margin(first: Score, second: Score) -> str:
    return {
        True: "is outside the 95% intervals",
        False: "is within the 95% intervals, so it may be chance",
        None: "has no interval",
    }[apart(first, second)]


def _by_loss(league: League) -> Sentence:
    """Runs that differ in their seed alone give an interval for their mean."""
    seeds: dict[object, list[Run]] = {}
    for run in league.ranked:
        settings = tuple(item for item in run.settings.items() if item[0] != "train.seed")
        seeds.setdefault(settings, []).append(run)
    best = league.ranked[0]
    loss = number(best.final_loss or 0)
    if len(league.ranked) == 1:
        return [Name(best.name), f" ended with a validation loss of {loss}, and has no rival here."]
    text = f" has the lowest validation loss of {len(league.ranked)} runs, {loss}."
    if len(seeds) == 1:
        return [Name(best.name), f"{text} They differ only in their seed."]
    ours, *others = seeds.values()
    theirs = min(others, key=lambda runs: _mean_loss(runs).value)
    first, second = _mean_loss(ours), _mean_loss(theirs)
    if apart(first, second) is None:
        lead = 1 - first.value / second.value if second.value else 0
        verdict = (
            f" That is {lead:.1%} below {theirs[0].name}, but with one seed there is no interval "
            "to tell it from chance."
            if len(ours) == len(theirs) == 1
            else " There are too few seeds to give its lead an interval."
        )
    elif first.value >= second.value:
        verdict = f" Averaged over seeds, though, the settings of {theirs[0].name} do better."
    else:
        verdict = f" Over seeds, its lead on {theirs[0].name} {_margin(first, second)}."
    return [Name(best.name), text + verdict]


def _mean_loss(runs: Sequence[Run]) -> Score:
    # The same seed twice is one draw.
    losses = np.array(list({run.setting("train.seed"): run.final_loss for run in runs}.values()))
    mean = float(losses.mean())
    if len(losses) == 1:
        return Score("", "", "loss", mean, None, None)
    half = stats.t.ppf(0.975, len(losses) - 1) * stats.sem(losses)
    return Score("", "", "loss", mean, mean - half, mean + half)


def _next_size(study: StudyResult) -> Sentence:
    assert study.law
    best = study.optima[0]
    size, samples = best.parameters, best.samples
    if not (study.law.determined and size.value and samples.value):
        why = "".join(study.law.doubts[:1])
        return [f"The study {study.name} cannot tell the size to train next. {why}"]
    interval = f"; 95%: {count(size.low)} to {count(size.high)}" if size.low and size.high else ""
    return [
        "Next, train about ",
        Name(f"{count(size.value)} parameters"),
        f" (without the head{interval}) on {count(samples.value)} samples. By the law of "
        f"{study.name}, that is the best use of {BUDGET_FACTORS[0]} times the compute of its "
        f"largest run, or {rough(best.flops)} FLOPs.",
    ]
