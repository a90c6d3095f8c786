"""The TurboQuant formats of a page, by their names in `--kv-cache-dtype`. docs/turboquant.md describes them."""

from dataclasses import dataclass

FP8_BITS = 8


@dataclass(frozen=True)
class Stage:
    """One approximation of a vector: a code for each of its rotated coordinates, and a float32 scale."""

    bits: int
    index: int  # among a token's scales
    first_bit: int  # among a coordinate's bits

    @property
    def fields(self) -> tuple[int, ...]:
        """The widths of a code's pieces, highest first. Each divides a byte."""
        return tuple(width for width in (8, 4, 2, 1) if self.bits & width)

    @property
    def midpoint(self) -> float:
        """Evenly spaced levels are their codes less this. FP8 has its own sign."""
        return 0 if self.bits == FP8_BITS else (2**self.bits - 1) / 2


@dataclass(frozen=True)
class Codec:
    key_bits: int
    value_bits: int
    qjl: bool = False  # whether a key has one more bit for each coordinate, which encodes what the others missed

    @property
    def keys(self) -> Stage:
        return Stage(self.key_bits, 0, 0)

    @property
    def values(self) -> Stage:
        return Stage(self.value_bits, 1, self.key_bits)

    @property
    def residuals(self) -> Stage:
        return Stage(1, 2, self.key_bits + self.value_bits)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (self.keys, self.values, self.residuals)[: 2 + self.qjl]

    @property
    def bits(self) -> int:
        """Of a key's coordinate and a value's together."""
        return sum(stage.bits for stage in self.stages)


CODECS = {
    "turboquant_k8v4": Codec(FP8_BITS, 4),
    "turboquant_4bit_nc": Codec(4, 4),
    "turboquant_k3v4_nc": Codec(3, 4),
    "turboquant_3bit_nc": Codec(3, 3),
    "turboquant_3bit_qjl": Codec(2, 3, qjl=True),
    "turboquant_2p5bit": Codec(3, 2),
}
