"""Learning from a reward, with `Trainer.step`'s row weights. It takes about a minute on a CPU.

A model first learns, from examples, to answer a word in any of four ways. Then a function rewards
one of them. For each prompt the model writes a group of answers, and each answer's gradient is
weighted by its *advantage*: how much better it did than its group. That is REINFORCE with GRPO's
baseline (Shao et al., 2024), and with the bound in the place of the likelihood.
"""

import argparse
import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING or (Path(__file__).resolve().parents[1] / "mdlm.py").exists():  # in a clone
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import launch
else:
    from flat_mdlm import launch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.parse_args()
LESSONS = 400
ROUNDS = 120
GROUP = 8

rng = np.random.default_rng(0)
words = rng.permutation(["".join(letters) for letters in itertools.product("abcdefgh", repeat=4)])
new_words, known_words = np.split(words, [400])
model = launch.new_model("tiny", seq_len=9, dim=64, heads=4, head_dim=16, mlp_dim=128)
given = np.tile(np.arange(9) < 5, (64, 1))  # a row is "abcd=dcba", and its prompt is not scored


def any_answer(word: str) -> str:
    return rng.choice([word, word[::-1], word.upper(), word[::-1].upper()])


def reward(word: str, answer: str) -> float:
    return float(answer == word[::-1])


def attempt(words: np.ndarray, tries: int, seed: int) -> tuple[list[list[int]], np.ndarray]:
    """The rows that the model writes, and their rewards: (words, tries)."""
    prompts = [f"{word}=" for word in words]
    samples = model.write(prompts, length=4, num_samples=tries, seed=seed)
    rewards = [reward(word, x.answer) for word, x in zip(words.repeat(tries), samples, strict=True)]
    return [sample.ids for sample in samples], np.reshape(rewards, (-1, tries))


trainer = launch.Trainer(model, total_steps=LESSONS, muon_lr=0.02, adamw_lr=0.01)
for _lesson in range(LESSONS):
    texts = [f"{word}={any_answer(word)}" for word in rng.choice(known_words, 64)]
    trainer.step([list(text.encode()) for text in texts], given)
_, before = attempt(new_words, tries=8, seed=0)
print(f"reward on new prompts, before: {before.mean():.3f}", flush=True)

trainer = launch.Trainer(model, total_steps=ROUNDS, muon_lr=1e-3, adamw_lr=1e-3, weight_decay=0)
for number in range(1, ROUNDS + 1):
    rows, rewards = attempt(rng.choice(known_words, 64 // GROUP), tries=GROUP, seed=number)
    advantages = rewards - rewards.mean(1, keepdims=True)
    trainer.step(rows, given, row_weights=advantages.ravel())
    if number % 20 == 0:
        print(f"round {number}: {rewards.mean():.3f}", flush=True)
_, after = attempt(new_words, tries=8, seed=0)
print(f"reward on new prompts, after: {after.mean():.3f}")
