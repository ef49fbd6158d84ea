"""Drawing chips evenly across quadrants of the globe and clusters of like scenes.

A pilot sample of the input fixes the clusters and a level. Each chip is then judged alone, where it
is read: it is drawn if its priority is under the level. Memory therefore does not grow with the
input, an interrupted job draws the same chips, and a smaller set lies within a larger one.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from allsky.channels import Channel
from allsky.maps import FlatMap
from allsky.prepare.cover import cover_features
from allsky.prepare.fill import NOT_DRAWN, Block, Part, Plan, read_part
from allsky.schedule import mix, uniform
from allsky.store.record import Sampler

DEFAULT_CLUSTERS = 12
MAX_CLUSTERS = 256
PILOT_CHIPS = 100_000
QUADRANTS = 4

_LEAST_CHIPS_PER_CLUSTER = 4
_LEAST_FEATURE_SCALE = 0.05

Candidates = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Features, quadrant, and a random number that depends on the chip's time and place alone."""


def with_sampling(
    plan: Plan,
    chips: int | None,
    clusters: int | None,
    held: Sampler | None,
    by_ground: bool,
    flat_map: FlatMap,
    on_progress: Callable[[int, int, str], None],
) -> Plan:
    """The plan that labels every chip and keeps about `chips`. `held` is the store's sampler."""
    clusters, bands = clusters or DEFAULT_CLUSTERS, plan.empty.bands
    if held is None:
        pilot, share = _pilot(plan, by_ground, flat_map, on_progress)
        if not pilot:
            return plan  # which gives no chip either, and says why
        features, quadrant, random = map(np.concatenate, zip(*pilot, strict=True))
        held = fit_sampler(
            (features, quadrant, random), clusters, chips and max(1, round(chips * share))
        )
    options = plan.empty.options | {"--clusters": str(clusters), "--chips": str(chips or "all")}
    record = plan.empty.model_copy(update={"sampler": held, "options": options})
    return replace(plan, empty=record, select=partial(_drawn, held, bands))


def _pilot(
    plan: Plan, by_ground: bool, flat_map: FlatMap, on_progress: Callable[[int, int, str], None]
) -> tuple[list[Candidates], float]:
    """The candidates of some random parts, and the share of all parts that those are."""
    keyed = [
        (int(mix(zlib.crc32(source.id.encode()), number)[0]), part)
        for source in plan.sources
        for number, part in enumerate(source.parts)
    ]
    parts = [part for _, part in sorted(keyed, key=lambda pair: pair[0])]
    pilot: list[Candidates] = []
    count = 0
    for done, found in enumerate(
        flat_map(partial(_describe, plan.empty.bands, by_ground), parts), start=1
    ):
        pilot += found
        count += sum(len(features) for features, _, _ in found)
        on_progress(max(count, done * PILOT_CHIPS // len(parts)), PILOT_CHIPS, "finding clusters")
        if count >= PILOT_CHIPS:
            return pilot, done / len(parts)
    return pilot, 1.0


def _describe(bands: Sequence[Channel], by_ground: bool, part: Part) -> Iterator[list[Candidates]]:
    yield [candidates(block.samples, bands) for block in read_part(part, by_ground) if len(block)]


def candidates(samples: dict[str, np.ndarray], bands: Sequence[Channel]) -> Candidates:
    quadrant = 2 * (samples["lat"] < 0) + (samples["lon"] < 0)
    place = [np.rint(np.nan_to_num(samples[name]) * 100).astype(int) for name in ("lat", "lon")]
    keys = mix(
        samples["time"].astype(np.int64), samples["block_row"], samples["block_column"], *place
    )
    features = cover_features(samples["chips"], samples["solar_zenith"], bands)
    return features, quadrant, uniform(keys, "draw", 1)[:, 0]


def fit_sampler(pilot: Candidates, clusters: int, drawn: int | None) -> Sampler:
    """The sampler that draws exactly so many of the pilot."""
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    features, quadrant, _ = pilot
    # In units of its deviation, a feature that few chips have sets those few far apart.
    scales = np.maximum(features.std(axis=0, dtype=float), _LEAST_FEATURE_SCALE)
    distinct = len(np.unique(features, axis=0))
    count = max(1, min(clusters, distinct, len(features) // _LEAST_CHIPS_PER_CLUSTER))
    with threadpool_limits(1):  # threads would add up in an order of their own
        fitted = KMeans(count, n_init=4, random_state=0).fit(features / scales)
    centres = fitted.cluster_centers_[np.argsort(-np.bincount(fitted.labels_), kind="stable")]
    counts = np.zeros((QUADRANTS, count), int)
    np.add.at(counts, (quadrant, _nearest(features / scales, centres)), 1)
    sampler = Sampler(
        feature_scales=scales.tolist(),
        centres=centres.tolist(),
        pilot_counts=counts.tolist(),
        level=None,
    )
    if drawn is None or drawn >= len(features):
        return sampler
    level = np.sort(judge(sampler, pilot)[1])[drawn - 1 : drawn + 1].mean()
    return sampler.model_copy(update={"level": float(level)})


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    return KDTree(centres).query(points)[1]


def judge(sampler: Sampler, chips: Candidates) -> tuple[np.ndarray, np.ndarray]:
    """Each chip's cluster, and its priority: the place that it would take in its quadrant's
    queue, if the quadrant's clusters took turns."""
    features, quadrant, random = chips
    cluster = _nearest(features / sampler.feature_scales, np.array(sampler.centres))
    counts = np.array(sampler.pilot_counts)[quadrant]
    own = np.arange(len(cluster)), cluster
    counts[own] = counts[own].clip(min=1)  # the pilot may have met none of its kind there
    turn = random * counts[own]
    return cluster, np.minimum(turn[:, None], counts).sum(axis=1)


def _drawn(sampler: Sampler, bands: Sequence[Channel], block: Block) -> Block:
    cluster, priority = judge(sampler, candidates(block.samples, bands))
    labelled = replace(block, samples=block.samples | {"cluster": cluster})
    return (
        labelled if sampler.level is None else labelled.where(priority <= sampler.level, NOT_DRAWN)
    )
