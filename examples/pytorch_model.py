"""The model as a PyTorch module, for a file from `--mode export`. It needs nothing of flat-mdlm.

python launch.py --mode export --checkpoint runs/a --out model.safetensors
python examples/pytorch_model.py model.safetensors
"""

import argparse
import json
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for option in ("experts", "conv_width", "global_tokens"):
            if config[option]:
                raise ValueError(f"this example has no {option}")
        self.config = config
        self.mask_id = config["vocab_size"] - 1
        self.w = nn.ParameterDict({name.replace(".", "_"): x for name, x in tensors.items()})

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], gain.to(x.dtype), eps=self.config["norm_eps"])

    def attend(
        self, w: dict[str, Tensor], h: Tensor, rotations: Tensor, seen: Tensor | None
    ) -> Tensor:
        H = self.config["heads"]
        G = self.config["kv_heads"]
        qkv = (h @ w["qkv"]).unflatten(2, (H + 2 * G, -1)).transpose(1, 2)  # (B, heads, L, E)
        q, k, v = qkv.split([H, G, G], 1)
        if self.config["qk_norm"]:
            q = self.norm(q, w["qk_gain"][0])
            k = self.norm(k, w["qk_gain"][1])

        def rope(x: Tensor) -> Tensor:  # a pair of elements is a complex number
            rotated = torch.complex(*x.to(rotations.real.dtype).chunk(2, -1)) * rotations
            return torch.cat([rotated.real, rotated.imag], -1).to(v.dtype)

        heads = F.scaled_dot_product_attention(rope(q), rope(k), v, seen, enable_gqa=G < H)
        return heads.transpose(1, 2).flatten(2) @ w["out"]

    def who_sees_whom(self, positions: Tensor) -> Tensor | None:
        """(queries, keys), or None if all see all."""
        if not (self.config["window"] or self.config["block_size"]):
            return None
        blocks = positions // (self.config["block_size"] or len(positions))
        reach = self.config["window"] or len(positions)
        return (blocks <= blocks[:, None]) & ((positions - positions[:, None]).abs() <= reach)

    def stack(self, band: int, tokens: Tensor, t: Tensor) -> Tensor:
        config = self.config
        D = config["dim"]

        def rates(base: float, width: int) -> Tensor:
            return base ** (torch.arange(0, width, 2).to(t) / -width)

        positions = torch.arange(tokens.shape[1]).to(t)
        seen = self.who_sees_whom(positions)
        rotations = torch.exp(
            1j * positions[:, None] * rates(config["rope_theta"], config["head_dim"])
        )
        angles = t[:, None] * rates(10_000.0, D)
        waves = torch.cat([angles.cos(), angles.sin()], 1)
        c = F.silu(waves @ self.w["time1"]) @ self.w["time2"]

        x = self.w["embedding"][tokens] * (D**0.5 if config["scale_embedding"] else 1)
        prefix = f"band{band}_"
        stacked = {n.removeprefix(prefix): y for n, y in self.w.items() if n.startswith(prefix)}
        for index in range(config["layers_per_block"]):
            w = {name: y[index] for name, y in stacked.items()}
            mod = c @ w["ada"] + w["ada_bias"]
            shift1, scale1, gate1, shift2, scale2, gate2 = mod[:, :, None]
            h = self.norm(x, w["mix_gain"]) * (1 + scale1) + shift1
            x = x + gate1 * self.attend(w, h, rotations, seen)
            h = self.norm(x, w["mlp_gain"]) * (1 + scale2) + shift2
            gate, up = (h @ w["gate_up"]).chunk(2, -1)
            x = x + gate2 * ((F.silu(gate) * up) @ w["down"])
        return self.norm(x, self.w["final_gain"]) @ self.w["embedding"][:-1].T

    def forward(self, tokens: Tensor, t: Tensor | None = None) -> Tensor:
        """From ids (B, L) to logits (B, L, V - 1). t is each row's masked share, unless given."""
        if t is None:
            t = (tokens == self.mask_id).to(self.w["embedding"].dtype).mean(1)
        if self.config["block_size"]:
            t = torch.ones_like(t)
        count = self.config["diff_blocks_num"]
        if count == 1:
            return self.stack(0, tokens, t)
        L = tokens.shape[1]
        masks = (t * L).round().long().clamp(min=1)
        bands = (L - masks) * count // L  # each row has its own
        rows = zip(bands.tolist(), tokens[:, None], t[:, None], strict=True)
        return torch.cat([self.stack(*row) for row in rows])


def load(file: str) -> Model:
    with safe_open(file, "pt") as stored:
        config = json.loads(stored.metadata()["flat-mdlm"])["config"]
        return Model(config, {name: stored.get_tensor(name).float() for name in stored.keys()})


@torch.no_grad()
def sample(model: Model, tokens: Tensor) -> Tensor:
    """Fills each row's masks one a pass, in a random order. A block model's go block by block."""
    tokens, (B, L) = tokens.clone(), tokens.shape
    rows = torch.arange(B, device=tokens.device)
    holes = tokens == model.mask_id
    blocks = torch.arange(L, device=tokens.device) // (model.config["block_size"] or L)
    order = (blocks + torch.rand(B, L, device=tokens.device) + L * ~holes).argsort(1)
    for places in order.T[: int(holes.sum(1).max())]:
        drawn = torch.multinomial(model(tokens)[rows, places].float().softmax(-1), 1)[:, 0]
        tokens[rows, places] = torch.where(holes[rows, places], drawn, tokens[rows, places])
    return tokens


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="from --mode export")
    model = load(parser.parse_args().file)
    print(sample(model, torch.full((1, min(model.config["seq_len"], 64)), model.mask_id)).tolist())
