"""Joins rows that are not independent into groups, which no split may part."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy

from probegate.probes.arrays import Bools, Floats, Ints
from probegate.probes.data import duplicates
from probegate.probes.data.drift import FileOrder, class_residuals
from probegate.probes.data.links import SMALL_CLUSTER, equal_pairs, join_groups, neighbours
from probegate.probes.data.sample import Sample, by_first_appearance
from probegate.probes.data.similar_texts import plain_text, similar_text_pairs
from probegate.probes.data.splits import MIN_FOLDS

_LABELS_FOLLOW = 0.001
_REGIONS = 40
_REGIONS_EXPLAIN = 0.15  # of the labels' variance
_FEWEST_STRETCHES = 16
_ACCOUNTS = {
    "group": "{:,} rows join another of their declared group",
    "copy": "{:,} rows are joined as copies",
    "near-copy": "{:,} rows are joined as near-copies",
    "order": "Neighbours in the file are alike, so unless a group column says which rows belong "
    "together, {:,} are joined into blocks",
    "set aside": "{:,} rows are set aside because they repeat a row of another declared group",
}


@dataclass(frozen=True)
class Grouping:
    """Arrays are by labelled row; pairs hold indices into the data."""

    groups: Ints
    kept: Bools
    copy_of: Ints  # rows with one number are exact copies
    regions: Ints | None
    joined: dict[str, Ints]  # pairs, by the reason
    set_aside: Ints  # pairs of a row that is not kept and the one that it repeats

    def account(self, places: Sequence[str]) -> str:
        """A sentence for each way in which rows were joined or set aside, each with an example."""
        text = ""
        for reason, pairs in (self.joined | {"set aside": self.set_aside}).items():
            if len(pairs):
                first, second = (places[row] for row in min(pairs.tolist(), key=sorted))
                text += f" {_ACCOUNTS[reason].format(len(pairs))}, such as {first} with {second}."
        if self.regions is not None:
            text += (
                f" Alike rows tend to share their label, so {self.regions.max() + 1} regions of "
                "the activations are each held out whole."
            )
        return text


def group_rows(
    labelled: Sample,
    declared: Sequence[Hashable | None],
    sources: Sequence[str],
    texts: Sequence[str] | None,
    layers: Sequence[Floats],
) -> Grouping:
    """All arguments are in the order of `labelled`, whose own groups are not read."""
    joiner = _Joiner(labelled, declared)
    plain = [plain_text(text) for text in texts or []]
    points = duplicates.vector_points(layers) if layers else np.empty((len(declared), 0))
    if plain:
        joiner.join_copies(plain)
    if points.size:
        rows = zip(*layers, strict=True)
        joiner.join_copies([hashlib.sha256(np.concatenate(row) + 0.0).digest() for row in rows])

    def near_pairs(rows: Ints) -> Ints:
        pairs = [duplicates.similar_vector_pairs(points[rows])]
        if plain:
            pairs.append(similar_text_pairs([plain[row] for row in rows]))
        return np.concatenate(pairs)

    joiner.join_near(near_pairs)
    files = [np.array(sources) == source for source in sorted(set(sources))]
    for in_file in files:
        joiner.join_blocks(in_file, plain, points if points.size else None)
    joined = {reason: labelled.rows[pairs] for reason, pairs in joiner.joined.items()}
    set_aside = labelled.rows[joiner.set_aside]
    regions = None
    if points.size and all(name is None for name in declared):
        regions = joiner.stretches(files, points) if plain else None
        regions = joiner.clusters(points) if regions is None else regions
    return Grouping(joiner.groups(), joiner.kept, joiner.copy_of, regions, joined, set_aside)


@dataclass
class _Joiner:
    sample: Sample
    declared: Sequence[Hashable | None]
    joined: dict[str, Ints] = field(default_factory=dict)

    def __post_init__(self) -> None:
        count = len(self.declared)
        self.joined["group"] = equal_pairs(self.declared)
        self.kept, self.copy_of = np.ones(count, dtype=bool), np.arange(count)
        self.set_aside = np.empty((0, 2), dtype=np.int64)
        self._is_declared = np.array([name is not None for name in self.declared])
        self._declared_group = self.groups()
        targets = self.sample.targets.astype(np.float64)
        if self.sample.is_continuous:
            targets = np.searchsorted(np.sort(targets[0]), targets) / count
        self._codes = (targets - targets.mean(axis=1, keepdims=True)).T

    def groups(self) -> Ints:
        pairs = np.concatenate(list(self.joined.values()))
        return by_first_appearance(join_groups(len(self.kept), pairs))

    def join_copies(self, keys: Sequence[Hashable]) -> None:
        pairs = equal_pairs(keys)
        earlier = np.stack([self.copy_of, np.arange(len(keys))], axis=1)
        clusters = join_groups(len(keys), np.concatenate([earlier, pairs]))
        self.copy_of = np.unique(clusters, return_index=True)[1][clusters]
        self._join("copy", join_groups(len(keys), pairs), exact=True)

    def join_near(self, find_pairs: Callable[[Ints], Ints]) -> None:
        distinct = np.unique(self.copy_of[self.kept])
        centres = np.arange(len(self.kept))
        centres[distinct] = self._near_centres(distinct, find_pairs, self.groups())
        self._join("near-copy", centres[self.copy_of], exact=False)

    def _near_centres(self, rows: Ints, find_pairs: Callable[[Ints], Ints], units: Ints) -> Ints:
        """Many rows that are alike stay together only if their labels follow them.

        Otherwise there is nothing to memorise, and they are compared again among themselves,
        where what they all share no longer counts.
        """
        clusters = _unchained(len(rows), find_pairs(rows))
        centres = rows[clusters]
        large = np.flatnonzero(np.bincount(clusters) > SMALL_CLUSTER)
        members = [np.flatnonzero(clusters == cluster) for cluster in large]
        follows = self._labels_follow([rows[at] for at in members], units)
        for at, follow in zip(members, follows, strict=True):
            if not follow:
                is_whole = len(at) == len(rows)
                centres[at] = rows if is_whole else self._near_centres(rows[at], find_pairs, units)
        return centres

    def _labels_follow(self, clusters: Sequence[Ints], units: Ints) -> Bools:
        """Which clusters' labels differ from the rest: each by itself, or all others together."""
        if not clusters:
            return np.zeros(0, dtype=bool)
        codes = [self._codes[rows[np.unique(units[rows], True)[1]]] for rows in clusters]
        excess = np.array([len(each) * each.mean(axis=0) ** 2 for each in codes])
        excess /= self._codes.var(axis=0)
        level = _LABELS_FOLLOW / excess.shape[1]
        alone = scipy.special.chdtrc(1, excess.max(axis=1)) < level / len(clusters)
        together = (
            scipy.special.chdtrc(max(1, (~alone).sum()), excess[~alone].sum(axis=0).max()) < level
        )
        return np.asarray(alone | together)

    def _join(self, reason: str, clusters: Ints, exact: bool) -> None:
        """Joins each cluster's rows, but never chains declared groups through a part of each.

        Such a part, like a first turn that many rollouts share, stays where it is. Only if it is
        an exact copy whose label could be memorised is it set aside, in all groups but one.
        """
        rows = np.flatnonzero(self.kept)
        cluster, group = clusters[rows], self._declared_group[rows]
        _, cell, sizes = np.unique(
            cluster * len(clusters) + group, return_inverse=True, return_counts=True
        )
        is_part = 2 * sizes[cell] <= np.bincount(group)[group]
        keeper = np.zeros(len(clusters), dtype=np.int64)
        keeper[cluster[is_part][::-1]] = rows[is_part][::-1]
        bridges = is_part & (group != self._declared_group[keeper[cluster]])
        shared = np.unique(cluster[bridges]) if exact else cluster[:0]
        members = [rows[cluster == each] for each in shared]
        leaks = shared[self._labels_follow(members, self._declared_group)]
        dropped = bridges & np.isin(cluster, leaks)
        self.kept[rows[dropped]] = False
        repeats = np.stack([rows[dropped], keeper[cluster[dropped]]], axis=1)
        self.set_aside = np.concatenate([self.set_aside, repeats])
        self._add(reason, rows[~bridges], cluster[~bridges])

    def _add(self, reason: str, rows: Ints, clusters: Ints) -> None:
        pairs, groups = rows[equal_pairs(clusters.tolist())], self.groups()
        new = pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]]
        self.joined[reason] = np.concatenate([self.joined.get(reason, new[:0]), new])

    def _in_file_order(self, in_file: Bools) -> tuple[Ints, FileOrder]:
        """Each group stands at its first row. A declared one is the user's word, and stays out."""
        rows = np.flatnonzero(in_file & self.kept & ~self._is_declared)
        rows = rows[np.argsort(self.sample.rows[rows])]
        rows = rows[np.sort(np.unique(self.groups()[rows], return_index=True)[1])]
        return rows, FileOrder(self.sample.class_of_row[rows], self._codes[rows])

    def join_blocks(self, in_file: Bools, texts: Sequence[str], points: Floats | None) -> None:
        rows, order = self._in_file_order(in_file)
        if len(rows):
            own_texts = [texts[row] for row in rows.tolist() if texts]
            blocks = order.blocks(own_texts, None if points is None else points[rows])
            self._add("order", rows, blocks)

    def stretches(self, files: Sequence[Bools], points: Floats) -> Ints | None:
        """Regions along files that are sorted by topic, and could hide drift of other kinds."""
        groups, pairs = self.groups(), []
        for rows, order in map(self._in_file_order, files):
            stretches = order.stretches(points[rows], len(rows) // _FEWEST_STRETCHES)
            pairs.append(groups[rows[equal_pairs(stretches.tolist())]])
        regions = join_groups(groups.max() + 1, np.concatenate(pairs))[groups]
        return self._if_spread(regions, MIN_FOLDS + 1) if sum(map(len, pairs)) else None

    def _if_spread(self, regions: Ints, least: int) -> Ints | None:
        """Holding out a region must not take most of a class with it."""
        spread = np.bincount(np.unique([self.sample.class_of_row, regions], axis=1)[0])
        return by_first_appearance(regions) if spread[spread > 0].min() >= least else None

    def clusters(self, points: Floats) -> Ints | None:
        """Regions of alike groups, if they tell much of the label beyond its linear part.

        Rollouts of one task, shuffled and undeclared, are too far apart to be near-copies, yet a
        probe can remember them. A true signal holds in a region that the probe never saw.
        """
        groups, classes = self.groups(), self.sample.class_of_row
        firsts = np.unique(groups, return_index=True)[1]
        if len(firsts) < 2 * _REGIONS:
            return None
        residuals = class_residuals(points[firsts], classes[firsts])
        found = duplicates.clusters(residuals, _REGIONS)
        members = [firsts[found == region] for region in range(found.max() + 1)]
        explained = sum(len(at) * self._codes[at].mean(axis=0) ** 2 for at in members)
        by_chance = len(members) / len(firsts)
        share = (explained / len(firsts) / self._codes.var(axis=0)).max() - by_chance
        is_needed = share > _REGIONS_EXPLAIN and self._labels_follow(members, groups).any()
        return self._if_spread(found[groups], _REGIONS // 5) if is_needed else None


def _unchained(count: int, pairs: Ints) -> Ints:
    """A centre for each row. In a large cluster, rows must be like the centre itself."""
    components = join_groups(count, pairs)
    centres = np.unique(components, return_index=True)[1][components]
    links = neighbours(count, pairs)
    is_free = np.bincount(components)[components] > SMALL_CLUSTER
    for row in np.argsort(-np.diff(links.indptr), kind="stable"):
        if is_free[row]:
            members = np.append(links.indices[links.indptr[row] : links.indptr[row + 1]], row)
            members = members[is_free[members]]
            centres[members], is_free[members] = row, False
    return np.asarray(centres)
