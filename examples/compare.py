"""Compares runs: their validation loss, against tokens or seconds. The plot needs matplotlib.

    python examples/compare.py runs/a runs/b --x seconds --out compare.png

Each run is labelled by the settings in which it differs, as its run.json has them. The table also
says when each run first reached the highest of the last losses, between two validations.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

NO_EFFECT = {"checkpoint_dir", "resume", "json", "repo_id", "tensorboard", "timeout", "prompt"}
NO_EFFECT |= {"log_interval", "eval_interval", "checkpoint_interval"}


class Run(NamedTuple):
    folder: Path
    flags: dict[str, object]  # every setting's value
    said: set[str]  # those that were typed
    x: np.ndarray  # at each validation
    loss: np.ndarray


def read(folder: Path, axis: str) -> Run:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text("utf-8").splitlines())
    validations = [line for line in lines if "val_nelbo" in line]
    if not validations:
        raise ValueError(f"{folder} has no validation yet")
    if any(axis not in line for line in validations):
        raise ValueError(f"{folder} has not logged its {axis}: pass --x step")
    x, loss = np.transpose([(line[axis], line["val_nelbo"]) for line in validations])
    file = folder / "run.json"
    record = json.loads(file.read_text("utf-8")) if file.exists() else {"flags": {}, "said": {}}
    return Run(folder, record["flags"], set(record["said"]), x, loss)


def labels(runs: list[Run]) -> list[str]:
    """Only what was typed is named, since the other settings follow from that."""
    known = [run.flags for run in runs if run.flags]
    typed = set().union(*(run.said for run in runs)) - NO_EFFECT
    differing = sorted(name for name in typed if len({str(x.get(name)) for x in known}) > 1)
    named = []
    for run in runs:
        own = [f"--{name} {run.flags[name]}" for name in differing if name in run.said]
        named.append(f"{run.folder.name}: {' '.join(own)}" if own else run.folder.name)
    return named


def reaches(run: Run, target: float) -> float:
    """Where the straight line between two validations first comes down to the target."""
    after = int(np.argmax(run.loss <= target))
    around = [after, max(after - 1, 0)]
    return float(np.interp(target, run.loss[around], run.x[around]))


def plot(runs: list[Run], axis: str, out: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["text.parse_math"] = False  # a $ in a name is only text
    _, axes = plt.subplots(figsize=(7, 4))
    curves = [axes.plot(run.x, run.loss, "o-", markersize=3)[0] for run in runs]
    axes.set(xlabel=axis, ylabel="validation loss, nats per token", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(curves, labels(runs), frameon=False, fontsize=8)
    plt.savefig(out, dpi=130, bbox_inches="tight")


def main(args: argparse.Namespace) -> None:
    runs = [read(folder, args.x) for folder in args.runs]
    target = max(run.loss[-1] for run in runs)
    print(f"{'last loss':>10}{args.x:>16}{f'to {target:.3f}':>16}  run")
    for run, label in zip(runs, labels(runs), strict=True):
        print(f"{run.loss[-1]:10.3f}{run.x[-1]:16,.1f}{reaches(run, target):16,.1f}  {label}")
    if args.out:
        plot(runs, args.x, args.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("--x", choices=["tokens", "seconds", "step"], default="tokens")
    parser.add_argument("--out", help="a picture to write, such as compare.png")
    try:
        main(parser.parse_args())
    except (ValueError, OSError, ModuleNotFoundError) as error:
        parser.exit(2, f"compare: {error}\n")
