"""The model written again from its formulas, with PyTorch's autograd for the backward."""

import numpy as np
import pytest

import mdlm
import test_gradcheck as checks

torch = pytest.importorskip("torch")
F = torch.nn.functional


def reference_loss(w, config, clean, masked):
    (B, L), d, H, G, E = clean.shape, config.dim, config.heads, config.kv_heads, config.head_dim

    def norm(x, gain):
        return F.rms_norm(x, x.shape[-1:], gain, eps=1e-6)

    def rope(x):  # a pair of elements is a complex number
        rates = 50_000.0 ** (-2 * torch.arange(E // 2).double() / E)
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * torch.arange(L)[:, None] * rates)
        return torch.cat([turned.real, turned.imag], -1)

    k = masked.sum(1).double()
    angles = k[:, None] / L * 10_000.0 ** (-torch.arange(d // 2).double() / (d // 2))
    c = F.silu(torch.cat([angles.cos(), angles.sin()], 1) @ w["time1"]) @ w["time2"]
    x = w["embedding"][clean.masked_fill(masked, config.mask_id)] * d**0.5
    for i in range(config.layers_per_block):
        mod = c @ torch.cat(list(w["ada"][i]), 1) + w["ada_bias"][i].flatten()
        shift1, scale1, gate1, shift2, scale2, gate2 = mod[:, None].chunk(6, -1)
        h = norm(x, w["mix_gain"][i]) * (1 + scale1) + shift1
        matrices = w["qkv"][i].split([H * E, G * E, G * E], 1)
        q, key, v = ((h @ m).view(B, L, -1, E).transpose(1, 2) for m in matrices)
        q, key = rope(norm(q, w["qk_gain"][i, 0])), rope(norm(key, w["qk_gain"][i, 1]))
        heads = F.scaled_dot_product_attention(q, key, v, enable_gqa=True)
        x = x + gate1 * (heads.transpose(1, 2).flatten(2) @ w["out"][i])
        h = norm(x, w["mlp_gain"][i]) * (1 + scale2) + shift2
        w_gate, w_up = w["gate_up"][i].chunk(2, 1)
        x = x + gate2 * ((F.silu(h @ w_gate) * (h @ w_up)) @ w["down"][i])
    logits = (norm(x, w["final_gain"]) @ w["embedding"].T)[..., :-1]
    nll = F.cross_entropy(logits.mT, clean, ignore_index=config.mask_id, reduction="none")
    return ((nll * masked).sum(1) / k).mean()


@pytest.mark.parametrize("band", range(3))
def test_loss_and_gradients_match_autograd(band):
    config = checks.sized(
        vocab_size=41, seq_len=19, dim=24, heads=6, head_dim=8, mlp_dim=20, layers_per_block=3
    )
    weights = checks.model_case(config, band)[0]
    rows = np.random.default_rng(band).integers(config.mask_id, size=(5, 19))
    rows[-1, 12:] = config.mask_id
    batch = mdlm.corrupt(config, rows, mdlm.mask_counts(config, band, 5, 0, 0), range(5), 5, float)
    loss, grads = checks.model_grads(config, weights, batch)

    masked = np.isin(np.arange(rows.size), batch.places).reshape(rows.shape)
    leaves = {name: torch.tensor(w, requires_grad=True) for name, w in weights.items()}
    wanted = reference_loss(leaves, config, torch.tensor(rows), torch.tensor(masked))
    wanted.backward()
    checks.within(1e-9, "loss", loss, wanted.item())
    for name, leaf in leaves.items():
        checks.within(1e-9, name, grads[name], leaf.grad.numpy())
