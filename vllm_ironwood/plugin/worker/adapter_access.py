"""What reading an adapter needs from vLLM's settings and from torch."""

import io
import zipfile

import ml_dtypes
import numpy as np
import torch

from vllm_ironwood.checkpoint.adapters.files import MOST_PICKLE_BYTES, PICKLE_FILE, Access


def adapter_access(*, cache_dir: str | None, token: bool | str | None) -> Access:
    return Access(cache_dir, token, _unpickle)


def _unpickle(content: bytes) -> dict[str, np.ndarray]:
    """With `weights_only`, torch builds tensors and plain containers, and runs nothing that the file names."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MOST_PICKLE_BYTES:
                raise MemoryError
        tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        return {str(name): _as_array(tensor.detach()) for name, tensor in tensors.items()}
    except Exception as fault:  # a damaged pickle can raise anything
        raise ValueError(
            f"{PICKLE_FILE} is damaged, or holds more than tensors ({type(fault).__name__}); "
            "save the adapter with safe_serialization=True."
        ) from None


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
