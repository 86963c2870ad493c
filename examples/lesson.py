"""Trains the lesson of mdlm.py on the source of Python's standard library, and prints a sample."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING or (Path(__file__).resolve().parents[1] / "mdlm.py").exists():  # in a clone
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import data, mdlm, optim
else:
    from flat_mdlm import data, mdlm, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("steps", nargs="?", type=int, default=1_200, help="default: 1,200")
STEPS = parser.parse_args().steps
BATCH = 32

config = mdlm.Config(
    vocab_size=258,
    seq_len=32,
    dim=64,
    heads=4,
    kv_heads=4,
    head_dim=16,
    mlp_dim=128,
    diff_blocks_num=1,
    layers_per_block=3,
)
text = data.Rows(data.open_corpus(None).train, config.seq_len, config.vocab_size, seed=0)
weights = mdlm.select_band(mdlm.init_weights(config, seed=0), band=0)
state = optim.adamw_state(weights)
rng = np.random.default_rng(0)

losses = []
for step in range(STEPS):
    rows = text.take(range(step * BATCH, (step + 1) * BATCH))
    loss, grads = mdlm.plain_loss_and_grads(weights, config, rows, mdlm.plain_mask(rows, rng))
    optim.adamw_step(weights, grads, state, lr=0.01 * optim.schedule(step, STEPS, STEPS // 20))
    losses.append(loss)
    if len(losses) >= STEPS / 10:
        print(f"step {step + 1:4}: {np.mean(losses):.3f} nats a byte", flush=True)
        losses.clear()

for seed in range(3):
    canvas = [*b"def ", *[config.mask_id] * 21, *b"(self):"]
    print(repr(data.Tokenizer().decode(mdlm.plain_sample(weights, config, canvas, seed))))
