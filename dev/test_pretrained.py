"""Llama's weights in, and ours out. The comparisons with transformers skip without it."""

import itertools
import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from conftest import metrics, ok, refused, run

import data
import launch
import mdlm
import test_gradcheck as checks

SETTINGS = {
    "model_type": "llama", "tie_word_embeddings": True, "vocab_size": 264, "hidden_size": 16,
    "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "rope_theta": 99.0, "rms_norm_eps": 0.01, "eos_token_id": [260, 7],
}  # fmt: skip
SHAPES = {"input_layernorm": (16,), "post_attention_layernorm": (16,), "mlp.down_proj": (16, 24)}
SHAPES |= {f"self_attn.{x}_proj": (n, 16) for x, n in dict(q=16, k=8, v=8, o=16).items()}
SHAPES |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16)}


def llama(folder, without=None, dtype=np.float32, **settings):
    """A random model in two files, as transformers lays it out."""
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in SHAPES.items()}
    shapes |= {"embed_tokens": (264, 16), "norm": (16,)}
    rng = np.random.default_rng(0)
    tensors = {f"model.{n}.weight": rng.normal(size=shape) / 2 for n, shape in shapes.items()}
    tensors = {name: x.astype(dtype) for name, x in tensors.items() if name != without}
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(SETTINGS | settings))
    for n in range(2):
        part = dict(list(tensors.items())[n::2])
        safetensors.numpy.save_file(part, f"{folder}/model-0000{n + 1}-of-00002.safetensors")
    return tensors


def causal_logits(folder, ids):
    arrays, info = data.load_checkpoint(folder)
    config, weights = mdlm.from_llama(arrays, info["settings"])
    config, w = mdlm.Config(**vars(config) | {"block_size": 1}), mdlm.select_band(weights, 0)
    mix, t = mdlm._mix(config, mdlm._positions(config, w, len(ids))), np.full(1, 0.3, "f")
    return mdlm.forward(w, config, ids[None], t, mix)[0] @ w["embedding"][:-1].T


