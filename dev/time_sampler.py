"""Times the sampler once its kernels are compiled. It takes the flags of `--mode sample`.

python dev/time_sampler.py --checkpoint runs/a --length 256 --num_samples 64
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import launch  # noqa: E402

if __name__ == "__main__":
    run, given = launch._parse(["--mode", "sample", *sys.argv[1:]])
    ranks = launch._Ranks(given)
    launch._pick_device(run, loud=True)
    ranks.connect(run.device)
    launch._sample(run, given, ranks)
    result = launch._sample(run, given, ranks)
    result["tokens_per_s"] = round(sum(map(len, result.pop("ids"))) / result["seconds"])
    print({key: value for key, value in result.items() if key != "texts"})
