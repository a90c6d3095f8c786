"""Tells checkpoints of one shape apart, without reading much of them."""

import hashlib
import math

import numpy as np

from vllm_ironwood.checkpoint.files import find_contents
from vllm_ironwood.checkpoint.storage import Read, Storage

SAMPLE_BYTES = 4096
MOST_EXPERT_TENSORS = 256


def fingerprint(storage: Storage) -> str:
    """A digest of the start of every tensor, except that of the routed experts' only some are taken."""
    tensors = find_contents(storage).tensors
    experts = sorted(name for name in tensors if ".experts." in name)
    names = sorted(tensors.keys() - experts) + experts[:: 1 + len(experts) // MOST_EXPERT_TENSORS]
    reads = [
        Read(tensor.file, tensor.offset_bytes, np.empty(min(math.prod(tensor.shape), SAMPLE_BYTES), np.uint8))
        for tensor in map(tensors.__getitem__, names)
    ]
    storage.read([read for read in reads if read.out.size])
    return hashlib.sha256(b"".join(read.out.tobytes() for read in reads)).hexdigest()[:16]
