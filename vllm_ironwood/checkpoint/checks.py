"""Stored values that would be misread with no error. Each check returns the fault and its remedy, or None."""

import numpy as np

from vllm_ironwood.specs import Encoding, Format

SEVENS = 0x77777777  # words of 4-bit numbers
EIGHTS = 0x88888888
SAMPLE_WORDS = 128
MEAN_ZERO_POINT = 7.5  # since weights are centred on zero
MOST_DRIFT = 0.85  # to drift this far, the weights' mean would be 0.3 deviations off


def cache_scale_fault(scales: np.ndarray) -> str | None:
    if np.isfinite(scales).all() and scales.min() > 0:
        return None
    return "is no usable scale; calibrate the checkpoint again, or remove --kv-cache-dtype"


def order_fault(groups: np.ndarray, *, in_order: np.ndarray) -> str | None:
    """With activation order, each input names its group."""
    if np.array_equal(groups, in_order) or np.array_equal(np.sort(groups), in_order):
        return None
    return "does not deal the inputs evenly to the groups; if desc_act is false, remove the g_idx tensors"


def zero_point_fault(words: np.ndarray, *, encoding: Encoding) -> str | None:
    """GPTQ's first version stores each zero point less one, and some tools label the second version as the first."""
    if encoding.symmetric:  # the zero point is then 8 under any label
        is_middle = (words == words[0]).all() and words[0] in (SEVENS, EIGHTS)
        return None if is_middle else 'has other zero points than symmetric weights do; set "sym": false in the config'
    if len(words) < SAMPLE_WORDS:
        return None
    sample = words[:: len(words) // SAMPLE_WORDS]
    mean = (sample[:, None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15).mean()
    if encoding.format is Format.GPTQ and mean + 1 > MEAN_ZERO_POINT + MOST_DRIFT:
        return 'has the zero points of GPTQ v2; set "checkpoint_format": "gptq_v2" in quantization_config'
    if encoding.format is Format.GPTQ_V2 and mean < MEAN_ZERO_POINT - MOST_DRIFT:
        return 'has the zero points of GPTQ v1; set "checkpoint_format": "gptq" in quantization_config'
    return None
