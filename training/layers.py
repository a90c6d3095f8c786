"""Qwen3.5's layers under transformers' parameter names, arranged to train quickly on one CPU core."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.config import (
    CONV_TAPS,
    EXPERT_WIDTH,
    EXPERTS,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    NORM_EPS,
    ROPE_THETA,
    ROTARY_DIM,
    TOP_K,
)

CHUNK = 64  # the delta rule's; a sequence is a whole number of them
CAPACITY_STEP = 64


def linear(inputs: int, outputs: int, *, gain: float = 1) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


class Norm(nn.Module):
    """Qwen stores most norms' gains less one."""

    def __init__(self, width: int, *, offset: float = 1) -> None:
        super().__init__()
        self.offset = offset
        self.weight = nn.Parameter(torch.full((width,), 1.0 - offset))

    def forward(self, x: Tensor) -> Tensor:
        return unit_rms(x) * (self.offset + self.weight).to(x.dtype)


def unit_rms(x: Tensor, eps: float = NORM_EPS) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True).float() + eps).to(x.dtype)


class DeltaNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels = (2 + HEADS) * HEAD_DIM
        self.in_proj_qkv = linear(HIDDEN, channels)
        self.in_proj_z = linear(HIDDEN, HEADS * HEAD_DIM)
        self.in_proj_a = linear(HIDDEN, HEADS, gain=0.1)
        self.in_proj_b = linear(HIDDEN, HEADS, gain=0.1)
        self.conv1d = nn.Conv1d(channels, channels, CONV_TAPS, groups=channels, bias=False)
        # One head starts by forgetting within a token or two, and the other within tens.
        self.A_log = nn.Parameter(torch.linspace(0.5, -2.5, HEADS))
        self.dt_bias = nn.Parameter(torch.zeros(HEADS))
        self.norm = Norm(HEAD_DIM, offset=0)
        self.out_proj = linear(HEADS * HEAD_DIM, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        inputs = functional.pad(self.in_proj_qkv(x), (0, 0, CONV_TAPS - 1, 0))
        taps = self.conv1d.weight[:, 0].T.contiguous().to(x.dtype)  # PyTorch's own convolution is slower
        mixed = functional.silu(sum(inputs[:, tap : tap + x.shape[1]] * taps[tap] for tap in range(CONV_TAPS)))
        q, k, v = mixed.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2).split([1, 1, HEADS], dim=1)
        q = unit_rms(q, 1e-6 / HEAD_DIM) / HEAD_DIM
        k = unit_rms(k, 1e-6 / HEAD_DIM) * HEAD_DIM**-0.5
        log_decay = -self.A_log.exp() * functional.softplus(self.in_proj_a(x) + self.dt_bias)
        out = delta_rule(q, k, v, log_decay=log_decay.mT, beta=self.in_proj_b(x).sigmoid().mT)
        return self.out_proj(self.norm(out).transpose(1, 2).flatten(2) * functional.silu(self.in_proj_z(x)))


def delta_rule(q: Tensor, k: Tensor, v: Tensor, *, log_decay: Tensor, beta: Tensor) -> Tensor:
    """q, k: [seqs, 1, tokens, dim]; v: [seqs, heads, tokens, dim]; log_decay, beta: [seqs, heads, tokens]."""
    q, k, v, log_decay, beta = (x.unflatten(2, (-1, CHUNK)) for x in (q, k, v, log_decay, beta))
    total = log_decay.cumsum(-1)[..., None]
    between = (total - total.mT).clamp(-30, 0).exp() * torch.ones(CHUNK, CHUNK).tril()
    from_start, to_end = (x.clamp(min=-30).exp().to(v.dtype) for x in (total, total[..., -1:, :] - total))
    # Solving for a chunk's writes all at once leaves only the state to carry from chunk to chunk.
    system = (k @ k.mT) * between * beta[..., None]
    solve = torch.linalg.solve_triangular(system, torch.eye(CHUNK), upper=False, unitriangular=True).to(v.dtype)
    solve = solve * beta[..., None, :]
    fresh = solve @ v
    erased = (solve * from_start.mT) @ k
    state = v.new_zeros(*v.shape[:2], HEAD_DIM, HEAD_DIM)
    states = []
    writes = []
    chunks = (x.unbind(2) for x in (fresh, erased, k * to_end, from_start[..., -1:, :]))
    for chunk_fresh, chunk_erased, keys, decay in zip(*chunks, strict=True):
        states.append(state)
        writes.append(chunk_fresh - chunk_erased @ state if len(states) > 1 else chunk_fresh)
        state = state * decay + keys.mT @ writes[-1]
    within = ((q @ k.mT) * between.to(v.dtype)) @ torch.stack(writes, 2)
    return (within + (q * from_start) @ torch.stack(states, 2) if len(states) > 1 else within).flatten(2, 3)


