"""A stored checkpoint in float32, computed by transformers' own layers and not by ours."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoTokenizer, Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeDecoderLayer, Qwen3_5MoeRMSNorm

from vllm_ironwood.demo.chats import Chat
from vllm_ironwood.specs.formats import SCALE_BLOCK


class Reference:
    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / "config.json").read_text())
        del settings["quantization_config"]
        config = Qwen3_5MoeTextConfig(**settings | {"dtype": "float32"})
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = Qwen3_5MoeForCausalLM(config)
        self.model.mtp = _draft_head(self.model.config)
        self.model.load_state_dict(read_weights(folder))
        self.model.eval().requires_grad_(False)

    def encode(self, chat: Chat) -> tuple[list[int], list[int]]:
        """Return the prompt, and the answer with its end of turn."""
        prompt = self.tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True, return_dict=False)
        return prompt, [*self.tokenizer.encode(chat.answer), self.tokenizer.eos_token_id]

    def logits(self, tokens: list[int]) -> Tensor:
        return self.model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]

    def hidden(self, tokens: list[int]) -> Tensor:
        """The output after the final norm, [tokens, hidden]."""
        return self.model.model(input_ids=torch.tensor([tokens]), use_cache=False).last_hidden_state[0]

    def draft_logits(self, tokens: list[int], hidden: Tensor, *, place: int, drafts: int) -> Tensor:
        """Predict tokens `place` + 2, + 3, ... from `hidden` up to `place`, each given the true tokens before it."""
        head = self.model.mtp
        trunk = self.model.model
        hidden = hidden[: place + 1]
        for _ in range(drafts):
            embedded = trunk.embed_tokens(torch.tensor(tokens[1 : len(hidden) + 1]))
            x = head.fc(torch.cat([head.pre_fc_norm_embedding(embedded), head.pre_fc_norm_hidden(hidden)], -1))[None]
            causal = torch.full((len(hidden), len(hidden)), -torch.inf).triu(1)[None, None]
            rotary = trunk.rotary_emb(x, torch.arange(len(hidden))[None])
            output = head.norm(head.layers[0](x, position_embeddings=rotary, attention_mask=causal))
            hidden = torch.cat([hidden, output[0, -1:]])
        return self.model.lm_head(hidden[place + 1 :])


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Dequantised, and with each layer's experts stacked as transformers holds them."""
    stored = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in stored if name.endswith("_scale_inv")]:
        stored[name.removesuffix("_scale_inv")] *= torch.kron(stored.pop(name), torch.ones(SCALE_BLOCK, SCALE_BLOCK))
    for mixture in [name.removesuffix("gate.weight") for name in stored if name.endswith(".mlp.gate.weight")]:
        experts = range(len(stored[mixture + "gate.weight"]))
        gate, up, down = (
            torch.stack([stored.pop(f"{mixture}experts.{expert}.{kind}_proj.weight") for expert in experts])
            for kind in ("gate", "up", "down")
        )
        stored |= {mixture + "experts.gate_up_proj": torch.cat([gate, up], dim=1), mixture + "experts.down_proj": down}
    return stored


def _draft_head(config: Qwen3_5MoeTextConfig) -> nn.Module:
    """transformers has no draft head, but it has every part of one."""
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    head = nn.ModuleDict({name: Qwen3_5MoeRMSNorm(config.hidden_size, config.rms_norm_eps) for name in norms})
    head["fc"] = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    head["layers"] = nn.ModuleList([Qwen3_5MoeDecoderLayer(config, config.layer_types.index("full_attention"))])
    return head
