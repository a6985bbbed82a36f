"""`probegate labels`: writes rows for a person to check."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from probegate.checks.registry import load_study
from probegate.fixtures import labelling, probing, reviewing, study
from probegate.fixtures.scope import Scope
from probegate.fixtures.study import Options
from probegate.probes.arrays import random_stream
from probegate.probes.data.prompts import prompt_text
from probegate.probes.errors import BrokenMeasurement, StudyError, TooLittleData
from probegate.probes.hardware import exact_arithmetic
from probegate.probes.labels.review import AMBIGUOUS, DISPUTED, SAMPLED, sheet
from probegate.runner import StudyRunner


@exact_arithmetic()
def write_label_sheet(path: Path, output: Path, counts: tuple[int, int], options: Options) -> int:
    """`counts` are of the seeded sample, and of rows that the first claim's probe disputes."""
    if output.exists():
        raise StudyError(f"{output} exists, and may hold your labels. Name another with --output.")
    file = load_study(path)
    if not file.study.labels_by_behaviour:
        raise StudyError(f"{file.title} takes its labels from the data, so check them there")
    with closing(runner := StudyRunner(file, options)):
        if runner.input_error is not None:
            raise runner.input_error
        scope = next(iter(runner.scopes.values()))
        get, ids = scope.get, scope.get(reviewing.row_ids)
        order = random_stream(file.study.seed, "label sheet").permutation(len(ids))
        why = dict.fromkeys(order[: counts[0]].tolist(), SAMPLED)
        disputed = [row for row in _most_disputed(scope) if row not in why][: counts[1]]
        why |= dict.fromkeys(disputed, DISPUTED)
        # Labelling stops at the first sure sign, and a person should see what came after it.
        rule = replace(get(labelling.labeller), is_settled=lambda text: False, fingerprint="never")
        labels, model = file.study.labels, get(study.language_model)
        asked = get(study.encode)(template=labels.template)
        prompts = [asked[row] for row in why]
        answers = model.completions(prompts, rule, labels.max_new_tokens)["text"]
        examples, given = get(study.dataset).examples, get(reviewing.automatic_labels)
        rows = [
            [
                ids[row],
                reason,
                examples[row].place,
                prompt_text(examples[row].prompt or []),
                str(answer),
                given[row] or AMBIGUOUS,
                "",
            ]
            for (row, reason), answer in zip(why.items(), answers, strict=True)
        ]
    with output.open("xb") as stream:
        stream.write(sheet(rows))
    return len(rows)


def _most_disputed(scope: Scope) -> list[int]:
    """Rows of the data whose held-out score lies on the wrong side, the furthest first."""
    try:
        sample, scores = scope.get(labelling.sample), scope.get(probing.held_out_scores)[0]
    except (BrokenMeasurement, TooLittleData):  # with no probe, the sample is still worth checking
        return []
    wrongness = np.nan_to_num(scores * (1 - 2 * sample.targets[0]))
    return [int(sample.rows[row]) for row in np.argsort(-wrongness) if wrongness[row] > 0]
