"""What the build asks pip for, in environments laid out as installers lay theirs out.

scripts/check_installs runs the installers themselves.
"""

import json
import os
import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.played_paddle import play_paddle

ROOT = Path(__file__).parents[1]
HOOKS = ROOT / "cmake/find_paddle.py"
SITE = "lib/python{}.{}/site-packages".format(*sys.version_info)
DEFAULT = "paddlepaddle==" + {"x86_64": "3.3.1", "aarch64": "3.2.2"}[platform.machine()]
ASK = f"""
import json, runpy
hooks = runpy.run_path({str(HOOKS)!r}, run_name="__main__")
to_build = hooks["get_requires_for_dynamic_metadata"]({{}})
print(json.dumps([to_build, hooks["dynamic_metadata"]({{"always": []}}, {{}})["dependencies"]]))
"""
REVEALING = ["pip", "pip venv"] if sys.version_info >= (3, 11) else ["pip"]


@pytest.fixture
def target(tmp_path):
    venv.create(tmp_path / "my target", symlinks=True)
    return tmp_path / "my target"


def ask(target, isolation, **variables):
    """The Paddle that CMake is given, the build's requirements, and the package's."""
    python = target / "bin/python"
    build = target.with_name("builds-v0" if isolation == "uv" else "pip-build-env-x")
    if isolation == "pip":
        variables |= {"PYTHONPATH": str(build / "site"), "PYTHONNOUSERSITE": "1"}
    elif isolation != "none":
        subprocess.run([python, "-m", "venv", "--without-pip", build], check=True)
        python = build / "bin/python"
    if isolation == "pip venv on 3.10":
        lines = (build / "pyvenv.cfg").read_text().splitlines(keepends=True)
        (build / "pyvenv.cfg").write_text("".join(x for x in lines if not x.startswith("command")))
    kept = {k: v for k, v in os.environ.items() if k not in {"PYTHONPATH", "FASTDEPLOY_PADDLE"}}
    output = subprocess.check_output([python, "-c", ASK], env=kept | variables, text=True)
    *found, requirements = output.splitlines()
    return "".join(found), *json.loads(requirements)


@pytest.mark.parametrize("isolation", REVEALING)
def test_an_empty_target_gets_paddle(target, isolation):
    assert ask(target, isolation) == ("", [DEFAULT], ["setuptools", DEFAULT])


@pytest.mark.parametrize("isolation", [*REVEALING, "none"])
@pytest.mark.parametrize(
    ("distribution", "version", "built_for"),
    [
        ("paddlepaddle-gpu", "2.6.2.post120", "paddlepaddle-gpu 2.6.2"),
        ("paddlepaddle-xpu", "3.3.1", "paddlepaddle 3.3.1"),
        ("paddlepaddle", "3.0.0.dev20250101", "paddlepaddle 3.0.0"),
    ],
)
def test_a_paddle_in_the_target_is_built_against_and_not_required(
    target, isolation, distribution, version, built_for
):
    play_paddle(target / SITE, distribution, version)
    (target / SITE / "numpy-1.26.4.dist-info").mkdir()
    found = f"{target / SITE}/paddle;{built_for}"
    assert ask(target, isolation) == (found, [], ["numpy<2", "setuptools"])


@pytest.mark.parametrize("isolation", ["uv", "pip venv on 3.10"])
def test_a_hidden_target_gets_no_paddle(target, isolation):
    play_paddle(target / SITE, "paddlepaddle-gpu", "3.3.1")
    assert ask(target, isolation) == ("", [DEFAULT], ["setuptools"])


def test_a_paddle_that_was_installed_for_the_user(target, tmp_path):
    venv.create(target, symlinks=True, system_site_packages=True)  # which enables the user's too
    play_paddle(tmp_path / "user" / SITE, "paddlepaddle-gpu", "3.3.1")
    found, _, dependencies = ask(target, "pip", PYTHONUSERBASE=str(tmp_path / "user"))
    assert found.startswith(str(tmp_path / "user")) and "paddle" not in str(dependencies)


def test_a_paddle_that_a_pth_file_provides(target, tmp_path):
    play_paddle(tmp_path / "built", "paddlepaddle-gpu", "0.0.0")
    (target / SITE / "paddle.pth").write_text(str(tmp_path / "built"))
    found = f"{tmp_path}/built/paddle;paddlepaddle-gpu 0.0.0"
    assert ask(target, "pip") == (found, [], ["setuptools"])


@pytest.fixture
def hooks(monkeypatch):
    """In this process, as if it had no Paddle."""
    loaded = runpy.run_path(str(HOOKS))
    monkeypatch.setattr(sys, "path", [p for p in sys.path if not Path(p, "paddle").exists()])
    monkeypatch.delenv("FASTDEPLOY_PADDLE", raising=False)
    return loaded


@pytest.mark.parametrize("missing", ["base", "version"])
def test_an_old_paddle_stops_the_build(hooks, tmp_path, missing):
    play_paddle(tmp_path, "paddlepaddle-gpu", "2.5.2")
    shutil.rmtree(tmp_path / "paddle" / missing)
    with pytest.raises(SystemExit, match=r"needs Paddle 2\.6 or later.*FASTDEPLOY_PADDLE=OFF"):
        hooks["find_paddle"]([tmp_path])


@pytest.mark.parametrize(
    "abi",
    [
        "cpython-314-x86_64-linux-gnu",
        "cpython-313t-x86_64-linux-gnu",
        "cpython-312-x86_64-linux-musl",
        "cpython-312-powerpc64le-linux-gnu",
        "pypy311-pp73",
    ],
)
def test_a_python_for_which_paddle_has_no_wheel(hooks, monkeypatch, abi):
    monkeypatch.setitem(sysconfig.get_config_vars(), "SOABI", abi)
    with pytest.raises(SystemExit, match=f"no wheel .*{abi}.* 3.10 to 3.13.*FASTDEPLOY_PADDLE=OFF"):
        hooks["get_requires_for_dynamic_metadata"]({})
    monkeypatch.setenv("FASTDEPLOY_PADDLE", "OFF")
    assert hooks["get_requires_for_dynamic_metadata"]({}) == []
    assert "paddle" not in str(hooks["dynamic_metadata"]({"always": []}, {}))


@pytest.mark.parametrize(
    ("abi", "marker"), [("310-x86_64", "!= 'aarch64'"), ("313-aarch64", "== 'aarch64'")]
)
def test_the_extra_cpu_names_the_release_that_is_built_against(hooks, monkeypatch, abi, marker):
    monkeypatch.setitem(sysconfig.get_config_vars(), "SOABI", f"cpython-{abi}-linux-gnu")
    [release] = hooks["get_requires_for_dynamic_metadata"]({})
    assert f'"{release}; platform_machine {marker}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(("system", "name"), [("Darwin", "macOS"), ("Windows", "Windows")])
def test_another_operating_system_is_named(hooks, monkeypatch, system, name):
    monkeypatch.setattr(platform, "system", lambda: system)
    with pytest.raises(SystemExit, match=f"only on Linux, and this is {name}"):
        hooks["get_requires_for_dynamic_metadata"]({})
    with pytest.raises(SystemExit, match=f"only on Linux, and this is {name}"):
        hooks["dynamic_metadata"]({"always": []}, {})
