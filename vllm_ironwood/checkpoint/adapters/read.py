"""From a path to an `Adapter`, or to one ValueError that says what is wrong with it."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import jax.numpy as jnp
import numpy as np

from vllm_ironwood.checkpoint.adapters.config import parse_config
from vllm_ironwood.checkpoint.adapters.files import Access, NoAdapter, open_adapter
from vllm_ironwood.checkpoint.adapters.pairs import Pair, find_pairs
from vllm_ironwood.checkpoint.adapters.stacks import stack_updates
from vllm_ironwood.specs import Adapter, Deployment, Layout, LowRank, ModelSpec
from vllm_ironwood.specs.lora import ADAPTABLE
from vllm_ironwood.specs.weights import weights_of

REFUSED = "Cannot serve the adapter"  # how every refusal starts
# Of the product of a pair's Frobenius norms, which bounds how much its update can lengthen a vector. An infinity inside
# a layer would reach the other requests of a kernel's tile, and a layer's three updates in a row stay below 1e38.
MOST_GAIN = 1e6
SAFETENSORS_ONLY = Access()


def read_adapter(path: str, deployment: Deployment, access: Access = SAFETENSORS_ONLY) -> Adapter:
    assert deployment.lora
    weights = deployment.adaptable_weights
    dtype = jnp.dtype(deployment.dtype)
    with _naming(path), open_adapter(path, access) as files:
        pairs = find_pairs(files.header, parse_config(files.config), weights, max_rank=deployment.lora.rank)
        tensors = files.read()
        updates = {matrix: _update(pair, tensors, dtype) for matrix, pair in pairs.items()}
    stacks = {weight.path: stack_updates(weight, updates, deployment.lora, dtype) for weight in weights}
    return Adapter(_key(updates), stacks)


def check_adapter(path: str, model: ModelSpec, access: Access, *, max_rank: int) -> None:
    """All that shows without the tensors' values, and without the devices."""
    weights = weights_of(model, Layout(1), with_draft=False, with_kv_scales=False)
    adaptable = [weight for weight in weights if weight.path in ADAPTABLE]
    with _naming(path), open_adapter(path, access) as files:
        find_pairs(files.header, parse_config(files.config), adaptable, max_rank=max_rank)


def _update(pair: Pair, tensors: Mapping[str, np.ndarray], dtype: np.dtype) -> LowRank:
    with np.errstate(over="ignore", invalid="ignore"):
        a = tensors[pair.a].astype(np.float32)
        b = tensors[pair.b].astype(np.float32).T * np.float32(pair.scale)
        gain = 1.0
        for name, half in (pair.a, a), (pair.b, b):
            if not np.isfinite(half).all():
                raise ValueError(f"{name} holds NaN or infinity in {dtype.name}; take an earlier training checkpoint.")
            gain *= max(float(np.sqrt(np.square(half).sum())), 1)  # the first product alone must not overflow either
    if gain > MOST_GAIN:
        raise ValueError(
            f"{pair.a} and its lora_B could scale a vector by {gain:.3g}, and the limit is {MOST_GAIN:g}; check "
            "lora_alpha, or take a checkpoint from before the training diverged."
        )
    return LowRank(a.astype(dtype), b.astype(dtype))


def _key(updates: Mapping[str, LowRank]) -> str:
    """It comes before padding and sharding, so servers with other layouts or limits agree on it."""
    digest = hashlib.sha256()
    for matrix, (a, b) in sorted(updates.items()):
        digest.update(f"{matrix} {a.dtype.name} {a.shape} {b.shape}".encode())
        digest.update(a.tobytes())
        digest.update(b.tobytes())
    return digest.hexdigest()


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except NoAdapter as fault:
        raise NoAdapter(f"{REFUSED} at {path:.300}. {fault}") from None
    except ValueError as fault:
        raise ValueError(f"{REFUSED} at {path:.300}. {fault}") from None
    except (OSError, RuntimeError, TypeError) as fault:  # no permission, no such home folder, a header's odd types
        raise ValueError(f"{REFUSED} at {path:.300}. Its files cannot be read ({fault}); check them.") from None
