"""Finds the Paddle to build against, without importing it.

CMake runs this as a script, and scikit-build-core calls its hooks for the dependencies.
Every distribution of Paddle owns the folder `paddle`, and their versions differ from the one that
the code reports, so any requirement could make pip overwrite the user's. Paddle is therefore
required only of a target, the environment being installed into, that was seen to have none.
"""

from __future__ import annotations

import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

# The newest release with a wheel on PyPI. The extra `cpu` in pyproject.toml names the same ones.
DEFAULT_RELEASES = {"x86_64": "3.3.1", "aarch64": "3.2.2"}
ABIS_WITH_A_WHEEL = r"cpython-31[0-3]-(x86_64|aarch64)-linux-gnu"
WITHOUT_PADDLE = "set FASTDEPLOY_PADDLE=OFF to build the ops for NumPy, PyTorch and CuPy alone"


class Paddle(NamedTuple):
    root: Path
    distribution: str
    version: str


def python_of_pip() -> str | None:
    """The target's interpreter, if this is an isolated build of pip's that reveals it."""
    prefix = Path(sys.prefix)
    if prefix.name.startswith("pip-build-env-"):
        # A virtual environment of its own. From Python 3.11 on, one records who made it.
        record = (prefix / "pyvenv.cfg").read_text("utf-8")
        maker = re.search(r"^command = (.*?) -m venv ", record, re.MULTILINE)
        return maker[1] if maker else None
    return sys.executable if any("pip-build-env-" in folder for folder in sys.path) else None


def target_folders() -> list[str] | None:
    """The target's `sys.path`, or None where pip does not reveal it."""
    python = python_of_pip()
    if python is None:
        return None
    # These two are how pip hides the target, including a Paddle from `pip install --user`.
    plain = {k: v for k, v in os.environ.items() if k not in {"PYTHONPATH", "PYTHONNOUSERSITE"}}
    program = "import json, sys; print(); print(json.dumps(sys.path))"
    return json.loads(subprocess.check_output([python, "-c", program], env=plain).splitlines()[-1])


def visible_folders() -> list[str]:
    return [*sys.path, *(target_folders() or [])]


def find_paddle(folders: Iterable[str]) -> Paddle | None:
    roots = (Path(folder, "paddle") for folder in folders)
    root = next((root for root in roots if (root / "__init__.py").is_file()), None)
    if root is None:
        return None
    version_file = root / "version/__init__.py"
    text = version_file.read_text("utf-8") if version_file.is_file() else ""
    facts = dict(re.findall(r"""^(\w+) *= *['"](.*)['"]$""", text, re.MULTILINE))
    if not {"cuda_version", "full_version"} <= set(facts) or not (root / "base").is_dir():
        sys.exit(
            f"fastdeploy-ops needs Paddle 2.6 or later, but the one in {root} is older or "
            f"incomplete. Upgrade it, or {WITHOUT_PADDLE}."
        )
    name = "paddlepaddle" if facts["cuda_version"] == "False" else "paddlepaddle-gpu"
    return Paddle(root, name, facts["full_version"])


def default_paddle() -> str:
    abi = sysconfig.get_config_var("SOABI")
    if not (known := re.fullmatch(ABIS_WITH_A_WHEEL, abi)):
        sys.exit(
            f"Paddle has no wheel for this Python, {platform.python_version()} ({abi}). It has "
            "them for CPython 3.10 to 3.13 with the GIL, on x86-64 and aarch64 Linux with glibc. "
            f"Use one of those, or install a Paddle of your own first, or {WITHOUT_PADDLE}."
        )
    return f"paddlepaddle=={DEFAULT_RELEASES[known[1]]}"


def wants_paddle() -> bool:
    return os.environ.get("FASTDEPLOY_PADDLE", "").upper() not in {"OFF", "0", "NO", "FALSE"}


def require_linux() -> None:
    if platform.system() != "Linux":
        name = platform.system().replace("Darwin", "macOS")
        sys.exit(
            f"fastdeploy-ops builds only on Linux, and this is {name}. "
            "Install it in a Linux container or virtual machine."
        )


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    require_linux()
    return [default_paddle()] if wants_paddle() and not find_paddle(visible_folders()) else []


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    require_linux()
    dependencies = list(settings["always"])
    target = target_folders()
    # pip would replace NumPy 1 to suit the newest ml_dtypes, and Paddle 2 crashes beside NumPy 2.
    if any(any(Path(folder).glob("numpy-1.*-info")) for folder in target or sys.path):
        dependencies.append("numpy<2")
    if wants_paddle():
        dependencies.append("setuptools")  # Paddle imports it without requiring it
        if target is not None and not find_paddle(target):
            dependencies.append(default_paddle())
    return {"dependencies": dependencies}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__" and (found := find_paddle(visible_folders())):
    print(f"{found.root};{found.distribution} {found.version}")
