"""The arrays that hold one device's recurrent states and the updates not yet written to them."""

from dataclasses import dataclass

from vllm_ironwood.specs.arrays import LANES, SUBLANES, ArraySpec, round_up
from vllm_ironwood.specs.model import DeltaNetSpec, ModelSpec

DEFAULT_REPLAY_TOKENS = 16  # vLLM's, for --replayssm-buffer-len


def folded_shape(width: int) -> tuple[int, int]:
    """The shape of one token's `width` numbers, folded into whole tiles. A head of 128 takes one row."""
    return round_up(width, SUBLANES * LANES) // LANES, LANES


@dataclass(frozen=True)
class RecurrentLayout(DeltaNetSpec):
    layers: int
    replay_tokens: int  # the most tokens that a request may hold beyond its stored state
    state_dtype: str
    conv_dtype: str  # the activations' type

    @classmethod
    def of(
        cls, model: ModelSpec, *, state_dtype: str, conv_dtype: str, replay_tokens: int = DEFAULT_REPLAY_TOKENS
    ) -> "RecurrentLayout":
        return cls(
            layers=model.delta_net_layers,
            **vars(model.delta_net),
            replay_tokens=replay_tokens,
            state_dtype=state_dtype,
            conv_dtype=conv_dtype,
        )

    @property
    def head_ratio(self) -> int:
        """How many value heads share a key head."""
        return self.value_heads // self.key_heads

    @property
    def update_width(self) -> int:
        """One token's keys, corrected values and log decays."""
        return self.key_heads * self.key_dim + self.value_width + self.value_heads

    def state_slot_arrays(self, state_slots: int) -> dict[str, ArraySpec]:
        """The fields of `RecurrentCache` that hold a pool of recurrent states."""
        lead = (self.layers, state_slots)
        return {
            "states": ArraySpec((*lead, self.value_heads, self.key_dim, self.value_dim), self.state_dtype),
            "conv": ArraySpec((*lead, self.conv_taps - 1, *folded_shape(self.conv_channels)), self.conv_dtype),
        }

    def request_arrays(self, max_num_seqs: int) -> dict[str, ArraySpec]:
        """The fields of `RecurrentCache` that hold the replay buffers of `max_num_seqs` running requests."""
        lead = (self.layers, max_num_seqs, self.replay_tokens)
        return {
            "replay_updates": ArraySpec((*lead, *folded_shape(self.update_width)), "float32"),
            "replay_conv": ArraySpec((*lead, *folded_shape(self.conv_channels)), self.conv_dtype),
        }

    @property
    def state_slot_bytes(self) -> int:
        """One state in every layer."""
        return sum(spec.nbytes for spec in self.state_slot_arrays(1).values())

    @property
    def request_bytes(self) -> int:
        """One replay buffer in every layer."""
        return sum(spec.nbytes for spec in self.request_arrays(1).values())
