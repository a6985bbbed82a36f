"""The kinds of claim, and the keys of each."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    computed_field,
    model_validator,
)

from probegate.probes import limits
from probegate.probes.errors import StudyError
from probegate.probes.study.sites import Position, Section
from probegate.probes.study.template import Template


def _magnitudes(alphas: tuple[float, ...]) -> tuple[float, ...]:
    if not any(alphas):
        raise ValueError("give at least one value other than 0")
    return tuple(sorted({abs(alpha) for alpha in alphas} - {0}))


Layer = Annotated[StrictInt, Field(ge=0)]
Count = Annotated[StrictInt, Field(ge=1)]
NewTokens = Annotated[StrictInt, Field(ge=1, le=limits.NEW_TOKENS)]
Floor = Annotated[float, Field(ge=0.5, lt=1)]
_ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
_Positive = Annotated[float, Field(gt=0)]
Costs = Annotated[tuple[_Positive, ...], Field(min_length=1, max_length=20), _ONE_OR_MANY]
# Both signs are always run, and so is zero.
Alphas = Annotated[
    tuple[float, ...],
    Field(min_length=1, max_length=50),
    _ONE_OR_MANY,
    AfterValidator(_magnitudes),
]
Direction = Annotated[str, Field(pattern=r"^(probe|mean_difference|top_k|.+\.npy)$")]
LinearProbe = Literal["logistic", "l1", "top_k", "mass_mean"]
AnyProbe = LinearProbe | Literal["mlp"]
Gain = Annotated[float, Field(ge=0, lt=0.5)]
CAUSAL_ALPHAS = (0.4, 1.0)


class Claim(Section):
    kind: str
    statement: str = ""
    expect: Literal["pass", "fail"] = "pass"
    position: Position = "last"
    probe: str = "logistic"
    C: Costs = (0.01, 1.0)
    k: Count = 10
    split: Literal["auto", "cross_validation", "holdout"] = "auto"
    resamples: StrictInt = Field(default=10_000, ge=1_000, le=limits.RESAMPLES)

    def named_layers(self) -> list[int]:
        """Layers that the model must have, so that a wrong one is refused before any work."""
        return []

    def probed_layers(self, available: list[int]) -> list[int]:
        return self.named_layers()


class ProbeClaim(Claim):
    layers: Literal["all"] | Annotated[tuple[Layer, ...], Field(min_length=1)] = "all"
    min_auroc: Floor = 0.7
    min_concordance: Floor = 0.7  # the floor when the target is continuous
    permutations: StrictInt = Field(default=999, ge=99, le=limits.PERMUTATIONS)

    def named_layers(self) -> list[int]:
        return [] if self.layers == "all" else sorted(set(self.layers))

    def probed_layers(self, available: list[int]) -> list[int]:
        return available if self.layers == "all" else sorted(set(self.layers))


class Decodable(ProbeClaim):
    kind: Literal["decodable"]
    probe: AnyProbe | Annotated[str, Field(pattern=r"\.(npy|safetensors)$")] = "logistic"

    @property
    def has_given_probe(self) -> bool:
        return "." in self.probe


class Localized(ProbeClaim):
    kind: Literal["localized"]
    probe: Literal["top_k"] = "top_k"
    margin: Gain = 0.1
    share: float = Field(default=0.7, gt=0, le=1)


class BeyondSurface(ProbeClaim):
    kind: Literal["beyond_surface"]
    probe: AnyProbe = "logistic"
    margin: Gain = 0.02


class Generalizes(ProbeClaim):
    kind: Literal["generalizes"]
    probe: AnyProbe = "logistic"
    sources: Annotated[tuple[str, ...], Field(min_length=1)] | None = None  # default: each one


class Learned(ProbeClaim):
    kind: Literal["learned"]
    probe: AnyProbe = "logistic"
    margin: Gain = 0.02
    twins: (
        Annotated[StrictInt, Field(ge=2, le=20)] | Annotated[tuple[str, ...], Field(min_length=2)]
    ) = 3


class Saturates(ProbeClaim):
    kind: Literal["saturates"]
    probe: AnyProbe = "logistic"
    by_layer: Layer | None = None
    by_depth: float | None = Field(default=None, ge=0, lt=1)
    share: float = Field(default=0.95, gt=0, le=1)

    @model_validator(mode="after")
    def _has_one_depth(self) -> Self:
        if (self.by_layer is None) == (self.by_depth is None):
            raise ValueError("give either by_layer or by_depth")
        return self

    def last_early_layer(self, available: list[int]) -> int:
        if self.by_layer is not None:
            return self.by_layer
        return int((self.by_depth or 0) * available[-1] + 1e-9)

    def probed_layers(self, available: list[int]) -> list[int]:
        """`layers` can narrow the early layers, but never hide a deeper one."""
        last = self.last_early_layer(available)
        early = [layer for layer in super().probed_layers(available) if layer <= last]
        deeper = [layer for layer in available if layer > last]
        if not early or not deeper:
            raise StudyError(
                f"it needs a layer up to {last} and a deeper one to compare, but the layers run "
                f"from {(early + deeper)[0]} to {available[-1]}"
            )
        return early + deeper


class SteeringClaim(Claim):
    probe: LinearProbe = "logistic"
    layer: Layer
    direction: Direction = "mean_difference"
    C: Costs = (1.0,)
    alphas: Alphas
    absolute_alphas: StrictBool = False
    when: Literal["prefill", "every_step"] = "prefill"
    prompts: StrictInt = Field(default=32, ge=5, le=10_000)

    @model_validator(mode="after")
    def _has_few_enough_trials(self) -> Self:
        directions = 1 + getattr(self, "random_directions", 5)
        if (trials := 2 * self.prompts * len(self.alphas) * directions) > limits.TRIALS:
            raise ValueError(
                f"its prompts, alphas and directions make up to {trials:,} trials, and the limit "
                f"is {limits.TRIALS:,}"
            )
        return self

    def named_layers(self) -> list[int]:
        return [self.layer]


class Steers(SteeringClaim):
    kind: Literal["steers"]
    target: str = Field(min_length=1)
    controls: (
        Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(min_length=3)] | None
    ) = None
    effect: Literal["raise", "lower"] = "raise"
    margin: float = Field(default=0.25, gt=0)
    max_kl: float = Field(default=0.1, gt=0)
    alphas: Alphas = (0.05, 0.1, 0.2, 0.4)
    random_directions: StrictInt = Field(default=50, ge=50, le=10_000)


class FlipClaim(SteeringClaim):
    """A claim about whether the generated behaviour changes."""

    margin: float = Field(default=0.1, gt=0, lt=1)
    max_new_tokens: NewTokens | None = None  # default: that of [labels]


class Causal(FlipClaim):
    kind: Literal["causal"]
    max_kl: float = Field(default=0.1, gt=0)
    alphas: Alphas = CAUSAL_ALPHAS
    when: Literal["prefill", "every_step"] = "every_step"
    random_directions: StrictInt = Field(default=19, ge=19, le=10_000)


class Inert(FlipClaim, ProbeClaim):
    kind: Literal["inert"]
    direction: Direction = "probe"
    alphas: Alphas = (0.1, 0.5, 1.0, 2.0, 4.0)
    open_template: Template | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def also_tried(self) -> list[str]:
        """What a sceptic would try next, unless the claim names its direction or its timing."""
        rivals = {"direction": ["mean_difference"], "when": ["every_step", "ablation"]}
        return [name for key in rivals if key not in self.model_fields_set for name in rivals[key]]

    @model_validator(mode="after")
    def _probes_its_own_layer(self) -> Self:
        if "layers" in self.model_fields_set:
            raise ValueError("an inert claim is about one layer: give layer, not layers")
        return self

    def probed_layers(self, available: list[int]) -> list[int]:
        return [self.layer]


AnyClaim = Annotated[
    Decodable
    | Saturates
    | Localized
    | BeyondSurface
    | Generalizes
    | Learned
    | Steers
    | Causal
    | Inert,
    Field(discriminator="kind"),
]
