"""Which of a model's matrices are in which format. A matrix goes by the path of its field in `QwenWeights`."""

from dataclasses import dataclass, field

from vllm_ironwood.specs.formats import UNQUANTISED, Encoding, Format

HEAD = "vocabulary.head"
MLP = tuple(f"feed_forward.{name}" for name in ("gate", "up", "down"))  # a dense model's
EXPERTS = tuple(f"feed_forward.experts.{name}" for name in ("gate", "up", "down"))
DRAFT = "draft."


@dataclass(frozen=True)
class Quantization:
    """A matrix's layers are one stack, which the devices hold in one form: see `Deployment.form`."""

    method: str | None = None
    declared: tuple[Encoding, ...] = ()  # all that the config speaks of; the files may use no other
    stored: dict[str, tuple[Encoding, ...]] = field(default_factory=dict, hash=False)  # by layer, if any is quantised
    kept: dict[str, Format] = field(default_factory=dict, hash=False)  # of the quantised stacks that kernels can take
    # Of the cache that stored scales for keys and values were calibrated for. Most programs do not depend on it.
    kv_format: str | None = field(default=None, repr=False)

    def held(self, path: str) -> Format:
        return self.kept.get(path, Format.PLAIN)

    def encoding(self, path: str, layer: int) -> Encoding:
        return self.stored[path][layer] if path in self.stored else UNQUANTISED

    @property
    def scales_head(self) -> bool:
        """Whether the head has a scale for all of it, or for each row."""
        return self.encoding(HEAD, 0).format in (Format.NVFP4, Format.FP8_TENSOR, Format.FP8_CHANNEL)

    @property
    def of_draft(self) -> "Quantization":
        """The formats of the draft head's layer, as those of a model of its own."""
        kept = {path.removeprefix(DRAFT): format for path, format in self.kept.items() if path.startswith(DRAFT)}
        return Quantization(self.method, kept=kept)


def is_expert(path: str) -> bool:
    return path.removeprefix(DRAFT) in EXPERTS