class Attention(nn.Module):
    """Keys and queries are taken apart, so that only the positions that are learnt from need to ask."""

    def __init__(self) -> None:
        super().__init__()
        self.q_proj = linear(HIDDEN, 2 * HEADS * HEAD_DIM)
        self.o_proj = linear(HEADS * HEAD_DIM, HIDDEN)
        self.k_proj = linear(HIDDEN, HEAD_DIM)
        self.v_proj = linear(HIDDEN, HEAD_DIM)
        self.q_norm = Norm(HEAD_DIM)
        self.k_norm = Norm(HEAD_DIM)
        # Starting as a copy of whatever it attends to, attention is rewarded for looking back from the first step.
        nn.init.orthogonal_(self.v_proj.weight)
        self.o_proj.weight.data = self.v_proj.weight.data.T.repeat(1, HEADS)

    def keys_and_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return rotate(self.k_norm(self.k_proj(x)), positions), self.v_proj(x)

    def forward(self, x: Tensor, positions: Tensor, *, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """x: [seqs, queries, hidden]; keys, values: [seqs, keys, dim]; visible: bool[seqs, queries, keys]."""
        q, gate = self.q_proj(x).unflatten(-1, (HEADS, 2, HEAD_DIM)).unbind(-2)
        q = rotate(self.q_norm(q), positions[..., None]) * HEAD_DIM**-0.5
        scores = (q.flatten(1, 2) @ keys.mT).unflatten(1, (-1, HEADS))
        probabilities = (scores + ((~visible).to(scores.dtype) * -1e4)[:, :, None]).softmax(-1)
        return self.o_proj(((probabilities.flatten(1, 2) @ values).view_as(gate) * gate.sigmoid()).flatten(2))


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[..., None] * ROPE_THETA ** -(torch.arange(0, ROTARY_DIM, 2) / ROTARY_DIM)
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    real, imaginary, rest = x.split([ROTARY_DIM // 2, ROTARY_DIM // 2, HEAD_DIM - ROTARY_DIM], dim=-1)
    return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin, rest], dim=-1)


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_proj = linear(HIDDEN, EXPERT_WIDTH)
        self.up_proj = linear(HIDDEN, EXPERT_WIDTH)
        self.down_proj = linear(EXPERT_WIDTH, HIDDEN, gain=0.3)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(EXPERTS, 2 * EXPERT_WIDTH, HIDDEN) * HIDDEN**-0.5)
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, HIDDEN, EXPERT_WIDTH) * 0.3 * EXPERT_WIDTH**-0.5)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Return [tokens, top_k, hidden]. Each expert is padded to the busiest one's tokens, so none is dropped."""
        experts = chosen.flatten()
        arrivals = functional.one_hot(experts, EXPERTS).cumsum(0)
        capacity = (int(arrivals[-1].max()) // CAPACITY_STEP + 1) * CAPACITY_STEP
        destinations = experts * capacity + arrivals.gather(1, experts[:, None])[:, 0] - 1
        inputs = x.new_zeros(EXPERTS * capacity, HIDDEN).index_put((destinations.view_as(chosen),), x[:, None])
        gate, up = (inputs.view(EXPERTS, capacity, HIDDEN) @ self.gate_up_proj.mT).chunk(2, dim=-1)
        outputs = (functional.silu(gate) * up) @ self.down_proj.mT
        return functional.embedding(destinations.view_as(chosen), outputs.flatten(0, 1))


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = linear(HIDDEN, EXPERTS, gain=0.5)
        self.experts = Experts()
        self.shared_expert_gate = linear(HIDDEN, 1, gain=0.1)
        self.shared_expert = Mlp()
        self.imbalance = torch.zeros(())  # of the last call: 1 when the experts are equally busy

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, 1)
        scores = self.gate(flat).float()
        best, chosen = scores.topk(TOP_K)
        load = chosen.flatten().bincount(minlength=EXPERTS) / chosen.numel()
        self.imbalance = EXPERTS * (load * scores.softmax(-1).mean(0)).sum()
        routed = (self.experts(flat, chosen) * best.softmax(-1).to(x.dtype)[..., None]).sum(1)
        return routed.view_as(x) + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
