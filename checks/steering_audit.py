from typing import Protocol, TypedDict

from probegate.checks.accounting import accounted_for
from probegate.probes.arrays import Ints
from probegate.probes.data.dataset import Dataset
from probegate.probes.data.grouping import Grouping
from probegate.probes.data.sample import Sample
from probegate.probes.steering.rig import Rig
from probegate.probes.verdicts import Finding


class Counted(Protocol):
    """Each kind of steering claim has a fixture `trials`, which raises if one of them is broken."""

    count: int


class SteeringEvidence(TypedDict):
    trials: int
    error_at_alpha_0: float
    allowed_error: float
    residual_norm: float
    fitted_on_rows: int
    held_out_prompts: int
    last_prompt_tokens: list[str]


def test_steering_audit(
    rig: Rig,
    trials: Counted,
    dataset: Dataset,
    labelled_rows: Ints,
    grouped: tuple[Sample, Grouping],
) -> Finding:
    """α = 0 reproduces a plain forward pass within the dtype's measured noise. In every trial the
    hook fires the expected number of times, and three quarters of its change survives rounding.
    A large change reaches the logits, and sampled completions are those of plain hooked passes. No
    group both fits the direction and tests it. At most a quarter of the rows lack a label."""
    runner, setup = rig.runner, rig.lever.setup
    prompts, decode = runner.prompts, runner.model.renderer.tokenizer.decode
    evidence = SteeringEvidence(
        trials=trials.count,
        error_at_alpha_0=runner.error,
        allowed_error=runner.allowed,
        residual_norm=setup.residual_norm,
        fitted_on_rows=int(setup.division.is_training.sum()),
        held_out_prompts=len(prompts),
        last_prompt_tokens=[decode(token) for token in prompts[0].ids[-8:]],
    )
    reason = (
        f"The hook fired and its change survived rounding in all {trials.count:,} trials; "
        f"at α = 0 the logits are off by {runner.error:.1e}."
    )
    return accounted_for(Finding("pass", reason, evidence), dataset, labelled_rows, grouped)
