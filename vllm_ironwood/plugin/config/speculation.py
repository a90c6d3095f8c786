"""`--speculative-config`: we draft with the checkpoint's own head, and in no other way."""

from typing import Annotated, Literal, TypedDict, get_args

from vllm.engine.arg_utils import EngineArgs

from vllm_ironwood.plugin.config.refusals import Refusals
from vllm_ironwood.plugin.config.validation import find_faults

Method = Literal["mtp", "qwen3_5_mtp", "qwen3_next_mtp"]  # the last two are older names, which Qwen's model cards use
NumDrafts = Literal[1, 2, 3, 4, 5]
MAX_DRAFTS: int = max(get_args(NumDrafts))
EXAMPLE = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""


class Speculation(TypedDict):
    method: Annotated[Method, f"vllm-ironwood lacks the speculative method $value; use {EXAMPLE}."]
    num_speculative_tokens: Annotated[NumDrafts, "vllm-ironwood cannot use $key $value; use 1 to 5."]


def refuse_other_speculation(args: EngineArgs, refusals: Refusals) -> None:
    """Before vLLM goes to fetch another method's model. `flag_support.py` has the config's other keys."""
    flags = {"method": args.spec_method, "model": args.spec_model, "num_speculative_tokens": args.spec_tokens}
    given = {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    given |= {key: value for key, value in flags.items() if value is not None}
    if given or args.speculative_config is not None:
        ours = {key: given.get(key) for key in Speculation.__annotations__}
        refusals.add(*find_faults(Speculation, ours, "--speculative-config"))
    if args.spec_model is not None:
        refusals.add("Remove --spec-model: in vllm-ironwood drafts come from the checkpoint's own head.")
