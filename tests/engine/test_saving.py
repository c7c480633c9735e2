"""`save_pretrained` writes a folder that we and transformers load."""

import dataclasses
import shutil
from unittest import mock

import numpy as np
import paddle
import pytest
import transformers
from safetensors.numpy import load_file

from fastdeploy import LLM
from fastdeploy.models import MambaModel, load_pretrained, mamba_stack_spec
from tests.engine.cli_tools import TEMPLATE
from tests.engine.test_cache import EXACT
from tests.models import oracle, tiny

IDS = [[3, 1, 4, 1, 5, 9]]


def assert_both_load(folder, model):
    expected = model(paddle.to_tensor(IDS)).numpy()
    np.testing.assert_array_equal(load_pretrained(folder)(paddle.to_tensor(IDS)).numpy(), expected)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not any(report.values()), report
    np.testing.assert_allclose(oracle.logits(theirs, IDS), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", oracle.KINDS)
def test_a_checkpoint_comes_back_as_it_was(kind, folder_of, tmp_path):
    source = shutil.copytree(folder_of(kind), tmp_path / "source")
    oracle.random_model(kind).bfloat16().save_pretrained(source)
    (source / "chat_template.jinja").write_text(TEMPLATE)
    llm, chat = LLM(source, framework="numpy"), [{"role": "user", "content": "hi"}]
    llm.save_pretrained(tmp_path / "a" / "copy")
    assert LLM(tmp_path / "a" / "copy").chat(chat, EXACT) == llm.chat(chat, EXACT)
    assert_both_load(tmp_path / "a" / "copy", load_pretrained(source))
    stored = load_file(tmp_path / "a" / "copy" / "model.safetensors")
    assert {tensor.dtype.name for tensor in stored.values()} == {"bfloat16"}


def test_changes_are_saved_over_the_original(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    llm = LLM(folder)
    llm.model.decoder.layers = llm.model.decoder.layers[1:]
    llm.model.decoder.final_norm.weight.scale_(1.5)
    llm.save_pretrained(folder)
    assert_both_load(folder, llm.model)
    assert LLM(folder).generate("a", EXACT) == llm.generate("a", EXACT)


def rms_hybrid(pattern):
    options = {"normalization": "RMSNorm", "add_bias_linear": False, "num_layers": len(pattern)}
    config = dataclasses.replace(tiny.hybrid().config, **options)
    return tiny.scrambled(
        MambaModel(config, mamba_stack_spec, 100, 16, hybrid_override_pattern=pattern)
    )


@pytest.mark.parametrize(
    "build",
    [
        tiny.gpt,
        lambda: tiny.gpt(share_embeddings_and_output_weights=False),
        lambda: tiny.llama(rotary_base=50, rope_scaling={"rope_type": "linear", "factor": 2.0}),
        lambda: rms_hybrid("M*-M"),
        lambda: rms_hybrid("MM"),
    ],
    ids=range(5),
)
def test_a_model_of_the_users_own(build, tmp_path):
    LLM(model := build()).save_pretrained(tmp_path)
    assert_both_load(tmp_path, model)


def test_what_no_checkpoint_can_hold_is_refused(llm, tmp_path):
    with pytest.raises(ValueError, match=r"can describe this model.* differs in .*input_norm"):
        LLM(tiny.hybrid()).save_pretrained(tmp_path / "new")
    llm.model.decoder.layers[0].self_attention.scale = 3.0
    with pytest.raises(ValueError, match=r"differs in decoder.layers.0.self_attention.scale$"):
        llm.save_pretrained(tmp_path / "new")
    llm.model.decoder.register_forward_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match="cannot hold hooks"):
        llm.save_pretrained(tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_files(llm, tmp_path):
    llm.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    llm.model.decoder.final_norm.weight.scale_(2)
    with mock.patch("shutil.copyfile", side_effect=OSError("full")), pytest.raises(OSError):
        llm.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
