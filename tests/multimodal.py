"""A small checkpoint with a real vision tower, and transformers' answers for prompts with images and videos."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from tests.oracle import DraftHead, conditional_generation, draw, write_shards
from tests.small import VOCAB, small_config, write_tokenizer
from vllm_ironwood.specs.flagship import VISION_CONFIG

MARKS = {"vision_start": VOCAB, "vision_end": VOCAB + 1, "image_pad": VOCAB + 2, "video_pad": VOCAB + 3}
IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}" + IMAGE + "{% elif part.type == 'video' %}"
    f"{VIDEO}"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{% endfor %}"
    "{% if enable_thinking is false %}</think>{% endif %}"
)
PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 4096, "longest_edge": 2**19},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.5, 0.4, 0.3],
}


@dataclass(frozen=True)
class MultimodalCheckpoint:
    folder: Path
    model: torch.nn.Module
    processor: transformers.ProcessorMixin
    head: DraftHead

    def logprobs(self, text, answer, **media):
        """Return the prompt's tokens, and the distribution after each of those and of `answer`."""
        inputs = self.processor(text=[text], return_tensors="pt", return_mm_token_type_ids=True, **media)
        prompt = inputs["input_ids"][0].tolist()
        inputs["input_ids"] = torch.tensor([prompt + list(answer)])
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(answer)))
        del inputs["attention_mask"]
        with torch.no_grad():
            return prompt, self.model(**inputs, use_cache=False).logits[0].log_softmax(-1).numpy()

    def error(self, text, prompt, answer, reported, **media):
        """As `Checkpoint.errors`, at its largest."""
        expected_prompt, expected = self.logprobs(text, answer, **media)
        assert list(prompt) == expected_prompt
        expected = expected[len(prompt) - 1 : -1]
        true = expected[np.arange(len(answer)), answer]
        return np.maximum(np.abs(true - reported), expected.max(axis=1) - true).max()


def noise(rng, width, height):
    return Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


def write_processor_configs(folder, *, image_pixels=2**19, video_pixels=2**19):
    for name, kind, pixels in (
        ("image", "Qwen2VLImageProcessor", image_pixels),
        ("video", "Qwen3VLVideoProcessor", video_pixels),
    ):
        own = {f"{name}_processor_type": kind, "size": PROCESSOR["size"] | {"longest_edge": pixels}}
        (folder / f"{'video_' * (name == 'video')}preprocessor_config.json").write_text(json.dumps(PROCESSOR | own))


def write_multimodal_checkpoint(folder):
    torch.manual_seed(0)
    text = small_config() | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"vocab_size": VOCAB + len(MARKS), "hidden_size": 128}
    tower = {"depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 80, "out_hidden_size": 128}
    config = conditional_generation(text) | {"vision_config": VISION_CONFIG | tower | {"num_position_embeddings": 36}}
    config |= {f"{name.removesuffix('_pad')}_token_id": token for name, token in MARKS.items()}
    (folder / "config.json").write_text(json.dumps(config))
    write_processor_configs(folder)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in MARKS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)

    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32
    ).eval()
    head = DraftHead(text).eval()
    drafting = {"mtp." + name.removeprefix("body."): tensor for name, tensor in head.named_parameters()}
    weights = dict(model.named_parameters()) | drafting
    write_shards({name: tensor.data.copy_(_draw(name, tensor.shape)) for name, tensor in weights.items()}, folder)
    return MultimodalCheckpoint(folder, model, transformers.AutoProcessor.from_pretrained(folder), head)


def _draw(name, shape):
    """The tower's attention is sharp, so that its positions count."""
    if name == "lm_head.weight":  # transformers would take a placeholder in an answer for an image or video
        return draw(name, shape) * (torch.arange(shape[0]) < VOCAB)[:, None]
    if "visual" not in name:
        return draw(name.replace("language_model.", ""), shape)
    if len(shape) == 1:
        return ("norm" in name and name.endswith("weight")) + 0.2 * torch.randn(shape)
    return torch.randn(shape) * {"pos_embed": 4, "qkv": 2}.get(name.split(".")[-2], 1) / shape[1:].numel() ** 0.5
