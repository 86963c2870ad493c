"""The model of examples/pytorch_model.py, with PyTorch's autograd for the backward."""

import runpy

import numpy as np
import pytest
from conftest import ROOT, ok

import data
import mdlm
import test_gradcheck as checks

torch = pytest.importorskip("torch")
example = runpy.run_path(str(ROOT / "examples/pytorch_model.py"))


def reference_loss(model, clean, masked):
    k = masked.sum(1)
    logits = model(clean.masked_fill(masked, model.mask_id), k.double() / clean.shape[1])
    options = {"ignore_index": model.mask_id, "reduction": "none"}
    nll = torch.nn.functional.cross_entropy(logits.mT, clean, **options)
    return ((nll * masked).sum(1) / k).mean()


def test_the_example_loads_an_exported_file(trained):
    ok("--mode export --out model.safetensors --checkpoint", trained)
    weights, info = data.load_checkpoint("model.safetensors")
    config, model = mdlm.Config(**info["config"]), example["load"]("model.safetensors")
    tokens = np.where(np.arange(16) < np.array([[16], [8], [1]]), 257, 104)
    got = model(torch.tensor(tokens)).detach().numpy()
    for band, k in enumerate([16, 8, 1]):
        w = mdlm.select_band(weights, band)
        states, _ = mdlm.plain_forward(w, config, tokens[[band]], np.array([k / 16]))
        checks.within(1e-4, "logits", got[band], states[0] @ w["embedding"][:-1].T)
    assert 257 not in example["sample"](model, torch.tensor(tokens))


@pytest.mark.parametrize("settings", [{}, checks.LLAMA])
@pytest.mark.parametrize("band", range(3))
def test_loss_and_gradients_match_autograd(band, settings):
    sizes = dict(vocab_size=41, seq_len=19, dim=24, heads=6, head_dim=8, mlp_dim=20)
    config = checks.sized(**sizes, layers_per_block=3, **settings)
    weights = checks.model_case(config, band)[0]
    rows = np.random.default_rng(band).integers(config.mask_id, size=(5, 19))
    rows[-1, 12:] = config.mask_id
    batch = mdlm.hide(config, rows, checks.some_noise(config, band, 5, bell=1), float)
    loss, grads = checks.model_grads(config, weights, batch)

    masked = np.isin(np.arange(rows.size), batch.places).reshape(rows.shape)
    shared = mdlm.weight_shapes(config)
    full = {name: name if name in shared else f"band{band}.{name}" for name in weights}
    tensors = {full[name]: torch.tensor(w) for name, w in weights.items()}
    model = example["Model"](vars(config), tensors)
    wanted = reference_loss(model, torch.tensor(rows), torch.tensor(masked))
    wanted.backward()
    checks.within(1e-9, "loss", loss, wanted.item())
    for name in weights:
        checks.within(1e-9, name, grads[name], model.w[full[name].replace(".", "_")].grad.numpy())
