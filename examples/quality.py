"""How good are a model's samples? Generative perplexity, as the diffusion papers report it.

    python examples/quality.py runs/a --data input.txt --steps 8 32 128 --out quality.png

A causal language model, the *judge*, reads the samples, and its perplexity on them is the figure.
Text that repeats itself is easy to predict, so a low temperature or a greedy order games that
figure: trust it only where the samples' entropy, too, is near that of real text.

It needs `pip install torch transformers matplotlib`, and downloads the judge from the Hub.
"""

import argparse
import json
import math
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

# transformers imports a package named `kernels`, so our files must not be on the path.
CLONE = Path(__file__).resolve().parents[1]
if (CLONE / "mdlm.py").exists():
    sys.modules.setdefault("flat_mdlm", ModuleType("flat_mdlm")).__path__ = [str(CLONE)]
if TYPE_CHECKING:
    import data, launch
else:
    from flat_mdlm import data, launch


class Judge:
    def __init__(self, name: str, device: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.device = device if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, use_safetensors=True)
        self.model.to(self.device)

    def nats(self, text: str) -> list[float]:
        """-log p of each of the text's tokens but the first, which has nothing before it. A text
        that is too long for the judge is cut into windows, which overlap by that one token."""
        import torch

        ids = self.tokenizer(text, return_tensors="pt").input_ids[0].to(self.device)
        window = self.model.config.max_position_embeddings
        nats = []
        for start in range(0, len(ids) - 1, window - 1):
            piece = ids[start : start + window]
            with torch.no_grad():
                log_p = self.model(piece[None]).logits[0, :-1].float().log_softmax(-1)
            nats += (-log_p.gather(1, piece[1:, None])).flatten().tolist()
        return nats


@dataclass
class Quality:
    perplexity: float  # over all the texts' tokens, as the judge cuts them
    entropy: float  # of the counts of a row's own ids, in nats, averaged over the rows


def entropy(ids: np.ndarray) -> float:
    _, counts = np.unique(ids, return_counts=True)
    p = counts / counts.sum()
    return float(-(p * np.log(p)).sum())


def quality(rows: list[np.ndarray], tokenizer: data.Tokenizer, judge: Judge) -> Quality:
    """A row may hold several documents, and the judge reads each by itself."""
    nats = []
    for row in rows:
        for document in np.split(row, np.flatnonzero(row == tokenizer.end)):
            nats += judge.nats(tokenizer.decode(document))
    if not nats:
        raise ValueError("the samples hold no text to judge")
    return Quality(math.exp(np.mean(nats)), float(np.mean([entropy(row) for row in rows])))


def plot(by_steps: dict[int, Quality], real: Quality, out: str) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), layout="tight")
    for axes, (name, of_real_text) in zip(panels, asdict(real).items(), strict=True):
        axes.semilogx(list(by_steps), [getattr(x, name) for x in by_steps.values()], "o-", base=2)
        axes.axhline(of_real_text, color="0.5", linestyle="--")
        axes.set(xlabel="steps", ylabel=name)
        axes.legend(["samples", "real text"], frameon=False)
    figure.savefig(out, dpi=130)


def main(args: argparse.Namespace) -> None:
    model = launch.load(args.checkpoint)
    config = model.config
    if model.tokenizer is None or model.pairs:
        raise ValueError(f"{args.checkpoint} must be a model of text, with its tokenizer")
    length = config.seq_len
    held_out = data.open_corpus(args.data, model.tokenizer, scoring=True).val
    rows = data.Rows(held_out, length, config.vocab_size, args.seed)
    if not rows:
        raise ValueError(f"{args.data} is too short to hold any text out")
    real_rows = rows.take(range(min(args.num_samples, len(rows))))
    judge = Judge(args.judge, model.device)
    real = quality([row[row != config.mask_id] for row in real_rows], model.tokenizer, judge)

    by_steps = {}
    canvases = np.full((args.num_samples, length), config.mask_id)
    for steps in sorted(args.steps or {max(1, length // x) for x in (32, 8, 2, 1)}):
        how = {"steps": steps, "temperature": args.temperature, "seed": args.seed}
        samples = model.fill(canvases, end=None, **how)  # whole rows, as the real ones are
        by_steps[steps] = quality(samples, model.tokenizer, judge)

    if args.json:
        figures = [{"steps": steps, **asdict(x)} for steps, x in by_steps.items()]
        print(json.dumps({"judge": args.judge, "samples": figures, "real": asdict(real)}))
    else:
        print(f"{'steps':>10}{'perplexity':>12}{'entropy':>9}")
        for name, x in [*by_steps.items(), ("real text", real)]:
            print(f"{name:>10}{x.perplexity:12.1f}{x.entropy:9.3f}")
        print("Repetition lowers perplexity too: trust it only near the real text's entropy.")
    if args.out:
        plot(by_steps, real, args.out)


if __name__ == "__main__":
    shakespeare = Path(__file__).with_name("shakespeare.safetensors")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", nargs="?", default=shakespeare)
    parser.add_argument(
        "--data", required=True, help="real text, of which the held-out part is read"
    )
    parser.add_argument("--judge", default="openai-community/gpt2-large", help="a causal model")
    parser.add_argument("--steps", type=int, nargs="+", help="default: four, up to one a token")
    parser.add_argument("--num_samples", type=int, default=32)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--out", help="a picture to write, such as quality.png")
    arguments = parser.parse_args()
    if arguments.num_samples < 1:
        parser.error("--num_samples must be 1 or more")
    try:
        main(arguments)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        parser.exit(2, f"quality: {str(error).splitlines()[0]}\n")
