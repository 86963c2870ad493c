"""A sampler of one's own, on `Model.logits`: it may hide a written token again.

The usual sampler never takes a token back, though the first ones are written with the least to go
on. Remasking (Wang et al., 2025) lets the model write those anew once it knows their neighbours.
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING or (Path(__file__).resolve().parents[1] / "mdlm.py").exists():  # in a clone
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import data, launch
else:
    from flat_mdlm import data, launch


def remask(
    model: launch.Model, canvas: list[int], steps: int, rate: float, rng: np.random.Generator
) -> np.ndarray:
    """Each step hides a written token with the chance `rate`, and fills enough holes that their
    share still falls evenly to zero. With a rate of 0 this is MDLM's own sampler."""
    mask = model.config.mask_id
    tokens = np.array(canvas)
    free = tokens == mask  # the prompt is never hidden
    for left in range(steps, 0, -1):
        now = left / steps  # the share of the free places that are holes,
        then = (left - 1) / steps  # and what it is to become
        hide = min(rate, then / (1 - now)) if now < 1 else 0
        stay_hidden = (then - hide * (1 - now)) / now

        logits = model.logits([tokens])[0]
        draws = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        is_hole = tokens == mask
        luck = rng.random(len(tokens))
        tokens = np.where(is_hole & (luck >= stay_hidden), draws, tokens)
        tokens = np.where(free & ~is_hole & (luck < hide), mask, tokens)
    return tokens


def main(args: argparse.Namespace) -> None:
    model = launch.load(args.checkpoint)
    mask = model.config.mask_id
    canvas = data.to_canvas(args.prompt, model.tokenizer, mask)
    canvas += [mask] * (min(model.config.seq_len, 256) - len(canvas))
    ids = remask(model, canvas, args.steps, args.rate, np.random.default_rng(args.seed))
    print(data.to_text(ids, model.tokenizer, mask))


if __name__ == "__main__":
    shakespeare = Path(__file__).with_name("shakespeare.safetensors")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", nargs="?", default=shakespeare)
    parser.add_argument("--prompt", default="")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument(
        "--rate", type=float, default=0.02, help="of hiding, for a token and a step"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.steps < 1 or not 0 <= arguments.rate <= 1:
        parser.error("--steps must be 1 or more, and --rate from 0 to 1")
    try:
        main(arguments)
    except ValueError as error:
        parser.exit(2, f"remask: {error}\n")
