"""From a study's labelled rows to the sample that probes are fitted on."""

from dataclasses import replace

import numpy as np

from probegate.probes.arrays import Ints
from probegate.probes.data.activations import ActivationSource
from probegate.probes.data.dataset import Dataset
from probegate.probes.data.grouping import Grouping, group_rows
from probegate.probes.data.sample import Sample
from probegate.probes.data.targets import Targets
from probegate.probes.store.store import Store

_LAYERS_COMPARED = 4
_IN_BLOCKS = (
    " Rows were joined because neighbours in the file are alike. If they are independent, name the "
    "text column, or a group column."
)
_IN_REGIONS = " Regions of alike rows were held out whole, which a group column overrules."


def grouped_sample(
    dataset: Dataset, rows: Ints, targets: Targets, stored: ActivationSource | None, store: Store
) -> tuple[Sample, Grouping]:
    """Activations that were collected elsewhere help to tell rows apart, by a few layers."""
    vectors, texts = [], dataset.texts()
    if stored is not None:
        spread = np.linspace(len(stored.layers) - 1, 0, _LAYERS_COMPARED).round().astype(int)
        vectors = [stored.at("last").layer(stored.layers[i]) for i in dict.fromkeys(spread)]
    keys = [column for layer in vectors for column in layer.T[:8]]
    if texts:
        rank = {text: place for place, text in enumerate(sorted(set(texts)))}
        keys.insert(0, np.array([rank[text] for text in texts]))
    order = np.lexsort([key[rows] for key in reversed(keys)])
    rows, values = rows[order], np.ascontiguousarray(targets.values[:, order])
    labelled = Sample(rows, values, np.arange(len(order)), targets.classes)
    grouping = store.measure(
        "grouping",
        group_rows,
        labelled,
        declared=[dataset.examples[row].group for row in rows],
        sources=[dataset.examples[row].source for row in rows],
        texts=[texts[row] for row in rows] if texts else None,
        layers=[layer[rows] for layer in vectors],
    )
    joined = grouping.account([example.place for example in dataset.examples])
    hint = _IN_REGIONS * (grouping.regions is not None)
    hint = _IN_BLOCKS if len(grouping.joined.get("order", ())) else hint
    grouped = replace(labelled, groups=grouping.groups, joined=joined, hint=hint)
    kept = grouped.subset(np.flatnonzero(grouping.kept))
    return replace(kept, regions=grouping.regions), grouping  # only where no row is set aside
