"""Every config key that transformers' or vLLM's code for our models reads is one that we read too, or know harmless."""

import ast
from importlib.util import find_spec
from pathlib import Path

from tests.oracle import DENSE, conditional_generation
from tests.small import small_config
from vllm_ironwood.specs.config import draft_fault, read_model
from vllm_ironwood.specs.flagship import VISION_CONFIG

MODEL_CODE = {
    "transformers": [f"models/{name}/modeling_{name}.py" for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next")],
    "vllm": [
        *(f"model_executor/models/{name}{part}.py" for name in ("qwen3_5", "qwen3_next") for part in ("", "_mtp")),
        *(f"model_executor/layers/mamba/gdn/{name}.py" for name in ("base", "qwen_gdn_linear_attn")),
        *(f"models/qwen3_5/{maker}/{name}.py" for maker in ("nvidia", "amd", "xpu") for name in ("model", "mtp")),
    ],
}
CONFIG_NAMES = ("config", "hf_config", "hf_text_config", "text_config", "vision_config")
CHANGES_NO_RESULT = {
    "only training uses it": "attention_dropout initializer_range output_router_logits router_aux_loss_coef",
    "it only keeps one row of the embedding out of training": "pad_token_id",
    "it chooses between implementations of one formula": "_attn_implementation",
    "vLLM's processor finds the placeholders by it": "image_token_id video_token_id",
    "it repeats hidden_size, to which the stored tower's shape is held": "out_hidden_size",
}


def keys_read(package, files):
    """Those in `config.key`, `getattr(config, "key")` and `hasattr(config, "key")`."""
    root = Path(find_spec(package).origin).parent
    keys = set()
    for node in (node for file in files for node in ast.walk(ast.parse((root / file).read_text()))):
        match node:
            case ast.Call(
                func=ast.Name("getattr" | "hasattr"), args=[owner, ast.Constant(str(key)), *_]
            ) | ast.Attribute(owner, key) if getattr(owner, "attr", getattr(owner, "id", None)) in CONFIG_NAMES:
                keys.add(key)
    return keys


def outcome(config):
    try:
        return read_model(config, with_vision=True), draft_fault(config)
    except ValueError:
        return "refused"


def is_read(key):
    """Whether some value of the key, in some part of a config, changes what we make of it."""
    for text in (small_config(), small_config() | DENSE):
        config = conditional_generation(text) | {"vision_config": VISION_CONFIG}
        usual = outcome(config)
        assert usual != "refused"
        for value in (True, False, 2):
            changes = [{part: config[part] | {key: value}} for part in ("text_config", "vision_config")]
            if any(outcome(config | change) != usual for change in (*changes, {key: value})):
                return True
    return False


def test_each_key_that_their_models_read_is_honoured_refused_or_listed_as_harmless():
    theirs = set().union(*(keys_read(package, files) for package, files in MODEL_CODE.items()))
    assert {"norm_topk_prob", "linear_allow_neg_eigval", "is_causal", "mtp_num_hidden_layers", "depth"} <= theirs
    assert {key for key in theirs if not is_read(key)} == set(" ".join(CHANGES_NO_RESULT.values()).split())
