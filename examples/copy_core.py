"""Copies the core into a new folder: the six files, each cut at its line.

    python examples/copy_core.py my_trainer
    cd my_trainer && python launch.py --nproc 8 && python test_gradcheck.py

What is left is a whole trainer, at full speed, to read from the top and to make your own.
"""

import argparse
from importlib import import_module
from pathlib import Path

LINE = "# ==== The core ends here"
FILES = "kernels.py", "mdlm.py", "optim.py", "data.py", "launch.py", "test_gradcheck.py"
PROGRAMS = {"launch.py": "plain_main()", "test_gradcheck.py": "sys.exit(main(sys.argv[1:]))"}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path, help="a new or empty folder")
folder = parser.parse_args().folder.expanduser()

source = Path(__file__).resolve().parents[1]
if not (source / "mdlm.py").exists():  # this is no clone, so take the installed files
    source = Path(import_module("flat_mdlm").__path__[0])

try:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        parser.exit(2, f"copy_core: {folder} is not empty: name a new folder\n")
    for name in FILES:
        core, _, _ = (source / name).read_text("utf-8").partition(LINE)
        core = core.rstrip() + "\n"
        if name in PROGRAMS:
            core += f'\n\nif __name__ == "__main__":\n    {PROGRAMS[name]}\n'
        (folder / name).write_text(core, "utf-8")
        print(f"{len(core.splitlines()):6,} lines  {folder / name}")
except OSError as error:
    parser.exit(2, f"copy_core: {error}\n")
