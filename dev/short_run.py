"""A training run for a model that is large for a CPU: it validates once, on 48 rows, and saves
nothing. It takes the flags of launch.py.

python dev/short_run.py --checkpoint HuggingFaceTB/SmolLM2-135M --data input.txt --total_steps 12
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import launch  # noqa: E402

with tempfile.TemporaryDirectory() as folder:
    run = launch._parse([*sys.argv[1:], "--checkpoint_dir", folder])
    job = launch._Job(dataclasses.replace(run, device="cpu"), launch._Ranks(run, 0, 1))
    while job.step < job.run.total_steps:
        job.trainer.step(*job.next_rows())
    score = launch._evaluate(job.model, job.run, job.ranks, job.rows.val, 48)
    print(f"validation NELBO {score.nelbo:.3f} +- {score.stderr:.3f}")
