"""The stacks of matrices in one device's layers, and what each costs to hold and to multiply by."""

from dataclasses import dataclass

from vllm_ironwood.specs.chip import Chip
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.formats import Form
from vllm_ironwood.specs.quantization import EXPERTS, MLP

LOADING_ROWS = 128  # in Ironwood's schedules, a matrix takes as long to enter the matrix unit as this many tokens


@dataclass(frozen=True)
class Stack:
    form: Form
    matrices: int
    inputs: int
    outputs: int

    @property
    def size_bytes(self) -> int:
        return self.matrices * self.form.size_bytes(self.inputs, self.outputs)

    def token_seconds(self, chip: Chip) -> float:
        """To multiply one token by every matrix, at the peak rate."""
        peak = chip.fp8_flops_per_second if self.form.takes_fp8 else chip.bf16_flops_per_second
        return 2 * self.matrices * self.inputs * self.outputs / peak

    def stall_seconds(self, chip: Chip) -> float:
        """How much longer the matrix unit takes to load it than HBM to deliver it. Only 4 bits widened to 16 do."""
        return max(LOADING_ROWS * self.token_seconds(chip) - self.size_bytes / chip.hbm_bytes_per_second, 0)


def dense_stacks(deployment: Deployment) -> list[Stack]:
    model, form = deployment.share, deployment.form
    hidden, attention, delta_net = model.hidden, model.attention, model.delta_net
    query_width, kv_width = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    return [
        Stack(form("q_proj"), model.attention_layers, hidden, 2 * query_width),
        Stack(form("k_proj"), model.attention_layers, hidden, kv_width),
        Stack(form("v_proj"), model.attention_layers, hidden, kv_width),
        Stack(form("o_proj"), model.attention_layers, query_width, hidden),
        Stack(form("in_proj_qkv"), model.delta_net_layers, hidden, delta_net.qkv_width),
        Stack(form("in_proj_z"), model.delta_net_layers, hidden, delta_net.value_width),
        Stack(form("in_proj_b"), model.delta_net_layers, hidden, 2 * delta_net.value_heads),
        Stack(form("out_proj"), model.delta_net_layers, delta_net.value_width, hidden),
        Stack(form("gate"), model.layers, hidden, model.experts.count + 1 if model.experts else 0),
        *_swiglu(deployment, MLP, matrices=model.layers, width=model.mlp_width),
    ]


def expert_stacks(deployment: Deployment) -> list[Stack]:
    if not (experts := deployment.model.experts):
        return []
    matrices = deployment.model.layers * experts.count // deployment.devices
    return _swiglu(deployment, EXPERTS, matrices=matrices, width=experts.width)


def _swiglu(deployment: Deployment, modules: tuple[str, ...], *, matrices: int, width: int) -> list[Stack]:
    hidden, (gate, up, down) = deployment.model.hidden, map(deployment.form, modules)
    return [
        Stack(gate, matrices, hidden, width),
        Stack(up, matrices, hidden, width),
        Stack(down, matrices, width, hidden),
    ]
