"""The demo model and its draft head, computing logits only where there is something to learn."""

import torch
from torch import Tensor, nn

from training.config import HIDDEN
from training.layers import Attention, DeltaNet, Mixture, Norm, linear
from training.tokenizer import VOCAB


class DeltaNetLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input_layernorm = Norm(HIDDEN)
        self.linear_attn = DeltaNet()
        self.post_attention_layernorm = Norm(HIDDEN)
        self.mlp = Mixture()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.linear_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class AttentionLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input_layernorm = Norm(HIDDEN)
        self.self_attn = Attention()
        self.post_attention_layernorm = Norm(HIDDEN)
        self.mlp = Mixture()

    def keys_and_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.self_attn.keys_and_values(self.input_layernorm(x), positions)

    def forward(self, x: Tensor, positions: Tensor, *, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, keys=keys, values=values, visible=visible)
        return x + self.mlp(self.post_attention_layernorm(x))


class Trunk(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCAB, HIDDEN)
        self.norm = Norm(HIDDEN)
        self.layers = nn.ModuleList([DeltaNetLayer(), AttentionLayer()])

    def forward(self, embedded: Tensor, places: Tensor) -> Tensor:
        """Return the output after the final norm at `places`."""
        delta_net, attention = self.layers
        x = delta_net(embedded)
        positions = torch.arange(embedded.shape[1])
        keys, values = attention.keys_and_values(x, positions)
        visible = positions <= places[..., None]
        return self.norm(attention(take(x, places), places, keys=keys, values=values, visible=visible))


class DraftHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = Norm(HIDDEN)
        self.pre_fc_norm_hidden = Norm(HIDDEN)
        self.fc = linear(2 * HIDDEN, HIDDEN)
        self.layers = nn.ModuleList([AttentionLayer()])
        self.norm = Norm(HIDDEN)
        self.fc.weight.data[:, :HIDDEN] = torch.eye(HIDDEN)  # so that its attention, too, starts by copying tokens

    def forward(self, embedded: Tensor, hidden: Tensor, places: Tensor, *, drafts: int) -> list[Tensor]:
        """Return each draft's output from each of `places`, given that the drafts before it were right.

        As in serving, a draft sees the keys made from the trunk's outputs up to its place, then its own chain's.
        """
        (layer,) = self.layers
        positions = torch.arange(embedded.shape[1])
        x = self.join(embedded.roll(-1, dims=1), hidden)
        keys, values = layer.keys_and_values(x, positions)
        visible = positions <= places[..., None]
        outputs = [self.norm(layer(take(x, places), places, keys=keys, values=values, visible=visible))]
        own_chain = torch.eye(places.shape[1], dtype=torch.bool).expand(len(places), -1, -1)
        for depth in range(1, drafts):
            x = self.join(take(embedded.roll(-1 - depth, dims=1), places), outputs[-1])
            new_keys, new_values = layer.keys_and_values(x, places + depth)
            keys = torch.cat([keys, new_keys], dim=1)
            values = torch.cat([values, new_values], dim=1)
            visible = torch.cat([visible, own_chain], dim=2)
            outputs.append(self.norm(layer(x, places + depth, keys=keys, values=values, visible=visible)))
        return outputs

    def join(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        return self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], dim=-1))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = Trunk()
        self.mtp = DraftHead()
        self.lm_head = linear(HIDDEN, VOCAB)
        self.lm_head.weight.data = self.model.embed_tokens.weight.data * 0.03

    def forward(self, tokens: Tensor, places: Tensor, *, drafts: int = 0) -> Tensor:
        """Return logits, [1 + drafts, seqs, places, vocab], of the tokens that come 1, 2, ... after each place."""
        embedded = self.model.embed_tokens(tokens)
        if torch.is_autocast_enabled("cpu"):
            embedded = embedded.bfloat16()
        if not drafts:
            return self.lm_head(self.model(embedded, places))[None]
        hidden = self.model(embedded, torch.arange(tokens.shape[1]).expand_as(tokens))
        return self.lm_head(torch.stack([take(hidden, places), *self.mtp(embedded, hidden, places, drafts=drafts)]))


def take(x: Tensor, places: Tensor) -> Tensor:
    return x.gather(1, places[..., None].expand(-1, -1, x.shape[-1]))
