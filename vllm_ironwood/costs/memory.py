"""Where one device's HBM goes. It is arithmetic alone, so that programs can be compiled before a TPU is at hand."""

from collections.abc import Iterable
from dataclasses import dataclass

from vllm_ironwood.costs.references import reference_encoding_bytes, reference_step_bytes
from vllm_ironwood.costs.split import split_bytes
from vllm_ironwood.specs import GIB, ITEM_BYTES, LANES, ArraySpec, Deployment, WeightSpec

FIXED_RESERVE_BYTES = 1 * GIB  # the programs' code, and the runtime's own buffers
SAMPLER_BYTES_PER_LOGIT = 10  # a count, a bias and two flags
LIVE_LOGIT_COPIES = 6
FEWEST_SPARE_STATE_SLOTS = 2  # a cached state that is being read, and one that is being written


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes on one device. Both pools include their null entry, which no request gets."""

    weight_bytes: int
    reserve_bytes: int
    request_bytes: int
    state_slots: int
    state_slot_bytes: int
    pages: int
    page_bytes: int
    adapter_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        pool_bytes = self.state_slots * self.state_slot_bytes + self.pages * self.page_bytes
        return self.weight_bytes + self.adapter_bytes + self.reserve_bytes + self.request_bytes + pool_bytes

    def as_json(self) -> dict[str, int]:
        """With the keys that the commands' reports have."""
        keys = {"request_bytes": "seat_bytes", "state_slots": "slots", "state_slot_bytes": "slot_bytes"}
        given = {name: value for name, value in vars(self).items() if value or name != "adapter_bytes"}
        return {keys.get(name, name): value for name, value in given.items()}

    def __str__(self) -> str:
        adapters = f"{gib(self.adapter_bytes)} of adapters + " if self.adapter_bytes else ""
        return (
            f"{gib(self.weight_bytes)} of weights + {adapters}{gib(self.reserve_bytes)} reserved for programs + "
            f"{gib(self.request_bytes)} of replay buffers and requests' tables + "
            f"{gib(self.state_slots * self.state_slot_bytes)} in {self.state_slots:,} state slots + "
            f"{gib(self.pages * self.page_bytes)} in {self.pages:,} pages = {gib(self.total_bytes)}"
        )


def gib(count_bytes: float) -> str:
    return f"{count_bytes / GIB:.2f} GiB"


def plan_memory(deployment: Deployment, *, pages: int, state_slots: int) -> MemoryPlan:
    return MemoryPlan(
        weight_bytes=weight_bytes(deployment),
        reserve_bytes=reserve_bytes(deployment),
        request_bytes=request_bytes(deployment),
        state_slots=state_slots,
        state_slot_bytes=deployment.recurrent.state_slot_bytes,
        pages=pages,
        page_bytes=deployment.paged.page_bytes,
        adapter_bytes=adapter_bytes(deployment),
    )


