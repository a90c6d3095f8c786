"""`--speculative-config`: we draft with the checkpoint's own head, and in no other way."""

from vllm.engine.arg_utils import EngineArgs

from vllm_ironwood.plugin.config.refusals import Refusals

METHODS = ("mtp", "qwen3_5_mtp", "qwen3_next_mtp")  # the last two are older names, which Qwen's model cards use
DRAFTS = range(1, 6)
EXAMPLE = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""


def refuse_other_speculation(args: EngineArgs, refusals: Refusals) -> None:
    """Before vLLM goes to fetch another method's model. `flag_support.py` has the config's other keys."""
    flags = {"method": args.spec_method, "model": args.spec_model, "num_speculative_tokens": args.spec_tokens}
    given = {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    given |= {key: value for key, value in flags.items() if value is not None}
    if not given and args.speculative_config is None:
        return
    if (method := given.get("method")) not in METHODS:
        refusals.add(f"vllm-ironwood lacks the speculative method {method!r}; use {EXAMPLE}.")
    if (drafts := given.get("num_speculative_tokens")) not in DRAFTS:
        refusals.add(f"vllm-ironwood cannot use num_speculative_tokens {drafts!r}; use {DRAFTS[0]} to {DRAFTS[-1]}.")
    if args.spec_model is not None:
        refusals.add("Remove --spec-model: in vllm-ironwood drafts come from the checkpoint's own head.")
