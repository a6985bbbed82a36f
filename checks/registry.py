"""Which checks each kind of claim must pass. Pytest and `probegate.run` both read this."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from probegate.checks import own_checks
from probegate.checks.behaviour_flips import test_behaviour_flips
from probegate.checks.bootstrap import test_bootstrap
from probegate.checks.capture_audit import test_capture_audit
from probegate.checks.control_tokens import test_control_tokens
from probegate.checks.embedding_floor import test_embedding_floor
from probegate.checks.given_probe import test_given_probe
from probegate.checks.held_out_sources import test_held_out_sources
from probegate.checks.layer_sweep import test_layer_sweep
from probegate.checks.localization import test_localization
from probegate.checks.own_checks import Check, OwnCheck, own_checks_in
from probegate.checks.permutation import test_permutation
from probegate.checks.random_features import test_random_features
from probegate.checks.random_vectors import test_random_vectors
from probegate.checks.saturation import test_saturation
from probegate.checks.shuffled_labels import test_shuffled_labels
from probegate.checks.split_leakage import test_split_leakage
from probegate.checks.steering_audit import test_steering_audit
from probegate.checks.structural_rigidity import test_structural_rigidity
from probegate.checks.surface_baselines import test_surface_baselines
from probegate.checks.untrained_twins import test_untrained_twins
from probegate.fixtures.case import Case, ProbeCase
from probegate.fixtures.causal_trials import CausalCase
from probegate.fixtures.rigidity_sweep import InertCase
from probegate.fixtures.rival_cases import DecodableCase, LearnedCase, LocalizedCase
from probegate.fixtures.source_case import GeneralizesCase
from probegate.fixtures.token_sweep import SteersCase
from probegate.probes.errors import StudyError, nearest
from probegate.probes.study.claims import Claim, Decodable
from probegate.probes.study.loading import StudyFile
from probegate.probes.study.schema import Study

CheckT = TypeVar("CheckT", bound=Check)

_DECODABLE: list[Check] = [
    test_capture_audit,
    test_split_leakage,
    test_embedding_floor,
    test_layer_sweep,
    test_shuffled_labels,
    test_random_vectors,
    test_permutation,
    test_random_features,
    test_bootstrap,
]


@dataclass(frozen=True)
class Kind:
    case: type[Case[Any]]
    checks: list[Check]  # the last one states the claim's result


AUDITS: list[Check] = [
    test_capture_audit,
    test_split_leakage,
    test_embedding_floor,
    test_shuffled_labels,
    test_random_vectors,
    test_steering_audit,
]
_STEERING: list[Check] = [test_capture_audit, test_steering_audit]
KINDS = {
    "decodable": Kind(DecodableCase, _DECODABLE),
    "saturates": Kind(ProbeCase, [*_DECODABLE, test_saturation]),
    "localized": Kind(LocalizedCase, [*_DECODABLE, test_localization]),
    "beyond_surface": Kind(ProbeCase, [*_DECODABLE, test_surface_baselines]),
    "generalizes": Kind(GeneralizesCase, [*_DECODABLE, test_held_out_sources]),
    "learned": Kind(LearnedCase, [*_DECODABLE, test_untrained_twins]),
    "steers": Kind(SteersCase, [*_STEERING, test_control_tokens]),
    "causal": Kind(CausalCase, [*_STEERING, test_behaviour_flips]),
    "inert": Kind(InertCase, [*_DECODABLE, test_steering_audit, test_structural_rigidity]),
}


def name_of(function: Check) -> str:
    return function.__name__.removeprefix("test_")


def rule_of(function: Check) -> str:
    return " ".join((inspect.getdoc(function) or "").split())


def built_in_checks(study: Study, claim: Claim) -> list[Check]:
    checks = list(KINDS[claim.kind].checks)
    if study.model is None:
        checks.remove(test_embedding_floor)
    if isinstance(claim, Decodable) and claim.has_given_probe:
        checks.append(test_given_probe)
    return checks


def checks_for(file: StudyFile, claim: Claim) -> dict[str, Check]:
    checks = {name_of(function): function for function in built_in_checks(file.study, claim)}
    for own in (own for own in own_checks_in(file.folder) if claim.kind in own.kinds):
        if checks.setdefault(name_of(own.function), own.function) is not own.function:
            raise StudyError(
                f"{file.path.name}: two checks that apply to it are named "
                f"{name_of(own.function)!r}; rename the one in {own.files[1].name}"
            )
    return checks


def check(*kinds: str) -> Callable[[CheckT], CheckT]:
    """Adds the decorated function to the checks that every claim of these kinds must pass.

    From a conftest.py, it applies to the studies in and below that folder.
    """
    if not kinds or not all(isinstance(kind, str) for kind in kinds):
        raise TypeError('name the kinds of claim to check, as in @probegate.check("decodable")')
    for kind in set(kinds) - set(KINDS):
        raise ValueError(f"unknown kind of claim {kind!r}. {nearest(kind, KINDS)}")

    def register(function: CheckT) -> CheckT:
        name, own = name_of(function), OwnCheck.of_caller(function, kinds)
        built_in = [name_of(each) for kind in kinds for each in KINDS[kind].checks]
        if name in ["refuted", "given_probe", *built_in]:
            raise ValueError(f"there is already a check named {name!r}")
        own_checks.registered[own.files[0], name, kinds] = own  # a reload replaces it
        return function

    return register
