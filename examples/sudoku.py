"""Learns Sudoku from solved grids alone, and solves puzzles by filling their holes.

    python examples/sudoku.py             # 6 x 6, for a CPU
    python examples/sudoku.py --size 9    # for a GPU
    python examples/sudoku.py --size 9 --clues 17 --best_of 64

The model never sees a puzzle in training, and no rule helps it. A puzzle is simply a grid with
masks. What matters is the order: a masked diffusion model can begin where it is surest. It can
also check each cell of a finished grid against the others, and so pick the best of many tries.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING or (Path(__file__).resolve().parents[1] / "mdlm.py").exists():  # in a clone
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import data, launch, mdlm
else:
    from flat_mdlm import data, launch, mdlm

TRAINING = {  # narrow and deep learns this far sooner than wide and shallow
    6: "--dim 64 --heads 4 --head_dim 16 --mlp_dim 128 --layers_per_block 4 --batch_size 32 "
    "--seq_len 38 --muon_lr 0.02 --weight_decay 0.01",
    9: "--dim 256 --heads 4 --head_dim 64 --mlp_dim 704 --layers_per_block 8 --batch_size 512",
}
STEPS = {6: 2_000, 9: 7_000}
GRIDS = {6: 70_000, 9: 600_000}
CLUES = {6: 14, 9: 30}

# ---- The rules. They make the data and mark the answers, and the model is never told them --------


def units(size: int) -> np.ndarray:
    """The cells of each row, column and box. A box is three cells wide."""
    cells = np.arange(size * size).reshape(size, size)
    boxes = cells.reshape(3, size // 3, size // 3, 3).swapaxes(1, 2).reshape(size, size)
    return np.concatenate([cells, cells.T, boxes])


def solutions(puzzle: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """All of them, in a random order, by trying first the cell that has the fewest options."""
    size = math.isqrt(len(puzzle))
    grid = puzzle.tolist()
    homes = (np.argsort(units(size).ravel()).reshape(-1, 3) // size).tolist()  # each cell's units
    # For each unit, the set of its digits, as the bits of a number.
    used = [sum(1 << digit for digit in set(unit) - {0}) for unit in puzzle[units(size)].tolist()]

    def search(blanks: list[int]) -> Iterator[np.ndarray]:
        taken = {x: used[homes[x][0]] | used[homes[x][1]] | used[homes[x][2]] for x in blanks}
        if not blanks:
            yield np.array(grid)
            return
        cell = max(blanks, key=lambda x: taken[x].bit_count())
        for digit in sorted(range(1, size + 1), key=lambda _: rng.random()):
            if not taken[cell] >> digit & 1:
                grid[cell] = digit
                for unit in homes[cell]:
                    used[unit] ^= 1 << digit
                yield from search([x for x in blanks if x != cell])
                for unit in homes[cell]:
                    used[unit] ^= 1 << digit

    return search(np.flatnonzero(puzzle == 0).tolist())


def solved_grids(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Some are found by search. Renaming digits and moving rows and columns gives the rest."""

    def shuffled(groups: int) -> np.ndarray:  # an order of lines that keeps each box together
        outer = rng.random((count, groups, 1))
        inner = rng.random((count, groups, size // groups))
        return (outer + inner * 1e-9).reshape(count, size).argsort(1)

    found = np.array([next(solutions(np.zeros(size * size, int), rng)) for _ in range(2_000)], "i1")
    which = rng.integers(len(found), size=(count, 1, 1))
    rows = shuffled(3)[:, :, None]
    columns = shuffled(size // 3)[:, None, :]
    grids = found.reshape(-1, size, size)[which, rows, columns].reshape(count, -1)
    return 1 + np.take_along_axis(shuffled(1).astype("i1"), grids - 1, 1)


def fresh_puzzle(size: int, rng: np.random.Generator, clues: int | None = None) -> np.ndarray:
    """With that many clues, or else with the fewest that five tries reach: about 9 in the small
    grid, and 23 in the large one."""
    clues = clues or CLUES[size]
    tries = []
    for _ in range(5):
        tries.append(thinned_grid(size, clues, rng))
        if np.count_nonzero(tries[-1]) == clues:
            break
    return min(tries, key=np.count_nonzero)


def thinned_grid(size: int, clues: int, rng: np.random.Generator) -> np.ndarray:
    """Takes clues out of a new grid, for as long as it keeps just one solution."""
    puzzle = next(solutions(np.zeros(size * size, int), rng))
    for cell in rng.permutation(size * size):
        if np.count_nonzero(puzzle) == clues:
            break
        fewer = np.where(np.arange(size * size) == cell, 0, puzzle)
        answers = solutions(fewer, rng)
        next(answers)
        if next(answers, None) is None:
            puzzle = fewer
    return puzzle


def is_solved(grid: np.ndarray, puzzle: np.ndarray) -> bool:
    size = math.isqrt(len(grid))
    valid = (np.sort(grid[units(size)]) == np.arange(1, size + 1)).all()
    return bool(valid and ((grid == puzzle) | (puzzle == 0)).all())


# ---- The model. It reads a grid as a text of digits ----------------------------------------------


def as_bytes(grids: np.ndarray) -> np.ndarray:
    """Line ends help to find a cell's place in the large grid. The small one is quicker without."""
    line_ends = range(9, 81, 9) if grids.shape[1] == 81 else []
    return np.insert(grids.astype(np.uint8) + ord("0"), line_ends, ord("\n"), axis=1)


def train(size: int, steps: int, folder: Path) -> None:
    """A pair with an empty prompt has a row to itself, so each cell always has the same place."""
    grids = as_bytes(solved_grids(size, min(GRIDS[size], 512 * steps), np.random.default_rng(0)))
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "grids.jsonl")
        with file.open("w") as out:
            for grid in grids:
                print(json.dumps({"prompt": "", "response": grid.tobytes().decode()}), file=out)
        flags = f"--preset small {TRAINING[size]} --total_steps {steps} --eval_interval {steps}"
        flags += " --tilt 0"  # grids with few blanks are where the rules show first
        paths = ["--data", str(file), "--checkpoint_dir", str(folder), "--resume"]
        command = [sys.executable, launch.__file__, *flags.split(), *paths]
        status = subprocess.run(command, stdout=subprocess.DEVNULL).returncode
    if status:
        sys.exit(status)


def trained_model(size: int, steps: int | None, folder: Path) -> launch.Model:
    """The one in the folder, after any steps that it has yet to take."""
    if data.newest_checkpoint(folder) is None:
        train(size, steps or STEPS[size], folder)
        return launch.load(folder)
    _, info = data.load_checkpoint(folder)
    if "flags" not in info or math.isqrt(info["config"]["seq_len"]) != size:
        raise ValueError(f"{folder} holds no run for --size {size}")
    planned = info["flags"]["total_steps"]
    if steps not in (None, planned):
        raise ValueError(f"{folder} holds a run of {planned} --steps: take another folder")
    if info["step"] < planned:
        train(size, planned, folder)
    return launch.load(folder)


def as_canvases(model: launch.Model, puzzles: np.ndarray) -> np.ndarray:
    """A blank is a mask. The mark opens the row and ends fill it, as they did in training."""
    text = as_bytes(puzzles).astype(int)
    rows = np.where(text == ord("0"), model.config.mask_id, text)
    marks = len(model.prompt_ids(""))
    ends = model.config.seq_len - marks - text.shape[1]
    return np.pad(rows, ((0, 0), (marks, ends)), constant_values=data.Tokenizer().end)


def as_grids(model: launch.Model, canvases: list[np.ndarray], size: int) -> np.ndarray:
    cells = np.flatnonzero(as_bytes(np.zeros((1, size * size)))[0] != ord("\n"))
    return np.array(canvases)[:, len(model.prompt_ids("")) + cells] - ord("0")


def solved_share(model: launch.Model, puzzles: np.ndarray, **how: object) -> float:
    """One cell a pass, and by default with the likeliest digit."""
    filled = model.fill(as_canvases(model, puzzles), batch_size=256, **{"temperature": 0} | how)
    grids = as_grids(model, filled, math.isqrt(puzzles.shape[1]))
    return float(np.mean(list(map(is_solved, grids, puzzles))))


def stages(model: launch.Model, puzzle: np.ndarray) -> np.ndarray:
    """The puzzle, and its grid after each pass."""
    canvas = as_canvases(model, puzzle[None])
    how = mdlm.Sampling(temperature=0, order="confidence")
    passes = [rows[0] for rows in mdlm.generate(model.weights, model.config, canvas, how)]
    return np.array([puzzle, *as_grids(model, passes, math.isqrt(len(puzzle)))])


# ---- The command ---------------------------------------------------------------------------------


def read_puzzles(file: Path, size: int) -> np.ndarray:
    lines = [line.strip().replace(".", "0") for line in file.read_text("utf-8-sig").splitlines()]
    for number, line in enumerate(lines, 1):
        if line and (len(line) != size * size or set(line) - set("0123456789"[: size + 1])):
            raise ValueError(f"{file}, line {number}: expected {size * size} digits or dots")
    if not any(lines):
        raise ValueError(f"{file} has no puzzle")
    return np.array([list(map(int, line)) for line in lines if line])


def side_by_side(grids: list[np.ndarray], size: int) -> str:
    cells = [[str(x) if 1 <= x <= size else "." for x in grid] for grid in grids]
    rows = [[" ".join(grid[i : i + size]) for grid in cells] for i in range(0, size * size, size)]
    return "\n".join("    ".join(row) for row in rows)


def main(args: argparse.Namespace, folder: Path) -> None:
    size = args.size
    puzzles = read_puzzles(args.puzzles, size) if args.puzzles else None
    model = trained_model(size, args.steps, folder)
    if puzzles is None:
        rng = np.random.default_rng(1)
        puzzles = np.array([fresh_puzzle(size, rng, args.clues) for _ in range(200)])

    solved = {name: solved_share(model, puzzles, order=name) for name in mdlm.ORDERS}
    solved["left_to_right"] = solved.pop("fronts")  # which it is, with one cell a pass
    if args.best_of:
        start = time.perf_counter()
        solved["best_of"] = solved_share(
            model, puzzles, order="entropy", temperature=1, best_of=args.best_of
        )
        seconds = (time.perf_counter() - start) / len(puzzles)
        print(f"\nThe best of {args.best_of} took {seconds:.3f} s for a puzzle.", file=sys.stderr)

    grids = stages(model, puzzles[0])
    shown = [grids[round(x)] for x in np.linspace(0, len(grids) - 1, 30 // size)]
    print(f"\nOne puzzle, surest cell first:\n\n{side_by_side(shown, size)}\n", file=sys.stderr)
    clues = round(np.count_nonzero(puzzles) / len(puzzles), 1)
    if args.json:
        result = {"puzzles": len(puzzles), "clues": clues, "solved": solved}
        print(json.dumps(result | {"stages": grids.tolist()}))
    else:
        print(f"Of {len(puzzles)} puzzles with {clues:g} clues on average, solved in each order:")
        print("\n".join(f"  {name:16}{share:6.1%}" for name, share in solved.items()))


def positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word} is no number from 1 up")
    return int(word)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, choices=[6, 9], default=6)
    parser.add_argument("--checkpoint_dir", type=Path, help="keep the model here, or reuse it")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--puzzles", type=Path, help="one a line, with 0 or . for a blank")
    source.add_argument("--clues", type=positive, help="of fresh puzzles, or as few as it reaches")
    parser.add_argument(
        "--best_of", type=positive, help="of N tries, keep the best by pseudo-likelihood"
    )
    parser.add_argument("--steps", type=positive, help="of training")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if (arguments.clues or 0) >= arguments.size**2:
        parser.error("--clues leaves no blank")
    with tempfile.TemporaryDirectory() as temporary:
        try:
            main(arguments, arguments.checkpoint_dir or Path(temporary))
        except (ValueError, OSError) as error:
            parser.exit(2, f"sudoku: {error}\n")
        except KeyboardInterrupt:
            parser.exit(130, "sudoku: interrupted\n")