def test_the_logits_are_llamas_formula():
    t = {name[6:-7]: x.astype(float) for name, x in llama("m", dtype=ml_dtypes.bfloat16).items()}
    ids, later = np.arange(7) * 9, np.triu(np.full((7, 7), -np.inf), 1)
    turns = np.exp(1j * np.arange(7)[:, None, None] * 99.0 ** -np.array([0, 0.5]))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 0.01) * t[name]

    x = t["embed_tokens"][ids]
    for layer in ("layers.0.", "layers.1."):
        h = norm(x, f"{layer}input_layernorm")
        q, k, v = ((h @ t[f"{layer}self_attn.{n}_proj"].T).reshape(7, -1, 4) for n in "qkv")
        q, k = ((y[..., :2] + 1j * y[..., 2:]) * turns for y in (q, k.repeat(2, 1)))
        p = np.exp(np.einsum("ihe,jhe->hij", q, k.conj()).real / 2 + later)
        heads = np.einsum("hij,jhe->ihe", p / p.sum(2, keepdims=True), v.repeat(2, 1))
        x = x + heads.reshape(7, 16) @ t[f"{layer}self_attn.o_proj"].T
        h = norm(x, f"{layer}post_attention_layernorm")
        gate, up = (h @ t[f"{layer}mlp.{n}_proj"].T for n in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ t[f"{layer}mlp.down_proj"].T
    checks.within(1e-5, "logits", causal_logits("m", ids), norm(x, "norm") @ t["embed_tokens"].T)


TRANSFORMERS = """
import json, sys, numpy, torch, transformers
torch.manual_seed(0)
config = transformers.AutoConfig.for_model(**json.loads(sys.argv[1]))
model = transformers.AutoModelForCausalLM.from_config(config).eval()
for w in model.parameters():
    torch.nn.init.normal_(w, std=0.5)
model.save_pretrained("m", max_shard_size=9_000)
ids = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=20, do_sample=False)
numpy.savez("theirs", ids=ids[0], logits=model(ids).logits[0].detach())
"""


@pytest.mark.parametrize("kind, more", [("llama", {}), ("qwen3", {"head_dim": 8})])
def test_the_logits_and_the_greedy_text_are_transformers(kind, more):
    """In a process of its own, since transformers has a module named `kernels` too."""
    if not (find_spec("torch") and find_spec("transformers")):
        pytest.skip("needs torch and transformers")
    settings = SETTINGS | more | {"model_type": kind, "eos_token_id": None}
    subprocess.run([sys.executable, "-c", TRANSFORMERS, json.dumps(settings)], check=True)
    ids, logits = np.load("theirs.npz").values()
    got = causal_logits("m", ids)
    assert np.abs(got - logits).max() < 1e-4
    assert got.argmax(1)[2:-1].tolist() == ids[3:].tolist()


def test_a_llama_trains_gently_resumes_and_is_exported(tokenizer_file):
    tensors = llama("m", dtype=np.float16)
    shutil.copy(tokenizer_file, "m/tokenizer.json")
    flags = "--device cpu --data text.txt --checkpoint_dir a"
    start = "--checkpoint m --seq_len 16 --block_size 4 --batch_size 2 --total_steps 2"
    for more in (start, "--resume --total_steps 3"):
        done = run(flags, more)
        assert done.returncode == 0 and "Muon 0.00025, AdamW 3.75e-05" in done.stderr, done.stderr
    assert [line["step"] for line in metrics("a")] == [2, 3]

    ok("--mode export --checkpoint a --out a.safetensors")
    weights, info = data.load_checkpoint("a.safetensors")
    assert weights.keys() == mdlm.weight_shapes(mdlm.Config(**info["config"])).keys()
    assert (info["config"]["block_size"], info["config"]["vocab_size"]) == (4, 265)
    assert info["end"] == 260
    moved = np.abs(weights["embedding"][:-1] - tensors["model.embed_tokens.weight"]).max()
    assert 0 < moved < 4e-4  # three steps of 1e-4
    for mode in ("--mode sample --prompt the --length 9", "--mode eval --data text.txt"):
        run_, file = (ok(mode, "--device cpu --checkpoint", x) for x in ("a", "a.safetensors"))
        assert run_ | {"seconds": 0} == file | {"seconds": 0}
    ids = ok("--mode sample --device cpu --checkpoint m --length 99 --temperature 99")["ids"]
    assert np.max(ids) <= 260  # the model has three more, which the tokenizer lacks
    refused("--mode export --checkpoint a --out a.safetensors", naming="exists")


def test_what_we_would_compute_differently_is_refused():
    llama("untied", tie_word_embeddings=False)
    llama("biased", attention_bias=True)
    llama("scaled", rope_scaling={"rope_type": "llama3"})
    llama("yarn", rope_parameters={"rope_type": "yarn"})
    llama("gemma", model_type="gemma")
    llama("missing", without="model.layers.1.mlp.up_proj.weight")
    llama("cut"), llama("pickles")
    (file := next(Path("cut").glob("model*"))).write_bytes(file.read_bytes()[:-99])
    for file in Path("pickles").glob("model*"):
        file.rename("pickles/pytorch_model.bin")
    for folder, naming in {
        "untied": "tie_word_embeddings",
        "biased": "attention_bias",
        "scaled": "rope_scaling",
        "yarn": "rope_type",
        "gemma": "model_type llama qwen3",
        "missing": "layers.1.mlp.up_proj",
        "cut": "of-00002.safetensors short",
        "pickles": "pickles safetensors",
    }.items():
        refused("--mode export --out x --checkpoint", folder, naming=naming)
    assert not Path("x").exists()


def test_the_settings_of_later_and_other_versions():
    tensors = llama("m")
    settings = {name: x for name, x in SETTINGS.items() if name != "rope_theta"}
    newer = settings | {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}
    assert mdlm.from_llama(tensors, newer)[0].rope_theta == 7
    with pytest.raises(ValueError, match="rope_type is linear"):
        mdlm.from_llama(tensors, settings | {"rope_parameters": {"type": "linear"}})
    for layer, side in itertools.product("01", "qk"):
        tensors[f"model.layers.{layer}.self_attn.{side}_norm.weight"] = np.ones(128)
    assert mdlm.from_llama(tensors, settings | {"model_type": "qwen3"})[0].head_dim == 128


def test_tied_weights_load_under_either_name():
    tensors = llama("m")
    want = mdlm.from_llama(tensors, SETTINGS)[1]["embedding"]
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    assert (mdlm.from_llama(tensors, SETTINGS)[1]["embedding"] == want).all()


def test_without_tokenizers_a_sound_checkpoint_asks_for_it(tokenizer_file, monkeypatch):
    launch.new_model(device="cpu", tokenizer=tokenizer_file).save("a.safetensors")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ValueError, match="pip install") as error:
        launch.load("a.safetensors")
    assert "no whole model" not in str(error.value)


def test_an_answer_keeps_its_first_space_under_a_sentencepiece_decoder():
    pytest.importorskip("tokenizers")
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    words = {"type": "WordLevel", "vocab": {"</s>": 0, "▁the": 1, "▁cat": 2}, "unk_token": "</s>"}
    spec = {"version": "1.0", "pre_tokenizer": spaces, "decoder": spaces, "model": words}
    Path("spaces.json").write_text(json.dumps(spec))
    model = launch.new_model(device="cpu", tokenizer="spaces.json")
    (sample,) = model.write("the", length=2, allowed=[2])
    assert (sample.text, sample.answer) == ("the cat cat", " cat cat")


def test_the_index_says_which_files_count_and_an_export_takes_blocks():
    tensors = llama("m")
    files = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors)}
    Path("m/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    stale = {"model.norm.weight": np.zeros(16, "f")}
    safetensors.numpy.save_file(stale, "m/model-00003-of-00003.safetensors")
    ok("--mode export --checkpoint m --out a.safetensors")
    model = launch.load("a.safetensors", device="cpu", block_size=4)
    assert (model.weights["final_gain"] == tensors["model.norm.weight"]).all()

    launch.Trainer(model, total_steps=1).step(np.ones((1, 8), int))
    model.save("b.safetensors")
    with pytest.raises(ValueError, match="block_size"):
        launch.load("b.safetensors", device="cpu", block_size=8)