def state_slots_with_caching(deployment: Deployment, *, budget_bytes: int | None) -> int:
    """Half as many again as `max_num_seqs`, or as many as leave pages for one request of the model's whole context.

    A conversation between turns keeps two states, and a state costs as much as 12,000 tokens of the 397B's FP8 pages.
    """
    needed = deployment.max_num_seqs + 1
    spare = deployment.max_num_seqs // 2
    if budget_bytes:
        pages = 1 + -(-deployment.model.max_positions // deployment.paged.page_tokens)
        rest = plan_memory(deployment, pages=pages, state_slots=needed)
        spare = min(spare, (budget_bytes - rest.total_bytes) // rest.state_slot_bytes)
    return needed + max(spare, FEWEST_SPARE_STATE_SLOTS)


def requests_that_fit(deployment: Deployment, plan: MemoryPlan, *, tokens: int) -> int:
    """On all ranks together."""
    pages = -(-tokens // deployment.paged.page_tokens)
    return deployment.ranks * min(deployment.max_num_seqs, (plan.pages - 1) // pages)


def held_bytes(deployment: Deployment, weights: Iterable[WeightSpec]) -> int:
    return sum(array.nbytes for weight in weights for array in weight.arrays(deployment.form_of(weight)).values())


def weight_bytes(deployment: Deployment, *, under: str = "") -> int:
    """Of the weights whose paths start with `under`."""
    return held_bytes(deployment, (weight for weight in deployment.weights if weight.path.startswith(under)))


def expert_bytes(deployment: Deployment) -> int:
    """The routed experts of all layers."""
    return weight_bytes(deployment, under="feed_forward.experts.")


def adapter_arrays(deployment: Deployment) -> list[ArraySpec]:
    """Every slot's, whether or not it holds an adapter."""
    if not (lora := deployment.lora):
        return []
    pairs = (lora.arrays(weight, deployment.dtype, slots=lora.slots) for weight in deployment.adaptable_weights)
    return [array for pair in pairs for array in pair]


def adapter_bytes(deployment: Deployment) -> int:
    return sum(array.nbytes for array in adapter_arrays(deployment))


def request_bytes(deployment: Deployment) -> int:
    """What running requests hold outside the pools."""
    own = deployment.max_num_seqs * (deployment.recurrent.request_bytes + 4 * deployment.page_table_columns)
    encoder_cache = deployment.encoder_cache_size // deployment.devices * deployment.model.hidden
    return own + SAMPLER_BYTES_PER_LOGIT * _logits(deployment) + encoder_cache * ITEM_BYTES[deployment.dtype]


def reserve_bytes(deployment: Deployment) -> int:
    """Room for the programs and their temporaries, were none of these ever freed within a layer."""
    model = deployment.shard
    widths = model.delta_net.conv_channels + 3 * model.delta_net.value_width + 3 * model.mlp_width + 4 * model.hidden
    own_tokens = 4 * deployment.max_tokens * widths
    copies = 2 + (model.experts.top_k if model.experts else 0)
    gathered_tokens = ITEM_BYTES[deployment.dtype] * deployment.ranks * deployment.max_tokens * copies * model.hidden
    step_bytes = own_tokens + gathered_tokens + 4 * LIVE_LOGIT_COPIES * _logits(deployment)
    step_bytes += reference_step_bytes(deployment) + split_bytes(deployment) + _adapter_step_bytes(deployment)
    encoder_bytes = encoding_bytes(deployment) + reference_encoding_bytes(deployment)
    scratch_bytes = max(step_bytes, encoder_bytes)  # one program runs at a time
    arriving_bytes = adapter_bytes(deployment)  # a step may fill every slot anew, while the one before it still runs
    return FIXED_RESERVE_BYTES + scratch_bytes + _transfer_bytes(deployment) + arriving_bytes


def _adapter_step_bytes(deployment: Deployment) -> int:
    """The widest update in float32, and the ranks before and after their mask."""
    if not (arrays := adapter_arrays(deployment)):
        return 0
    return 4 * deployment.max_tokens * max(2 * ranks + width for _, ranks, width in (array.shape for array in arrays))


def _transfer_bytes(deployment: Deployment) -> int:
    """A batch on its way to the host, one that arrives and one being written; and the blanks that fill a batch up."""
    if not (pages := deployment.pages_per_move):
        return 0
    return (3 * pages + 1) * deployment.paged.page_bytes + (3 + 1) * deployment.recurrent.state_slot_bytes


def _logits(deployment: Deployment) -> int:
    return deployment.total_seqs * deployment.padded_vocab // deployment.devices


def encoding_bytes(deployment: Deployment) -> int:
    """The vision tower's temporaries: every patch's key and value, as gathered and as laid out, and its own patches."""
    if not (spec := deployment.model.vision):
        return 0
    patches = deployment.patch_buckets[-1]
    own = patches // deployment.devices * 4 * (spec.patch_values + spec.mlp_width + 6 * spec.hidden)
    return own + patches * ITEM_BYTES[deployment.dtype] * (4 * spec.hidden + spec.heads * LANES)
