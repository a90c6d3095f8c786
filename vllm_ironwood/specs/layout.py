"""How the devices are grouped, and which groupings a model allows."""

from dataclasses import dataclass

from vllm_ironwood.specs.formats import SCALE_BLOCK
from vllm_ironwood.specs.model import ModelSpec


@dataclass(frozen=True)
class Layout:
    """Each rank has its own requests, and shards the heads over its devices. The experts are sharded over all."""

    ranks: int
    tp: int = 1  # devices in a rank

    def __str__(self) -> str:
        return f"DP {self.ranks} x TP {self.tp}"

    @property
    def devices(self) -> int:
        return self.ranks * self.tp

    @property
    def shards_tokens(self) -> bool:
        """Whether, between layers, each device holds a shard of its rank's tokens. See `parallel/rank.py`."""
        return self.ranks > 1 or self.tp == 1

    def splits_mlp(self, model: ModelSpec) -> bool:
        """A shared expert stays whole where it can run on the device's own tokens, with no collective."""
        return self.tp > 1 and not (model.experts and self.shards_tokens)

    def check(self, model: ModelSpec, *, split_ranks: int = 1) -> None:
        if self.ranks % split_ranks:
            raise ValueError(
                f"--prefill-context-parallel-size {split_ranks} splits a prompt over that many data-parallel ranks, "
                f"and {self} has {self.ranks}; make --data-parallel-size a multiple of it."
            )
        if split_ranks > 1 and model.delta_net.key_dim != model.delta_net.value_dim:
            raise ValueError(
                "Splitting a prompt needs linear attention keys and values of one width; "
                "remove --prefill-context-parallel-size."
            )
        if fault := self._fault(model):
            others = " or ".join(f"-dp {other.ranks} -tp {other.tp}" for other in layouts_for(model, self.devices))
            remedy = others or f"a number of devices that divides {model.experts.count if model.experts else 1}"
            raise ValueError(f"{fault}; use {remedy}.")

    def _fault(self, model: ModelSpec) -> str | None:
        delta_net = model.delta_net
        if model.experts and model.experts.count % self.devices:
            return f"Cannot split {model.experts.count} experts over {self.devices} devices"
        for name, heads in (("attention", model.attention.heads), ("linear-attention value", delta_net.value_heads)):
            if heads % self.tp:
                return f"Cannot split {heads} {name} heads over {self.tp} devices"
        for name, heads in (("KV", model.attention.kv_heads), ("linear-attention key", delta_net.key_heads)):
            if heads % self.tp and self.tp % heads:
                return f"Cannot split or repeat {heads} {name} heads over {self.tp} devices"
        widths = model.attention.head_dim, delta_net.key_dim, delta_net.value_dim
        if self.tp > 1 and model.quantization.method and any(width % SCALE_BLOCK for width in widths):
            return f"Cannot split quantised heads that are not made of whole blocks of {SCALE_BLOCK}"
        return None


def layouts_for(model: ModelSpec, devices: int) -> list[Layout]:
    """All that cover the devices and suit the model, from the most ranks to the fewest."""
    layouts = (Layout(devices // tp, tp) for tp in range(1, devices + 1) if devices % tp == 0)
    return [layout for layout in layouts if not layout._fault(model)]
