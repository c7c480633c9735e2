"""`fastdeploy_ops` alone, and beside a small package that plays FastDeploy."""

import importlib
import os
import subprocess
import sys

import pytest

import fastdeploy
import fastdeploy_ops

GPU = "fastdeploy/model_executor/ops/gpu"
PLAYED = {
    "fastdeploy/__init__.py": "import paddle\nIS_THEIRS = True",
    f"{GPU}/fastdeploy_ops.py": "rebuild_padding, ngram_match, moe = map(list, 'abc')",
    f"{GPU}/__init__.py": "from .fastdeploy_ops import *",
    "fastdeploy/runner.py": "from .model_executor.ops.gpu import moe, rebuild_padding as rebuild",
}
PROGRAM = """
import os, paddle, pytest, fastdeploy.runner, fastdeploy_ops
from fastdeploy.model_executor.ops import gpu as theirs
from fastdeploy_ops.ops import gpu as ours

assert fastdeploy.IS_THEIRS and fastdeploy_ops.SamplingParams(seed=1).seed == 1
from fastdeploy_ops import cli, distributed, layers, reference
original = theirs.fastdeploy_ops
with pytest.raises(ValueError, match="got .'moe'"):
    fastdeploy_ops.stand_in(["moe", "rebuild_padding"])
assert fastdeploy.runner.rebuild is original.rebuild_padding

assert fastdeploy_ops.stand_in(["rebuild_padding"]) == ["rebuild_padding"]
assert fastdeploy.runner.rebuild is theirs.rebuild_padding is ours.rebuild_padding
assert theirs.ngram_match is original.ngram_match

os.environ["INFER_WITH_REFERENCE_TOKENUM_THRESHOLD"] = "7"
assert fastdeploy_ops.stand_in() == ["ngram_match", "rebuild_padding", "top_p_sampling"]
assert theirs.ngram_match.keywords == {"token_budget": 7}
assert theirs.moe is fastdeploy.runner.moe is original.moe
assert original.rebuild_padding is not ours.rebuild_padding and not hasattr(theirs, "sample")
probs, top_p, seeds = map(paddle.to_tensor, ([[0.25, 0.75]], [0.5], [3]))
keywords = dict(threshold=None, topp_seed=seeds, seed=-1, k=0, mode="truncated")
assert paddle.tensor.top_p_sampling(probs, top_p, **keywords)[1].tolist() == [[1]]
"""


def run_beside_it(folder, program, files):
    for name, text in (PLAYED | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    path = os.pathsep.join([str(folder), *map(os.path.abspath, sys.path)])
    command = [sys.executable, "-c", program]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_alone_both_names_give_the_same_objects():
    assert fastdeploy_ops.LLM is fastdeploy.LLM
    for name in ["ops.gpu", "model_executor.ops.gpu", "models"]:
        module = importlib.import_module(f"fastdeploy_ops.{name}")
        assert module is importlib.import_module(f"fastdeploy.{name}")
        assert module.__name__ == module.__spec__.name == f"fastdeploy.{name}"
    with pytest.raises(ModuleNotFoundError, match=r"fastdeploy_ops\.nothing"):
        importlib.import_module("fastdeploy_ops.nothing")
    with pytest.raises(RuntimeError, match="needs FastDeploy"):
        fastdeploy_ops.stand_in()


def test_standing_in(tmp_path):
    run_beside_it(tmp_path, PROGRAM, {})


def test_a_new_interpreter_is_reached_through_sitecustomize(tmp_path):
    worker = (
        "from fastdeploy.runner import rebuild; assert 'fastdeploy_ops.ops' in rebuild.__module__"
    )
    run_beside_it(
        tmp_path, worker, {"sitecustomize.py": "import fastdeploy_ops\nfastdeploy_ops.stand_in()"}
    )
