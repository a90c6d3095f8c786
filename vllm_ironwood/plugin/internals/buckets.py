"""Copies a bucket's small files to the folder in which vLLM looks for them."""

from pathlib import Path

from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.runai_utils import ObjectStorageModel
from vllm.transformers_utils.utils import is_cloud_storage

from vllm_ironwood.checkpoint.streamer import copy_small_files
from vllm_ironwood.plugin.internals.checks import require

require(ObjectStorageModel, "dir")


def fetch_from_buckets(args: EngineArgs) -> None:
    """Point `args` at local copies of the config and the tokenizer, as vLLM would a moment later.

    Its own copy rewrites files while other API servers read them, and meets a wrong path with a client's traceback.
    """
    copies = {}
    for url in {args.model, args.tokenizer or args.model}:
        if is_cloud_storage(url):
            copies[url] = ObjectStorageModel(url).dir
            names = copy_small_files(url, Path(copies[url]))
            needed = "config.json" if url == args.model else "tokenizer_config.json"
            if needed not in names and not args.hf_config_path:
                raise ValueError(f"{url} holds no {needed}; give the path of the folder that does.")
    if args.model in copies:
        args.served_model_name = args.served_model_name or args.model
        if args.load_format != "dummy":  # vLLM refuses that format beside a bucket's weights
            args.model_weights = args.model
    args.model = copies.get(args.model, args.model)
    args.tokenizer = copies.get(args.tokenizer, args.tokenizer)
