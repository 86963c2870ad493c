"""Draws the pictures in docs/. Needs matplotlib.

    python dev/plot.py speed flat-mdlm=1606000 PyTorch=1277000 --out speed.png
    python dev/plot.py orders docs/orders.json --out orders.png
    python dev/plot.py sudoku result.json --out sudoku.png
    python dev/plot.py writing examples/shakespeare.safetensors --out writing.gif

`speed` takes tokens a second, `orders` each model's `exact_nll` by order and tokens a pass, and
`sudoku` the output of `examples/sudoku.py --json`. `writing` films the README's first command.
examples/compare.py draws the losses.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}


def speed(pairs):
    names, rates = zip(*(pair.rsplit("=", 1) for pair in pairs), strict=True)
    _, axes = plt.subplots(figsize=(7, 0.7 + 0.5 * len(names)))
    bars = axes.barh(names, list(map(float, rates)), color=["C0"] + ["0.7"] * (len(names) - 1))
    axes.bar_label(bars, fmt="{:,.0f}", padding=4)
    axes.set(xlabel="training tokens a second", xticks=[], xmargin=0.15)
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()


def orders(files):
    (file,) = files
    models = json.loads(Path(file).read_text())
    _, panels = plt.subplots(1, len(models), figsize=(9, 3), squeeze=False)
    for axes, (title, by_order) in zip(panels[0], models.items(), strict=True):
        axes.axhline(by_order["random"]["1"], color="0.6", linestyle=":")
        for order, colour in ("margin", "C3"), ("random", "0.4"), ("fronts", "C0"):
            x, losses = list(map(int, by_order[order])), list(by_order[order].values())
            axes.semilogx(x, losses, "o-", color=colour, base=2)
            axes.annotate(f"  {order}", (x[-1], losses[-1]), color=colour, va="center")
        axes.set(title=title, xlabel="tokens a pass", xlim=(0.85, 70))
        axes.set_xticks([1, 2, 4, 8, 16, 32], [1, 2, 4, 8, 16, 32])
    panels[0, 0].set_ylabel("exact loss, nats a token")


def writing(files, out):
    """A frame for each pass. What is new since the frame before is in colour."""
    sys.path.insert(0, str(Path(__file__).parent.parent))
    import launch
    import mdlm

    model = launch.load(*files, device="cpu")
    mask = model.config.mask_id
    canvas = np.array([*b"ROMEO:", *[mask] * 200])
    how = mdlm.Sampling(steps=50, temperature=0.7, end=model.tokenizer.end)
    passes = mdlm.generate(model.weights, model.config, canvas[None], how)
    stages = [canvas, *(rows[0] for rows in passes)]
    lines = model.tokenizer.decode(stages[-1]).split("\n")  # each letter keeps its final place
    cells = [(8 + 11 * x, 8 + 24 * y) for y, line in enumerate(lines) for x in range(len(line) + 1)]
    font = ImageFont.truetype(findfont("monospace"), 18)
    frames = []
    for before, ids in itertools.pairwise([canvas, *stages, stages[-1]]):
        frames.append(Image.new("RGB", tuple(np.max(cells, 0) + 30), "white"))
        pen = ImageDraw.Draw(frames[-1])
        for (x, y), old, token in zip(cells, before, ids, strict=False):
            if token == mask:
                pen.rectangle((x + 1, y + 3, x + 9, y + 19), fill="gainsboro")
            elif chr(token).isprintable():
                pen.text((x, y), chr(token), "black" if old == token else "crimson", font)
    pauses = [120] * (len(frames) - 1) + [3000]
    frames[0].save(out, save_all=True, append_images=frames[1:], duration=pauses, loop=0)


def sudoku(files, shown=5):
    """One puzzle filling in. Clues are black, and what is new since the grid before is in red."""
    (file,) = files
    stages = np.array(json.loads(Path(file).read_text())["stages"])
    size, passes = round(stages.shape[1] ** 0.5), np.linspace(0, len(stages) - 1, shown).round()
    before = stages[0]
    for axes, number in zip(
        plt.subplots(1, shown, figsize=(9, 2))[1], passes.astype(int), strict=True
    ):
        for cell, digit in enumerate(stages[number]):
            row, column = divmod(cell, size)
            if not 1 <= digit <= size:
                axes.add_patch(plt.Rectangle((column, row), 1, 1, fc="0.87"))
            else:
                colour = "k" if stages[0, cell] else "C0" if before[cell] == digit else "C3"
                axes.text(column + 0.5, row + 0.55, digit, ha="center", va="center", color=colour)
        for line in range(size + 1):
            axes.axvline(line, color="k", linewidth=0.3 if line % 3 else 1.3)
            axes.axhline(line, color="k", linewidth=0.3 if line % (size // 3) else 1.3)
        axes.set(xlim=(-0.05, size + 0.05), ylim=(size + 0.05, -0.05), aspect=1)
        axes.set_title(f"pass {number}" if number else "puzzle", fontsize=10)
        axes.axis("off")
        before = stages[number]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kind", choices=["speed", "orders", "sudoku", "writing"])
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--out", required=True)
    args = parser.parse_args()
    if args.kind == "writing":
        writing(args.inputs, args.out)
    else:
        globals()[args.kind](args.inputs)
        plt.savefig(args.out, dpi=130, bbox_inches="tight")
