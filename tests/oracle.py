"""Small random checkpoints in the published layouts, and transformers as the judge of what they compute."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.small import small_config, write_tokenizer
from training.export import one_tensor_per_expert
from vllm_ironwood.specs.flagship import FP8_CONFIG

# A right float32 run is within about 1e-5 of transformers.
FLOAT32_LIMIT = 1e-4
BLOCK = 128
QUANTISED = re.compile(r"(in_proj_qkvz?|in_proj_z|out_proj|[qkvo]_proj|gate_proj|up_proj|down_proj)\.weight$")
DENSE = {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "intermediate_size": 384}
NEXT = {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict
    model: torch.nn.Module
    head: "DraftHead"

    def logits(self, token_ids):
        with torch.no_grad():
            return self.model(input_ids=torch.tensor([list(token_ids)]), use_cache=False).logits[0].numpy()

    def logprobs(self, prompt, answer):
        """The distribution from which each token of `answer` should have come."""
        logits = torch.from_numpy(self.logits([*prompt, *answer[:-1]])[len(prompt) - 1 :])
        return logits.log_softmax(-1).numpy()

    def assert_routed(self, token_ids, expert_ids):
        """`expert_ids`, [tokens, layers, top_k], are the last tokens' best experts, in order, but for near ties."""
        with torch.no_grad():
            output = self.model.model(input_ids=torch.tensor([token_ids]), use_cache=False, output_router_logits=True)
        scores = torch.stack(output.router_logits, dim=1)[len(token_ids) - len(expert_ids) :]
        best = scores.topk(self.model.config.num_experts_per_tok).values
        np.testing.assert_allclose(scores.gather(2, torch.from_numpy(expert_ids.astype(int))), best, atol=FLOAT32_LIMIT)

    def errors(self, prompt, answer, reported):
        """For each greedy token, how far its reported logprob is off, or how far it was from the best."""
        expected = self.logprobs(prompt, answer)
        true = expected[np.arange(len(answer)), answer]
        return np.maximum(np.abs(true - reported), expected.max(axis=1) - true)


class DraftHead(torch.nn.Module):
    """transformers has no MTP head. This one is put together from its layers, under the published names."""

    def __init__(self, config):
        super().__init__()
        one_layer = config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        self.body = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(**one_layer), dtype=torch.float32
        )
        del self.body.embed_tokens
        hidden = config["hidden_size"]
        norm = type(self.body.norm)
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.pre_fc_norm_embedding = norm(hidden)
        self.pre_fc_norm_hidden = norm(hidden)

    @torch.no_grad()
    def logits(self, model, token_ids, drafts):
        """Those that each of `drafts` should be the likeliest of, with nothing cached."""
        token_ids = torch.tensor([[*token_ids, *drafts]])
        hidden = model.model(input_ids=token_ids[:, : -len(drafts) - 1], use_cache=False).last_hidden_state
        for _ in drafts:
            following = self.pre_fc_norm_embedding(model.model.embed_tokens(token_ids[:, 1 : 1 + hidden.shape[1]]))
            merged = self.fc(torch.cat([following, self.pre_fc_norm_hidden(hidden)], dim=-1))
            hidden = torch.cat(
                [hidden, self.body(inputs_embeds=merged, use_cache=False).last_hidden_state[:, -1:]], dim=1
            )
        return model.lm_head(hidden[0, -len(drafts) :]).numpy()


def write_checkpoint(folder, *, fp8=False, recipe=None, with_vision=False, with_draft=False, **changes):
    """`with_vision` uses the ForConditionalGeneration config and names, with a token vision tower and draft head.

    `recipe` is one of `recipes.RECIPES`.
    """
    torch.manual_seed(0)
    config = small_config() | changes
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=torch.float32
    ).eval()
    weights = {name: tensor.data.copy_(draw(name, tensor.shape)) for name, tensor in model.named_parameters()}
    head = DraftHead(config).eval() if with_draft else None
    for name, tensor in head.named_parameters() if head else ():
        name = "mtp." + name.removeprefix("body.")
        weights[name] = tensor.data.copy_(draw(name, tensor.shape))
    stored = {}
    for name, weight in (_one_tensor_per_expert(weights) if fp8 or recipe else weights).items():
        if recipe and (tensors := recipe.store(name, weight)):
            stored |= tensors
        elif fp8 and QUANTISED.search(name):
            stored[name], stored[name + "_scale_inv"] = _quantise_in_place(weight)
        else:
            stored[name] = weight.clone() if name.endswith("A_log") else weight.bfloat16()
    if with_vision:
        stored = {name.replace("model.", "model.language_model."): tensor for name, tensor in stored.items()}
        stored |= {"model.visual.pos_embed.weight": torch.zeros(4, 4)} | (
            {} if head else {"mtp.norm.weight": torch.zeros(4)}
        )
        config = conditional_generation(config)
    if fp8 or recipe:
        config["quantization_config"] = recipe.config if recipe else FP8_CONFIG
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    write_shards(stored, folder)
    return Checkpoint(folder, config, model, head)


def conditional_generation(text):
    return {
        "architectures": [text["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
    }


def read_shards(folder):
    return {name: tensor.clone() for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def write_shards(stored, folder):
    """Tensors are dealt out in turn, so a weight and its scales lie in different files."""
    names = sorted(stored)
    files = [f"model-{shard}.safetensors" for shard in range(3)]
    for shard, file in enumerate(files):
        save_file({name: stored[name].contiguous() for name in names[shard::3]}, folder / file)
    weight_map = {name: files[index % 3] for index, name in enumerate(names)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def draw(name, shape):
    """Every weight moves the logits: no norm is neutral, and some recurrent heads remember hundreds of tokens."""
    noise = torch.randn(shape)
    if name.endswith("A_log"):
        value = torch.linspace(math.log(0.002), math.log(2), shape[0])
    elif name == "model.norm.weight":
        value = noise - 1  # mixed signs, or tied embeddings would only repeat the last token
    elif len(shape) == 1:
        value = 0.2 * noise + (0.7 if re.search("[qk]_norm|linear_attn.norm", name) else 0)
    else:
        # Layers refine the residual stream; louder ones would make rounding chaotic.
        gain = (
            0.08
            if re.search("^model.*(out_proj|o_proj|down_proj)", name)
            else 2
            if re.search("embed|head", name)
            else 1
        )
        value = gain * noise / math.sqrt(shape[-1])
    return value.bfloat16().float()


def _one_tensor_per_expert(weights):
    """In order of name. The results are views of the fused tensors."""
    return dict(sorted(one_tensor_per_expert(weights).items()))


def _quantise_in_place(weight):
    """Return FP8 values and block scales that differ widely; `weight` becomes what they decode to."""
    rows, columns = weight.shape[0] // BLOCK, weight.shape[1] // BLOCK
    blocks = weight.reshape(rows, BLOCK, columns, BLOCK) * (0.5 + torch.rand(rows, 1, columns, 1))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).bfloat16()
    values = (blocks / scales.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
    weight.copy_((values.float() * scales.float()).reshape(weight.shape))
    return values.reshape(weight.shape), scales[:, 0, :, 0]
