"""What the kinds of claim share. Each kind is a subclass, in a module of its own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt, model_validator

from probegate.probes import limits
from probegate.probes.errors import StudyError
from probegate.probes.study.sites import (
    Component,
    EachOf,
    Pool,
    Position,
    Section,
    Site,
)
from probegate.probes.verdicts import Finding

if TYPE_CHECKING:
    from probegate.probes.study.schema import Study

Check = Callable[..., Finding]  # its arguments are named for fixtures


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
VECTOR_SUFFIXES = (".npy", ".safetensors", ".pt", ".pth")
_FITTED = ("probe", "mean_difference", "top_k", "leace")
_DIRECTION = "|".join([*_FITTED, *(rf".+\{suffix}" for suffix in VECTOR_SUFFIXES), ".+/"])
Layers = Annotated[tuple[Layer, ...], Field(min_length=1)]
Sources = Annotated[tuple[str, ...], Field(min_length=1), _ONE_OR_MANY]
Gain = Annotated[float, Field(ge=0, lt=0.5)]


class VectorFile(Section):
    path: str = Field(min_length=1)
    key: str | None = None
    row: Layer | None = None


Direction = Annotated[str, Field(pattern=f"^({_DIRECTION})$")] | VectorFile


class Claim(Section, ABC):
    validated: ClassVar[tuple[str, ...]] = ("named_sites",)  # fixtures made before the model runs
    takes_weights: ClassVar[bool] = False  # whether `probe` may name a file
    kind: str
    statement: str = ""
    expect: Literal["pass", "fail"] = "pass"
    variants: Annotated[tuple[str, ...], Field(min_length=1)] | None = None  # default: each one
    position: Position = "last"
    probe: str = "logistic"
    C: Costs = (0.01, 1.0)
    k: Count = 10
    split: Literal["auto", "cross_validation", "holdout"] = "auto"
    resamples: StrictInt = Field(default=10_000, ge=1_000, le=limits.RESAMPLES)

    @abstractmethod
    def checks(self, study: "Study") -> list[Check]:
        """All must pass. The last one decides: only it can refute the claim."""

    @abstractmethod
    def sentence(self, study: "Study", probe: str) -> str:
        """What the checks really test, made from the settings. `probe` describes the probe."""

    @property
    def has_given_probe(self) -> bool:
        return self.takes_weights and self.probe.endswith((".npy", ".safetensors"))

    def other_variants(self) -> list[str]:
        """Those whose activations it reads, beside its own."""
        return []

    def runs_under(self, variant: str) -> bool:
        return variant in (self.variants or [variant]) and variant not in self.other_variants()

    def sides(self) -> list[Self]:
        """The claim, and any rival that reads sites of its own."""
        return [self]

    def positions(self) -> list[Position]:
        return [side.position for side in self.sides()]

    def site_at(self, layer: int) -> Site:
        return Site(layer, self.position)

    def sites(self, available: list[int]) -> list[Site]:
        first = int(self.site_at(0).component != "residual")  # layer 0 is no block
        if absent := sorted(set(self.named_layers()) - set(available[first:])):
            is_run = len(available) == available[-1] + 1
            known = f"{first} to {available[-1]}" if is_run else available
            raise StudyError(f"there is no layer {absent[0]}; the layers are {known}")
        return list(map(self.site_at, self.probed_layers(available[first:])))

    def input_files(self) -> list[str]:
        """Arrays that the claim reads. A report verifies only while they are unchanged."""
        return [self.probe] * self.has_given_probe

    def named_layers(self) -> list[int]:
        """Layers that the model must have, so that a wrong one is refused before any work."""
        return []

    def probed_layers(self, available: list[int]) -> list[int]:
        return self.named_layers()


class ProbeClaim(Claim):
    validated: ClassVar[tuple[str, ...]] = ("floor",)
    tunes_baselines: ClassVar[bool] = False
    layers: Literal["all"] | Layers = "all"
    min_auroc: Floor = 0.7
    min_concordance: Floor = 0.7  # the floor when the target is continuous
    permutations: StrictInt = Field(default=999, ge=99, le=limits.PERMUTATIONS)
    component: Component = "residual"
    pool: Pool = "mean"

    @model_validator(mode="after")
    def _pools_only_tokens(self) -> Self:
        if self.pool != "mean" and not any(isinstance(p, EachOf) for p in self.positions()):
            raise ValueError('pool needs a position such as { each = "answer" }')
        if self.pool != "mean" and self.has_given_probe:
            raise ValueError('a probe given as weights can only be tested with pool = "mean"')
        return self

    def site_at(self, layer: int) -> Site:
        pool = self.pool if isinstance(self.position, EachOf) else None
        return Site(layer, self.position, self.component, pool)

    def named_layers(self) -> list[int]:
        return [] if self.layers == "all" else sorted(set(self.layers))

    def probed_layers(self, available: list[int]) -> list[int]:
        return available if self.layers == "all" else sorted(set(self.layers))


class SteeringClaim(Claim):
    validated: ClassVar[tuple[str, ...]] = ("given_directions", "steering_sources")
    layer: Layer | Literal["auto"] | Layers
    direction: Direction = "mean_difference"
    rank: StrictInt = Field(default=1, ge=1, le=64)
    train: Sources | None = None
    test: Sources | None = None
    preserves: str | None = None
    max_loss: float = Field(default=0.05, gt=0)
    prompt_baseline: str | None = Field(default=None, min_length=1)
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

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if isinstance(self.position, EachOf):
            raise ValueError("a direction is fitted on one vector a row: use mean in place of each")
        if self.site_at(0).component != "residual":
            raise ValueError("steering changes the residual stream, so it takes no component")
        if self.direction == "leace" and self.rank > 1:
            raise ValueError('"leace" erases two classes with a rank of 1, and takes no other')
        if "max_loss" in self.model_fields_set and self.preserves is None:
            raise ValueError("max_loss needs preserves, the source on which the loss is measured")
        return self

    @property
    def direction_file(self) -> VectorFile | None:
        if isinstance(self.direction, VectorFile):
            return self.direction
        return None if self.direction in _FITTED else VectorFile(path=self.direction)

    @property
    def only_removes(self) -> bool:
        """A subspace has no one direction to add, and neither has an erasure."""
        return self.direction == "leace" or "rank" in self.model_fields_set

    @property
    def uses_pairs(self) -> bool:
        """Whether each row's two answers give the outcome."""
        return False

    @property
    def kl_limit(self) -> float:
        return math.inf

    @property
    def prompts_per_class(self) -> int:
        return self.prompts

    def input_files(self) -> list[str]:
        return [self.direction_file.path] if self.direction_file else []

    def named_layers(self) -> list[int]:
        if self.layer == "auto":
            return []
        return [self.layer] if isinstance(self.layer, int) else sorted(set(self.layer))

    def probed_layers(self, available: list[int]) -> list[int]:
        return self.named_layers() or available


class FlipClaim(SteeringClaim):
    """A claim about whether the generated behaviour changes."""

    margin: float = Field(default=0.1, gt=0, lt=1)
    max_new_tokens: NewTokens | None = None  # default: that of [labels]
