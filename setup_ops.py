"""`python setup_ops.py install` or `build`, as Paddle's custom ops are usually set up.

Both hand over to pip, so there is one build. Further arguments go to pip.
"""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PIP_COMMANDS = {
    "install": ["install"],
    "build": ["wheel", "--no-deps", "--wheel-dir", str(ROOT / "dist")],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=PIP_COMMANDS, help="install, or build a wheel in dist/")
    options, pip_arguments = parser.parse_known_args()
    pip = [sys.executable, "-m", "pip", *PIP_COMMANDS[options.command], *pip_arguments, str(ROOT)]
    return subprocess.call(pip)


if __name__ == "__main__":
    sys.exit(main())
