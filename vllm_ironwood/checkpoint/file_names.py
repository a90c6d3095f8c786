"""What a file's name says about it. Names are paths within the checkpoint's folder."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

INDEX_FILE = "model.safetensors.index.json"
WHOLE_FILE = "model.safetensors"
SHARD = re.compile(r"(?P<stem>.*?)(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<ending>\D.*)")
TRAINING_STATE = re.compile(r"optimizer|scheduler|scaler|rng_state|random_states|training_args|value_head")
DRAFT_FILE = re.compile(r"(?<![a-z])mtp(?![a-z])", re.IGNORECASE)


class NoWeights(ValueError):
    """There are no weights in any format, as in a folder that holds only a config."""


class ShardSet(NamedTuple):
    """Files that are named like model-00001-of-00094.safetensors."""

    present: list[str]
    missing: list[str]


def model_files(files: Iterable[str]) -> list[str]:
    """Those that may hold the model's tensors though no index lists them."""
    return sorted(
        file
        for file in files
        if file.endswith(".safetensors")
        and "/" not in file
        and not file.startswith("adapter")
        and not TRAINING_STATE.match(file)
    )


def shard_sets(files: Iterable[str]) -> list[ShardSet]:
    """The sets of the model's shards. A draft head's own are left out."""
    groups: dict[tuple[str, str, str], list[re.Match[str]]] = {}
    for file in sorted(files):
        if (shard := SHARD.fullmatch(file)) and not DRAFT_FILE.search(file):
            groups.setdefault((shard["stem"], shard["count"], shard["ending"]), []).append(shard)
    sets = []
    for (stem, count, ending), shards in groups.items():
        numbers = {int(shard["number"]) for shard in shards}
        first = 0 if 0 in numbers else 1
        digits = len(shards[0]["number"])
        absent = [number for number in range(first, first + int(count)) if number not in numbers]
        missing = [f"{stem}{number:0{digits}}-of-{count}{ending}" for number in absent]
        sets.append(ShardSet([shard.string for shard in shards], missing))
    return sets


def why_no_model(location: str, files: Collection[str]) -> ValueError:
    """The error for a folder in which no safetensors file may hold the model."""
    weights = [file for file in sorted(files) if not TRAINING_STATE.match(file.rpartition("/")[2])]
    remedies = {
        r"(?!adapter)[^/]*\.(bin|pt|pth)": (
            "in PyTorch's format; load the model with transformers, and serve what save_pretrained() then writes"
        ),
        r"adapter[^/]*\.(safetensors|bin)": (
            "an adapter; merge it into its base model with PEFT's merge_and_unload(), and serve what "
            "save_pretrained() then writes"
        ),
        r".*\.gguf": (
            "in the GGUF format; serve the safetensors checkpoint that it was made from, or convert it back to one"
        ),
        r".*/.*\.(safetensors|bin)": "in a subfolder; serve that folder, with the config and the tokenizer in it",
    }
    for pattern, remedy in remedies.items():
        for file in weights:
            if re.fullmatch(pattern, file):
                return ValueError(f"{location} holds no .safetensors file of a whole model. {file} is {remedy}.")
    return NoWeights(f"{location} holds no .safetensors file; add the weights, or pass --load-format dummy.")
