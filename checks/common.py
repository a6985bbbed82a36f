"""The checks that several kinds of claim share."""

from probegate.checks.bootstrap import test_bootstrap
from probegate.checks.capture_audit import test_capture_audit
from probegate.checks.embedding_floor import test_embedding_floor
from probegate.checks.layer_sweep import test_layer_sweep
from probegate.checks.permutation import test_permutation
from probegate.checks.random_features import test_random_features
from probegate.checks.random_vectors import test_random_vectors
from probegate.checks.shuffled_labels import test_shuffled_labels
from probegate.checks.split_leakage import test_split_leakage
from probegate.checks.steering_audit import test_steering_audit
from probegate.probes.study.claims import Check
from probegate.probes.study.schema import Study

_CAPTURE: list[Check] = [test_capture_audit, test_split_leakage, test_embedding_floor]
_CONTROLS: list[Check] = [test_shuffled_labels, test_random_vectors]
STEERING_CHECKS: list[Check] = [test_capture_audit, test_steering_audit]
AUDITS = {*_CAPTURE, *_CONTROLS, *STEERING_CHECKS}  # they must pass even for a refutation


def probe_checks(study: Study) -> list[Check]:
    """Those that show a label to be decodable. Stored activations may have no embedding layer."""
    capture = _CAPTURE if study.model else _CAPTURE[:-1]
    tests: list[Check] = [test_permutation, test_random_features, test_bootstrap]
    return [*capture, test_layer_sweep, *_CONTROLS, *tests]
