"""The kinds of claim, and the keys of each."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from probegate.probes.study.sites import Position, Section

Layer = Annotated[StrictInt, Field(ge=0)]
Count = Annotated[StrictInt, Field(ge=1)]
Floor = Annotated[float, Field(ge=0.5, lt=1)]
_ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Claim(Section):
    kind: str
    statement: str = ""
    expect: Literal["pass", "fail"] = "pass"
    position: Position = "last"
    probe: Literal["logistic", "l1", "top_k"] = "logistic"
    C: Annotated[tuple[Annotated[float, Field(gt=0)], ...], _ONE_OR_MANY] = Field(
        default=(0.01, 1.0), min_length=1
    )
    k: Count = 10
    split: Literal["auto", "cross_validation", "holdout"] = "auto"
    resamples: StrictInt = Field(default=10_000, ge=1_000, le=100_000)

    def named_layers(self) -> list[int]:
        """Layers that the model must have, so that a wrong one is refused before any work."""
        return []

    def probed_layers(self, available: list[int]) -> list[int]:
        return self.named_layers()


class ProbeClaim(Claim):
    layers: Literal["all"] | Annotated[tuple[Layer, ...], Field(min_length=1)] = "all"
    min_auroc: Floor = 0.7
    permutations: StrictInt = Field(default=999, ge=99, le=100_000)

    def named_layers(self) -> list[int]:
        return [] if self.layers == "all" else sorted(set(self.layers))

    def probed_layers(self, available: list[int]) -> list[int]:
        return available if self.layers == "all" else sorted(set(self.layers))


class Decodable(ProbeClaim):
    kind: Literal["decodable"]


class Saturates(ProbeClaim):
    kind: Literal["saturates"]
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
            raise ValueError(
                f"it needs a layer up to {last} and a deeper one to compare, but the layers run "
                f"from {(early + deeper)[0]} to {available[-1]}"
            )
        return early + deeper


AnyClaim = Annotated[Decodable | Saturates, Field(discriminator="kind")]
