"""Finds the Paddle to build against, without importing it.

CMake runs this as a script, and scikit-build-core calls its hooks for the dependencies.
`paddlepaddle` and `paddlepaddle-gpu` both own the folder `paddle`, so requiring the first outright
would overwrite a user's GPU install.
"""

from __future__ import annotations

import os
import re
import site
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

# The extra `cpu` in pyproject.toml names the same release.
DEFAULT_PADDLE = "paddlepaddle==3.3.1"


class Paddle(NamedTuple):
    root: Path
    distribution: str
    version: str


def target_folders() -> list[str]:
    # pip's isolation takes the target environment off sys.path, but `site` still knows it.
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [*user, *site.getsitepackages()]


def find_paddle() -> Paddle | None:
    for folder in [*sys.path, *target_folders()]:
        version_file = Path(folder, "paddle", "version", "__init__.py")
        if version_file.is_file():
            facts = version_facts(version_file)
            name = "paddlepaddle" if facts["cuda_version"] == "False" else "paddlepaddle-gpu"
            return Paddle(version_file.parents[1], name, facts["full_version"])
    return None


def version_facts(path: Path) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= *'(.*)'$", path.read_text("utf-8"), re.MULTILINE))


def wants_paddle() -> bool:
    return os.environ.get("FASTDEPLOY_PADDLE", "").upper() not in {"OFF", "0", "NO", "FALSE"}


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    return [DEFAULT_PADDLE] if wants_paddle() and find_paddle() is None else []


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    """Requires the Paddle that was built against, where that is known to be safe.

    Only pip's isolation shows the target environment. Under any other the target may hold a GPU
    Paddle unseen, and with none its Paddle is installed already.
    """
    dependencies = list(settings["always"])
    # pip would replace NumPy 1 to suit the newest ml_dtypes, and Paddle 2 crashes beside NumPy 2.
    if any(any(Path(folder).glob("numpy-1.*-info")) for folder in target_folders()):
        dependencies.append("numpy<2")
    paddle = find_paddle()
    if paddle and wants_paddle() and any("pip-build-env-" in folder for folder in sys.path):
        dependencies.append(f"{paddle.distribution}=={paddle.version}")
        # Paddle imports setuptools without requiring it.
        dependencies.append("setuptools")
    return {"dependencies": dependencies}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__" and (found := find_paddle()):
    print(f"{found.root};{found.distribution} {found.version}")
