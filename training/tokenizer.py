"""One token for each byte, each word of the generated chats and each end of a turn."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from training.chats import VOCABULARY

BYTES = 256
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
VOCAB = BYTES + len(VOCABULARY) + 2
TURN_END_ID = VOCAB - 1
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tokenizer() -> Tokenizer:
    byte_ids = {byte: token for token, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(byte_ids, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    # transformers rebuilds any Qwen3.5 tokenizer with Qwen's own splitting rules, which added tokens bypass.
    tokenizer.add_tokens(list(VOCABULARY))
    tokenizer.add_special_tokens([TURN_START, TURN_END])
    return tokenizer


def write_tokenizer(folder: Path) -> None:
    make_tokenizer().save(str(folder / "tokenizer.json"))
    # Without the last two, transformers adds a token that the model does not have.
    settings = {"tokenizer_class": "Qwen3_5Tokenizer", "eos_token": TURN_END, "pad_token": TURN_END, "unk_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1) + "\n")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
