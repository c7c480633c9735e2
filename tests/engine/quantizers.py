"""Small quantized checkpoints, written as their makers' code does, with none of ours."""

import json
import re
import zlib
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file, save_file

LINEAR = r"(_proj\w*|\.w[123]|c_attn|c_fc|put_linear)$"
AWQ_ORDER = 0, 2, 4, 6, 1, 3, 5, 7


@dataclass
class Rounded:
    """A matrix of [outputs, inputs]."""

    bits: int
    levels: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    groups: np.ndarray

    def values(self):
        steps = self.levels - self.zeros[..., self.groups]
        return steps.astype(np.float32) * self.scales[..., self.groups].astype(np.float32)


def rounded(matrix, seed, bits=4, group_size=32, sym=False, desc_act=False):
    inputs, top = matrix.shape[-1], 2**bits - 1
    groups = np.arange(inputs) // (inputs if group_size == -1 else group_size)
    if desc_act:
        groups = np.random.default_rng(seed).permutation(groups)
    members = [matrix[..., groups == group] for group in range(groups.max() + 1)]
    low = np.stack([each.min(-1, initial=0) for each in members], -1)
    high = np.stack([each.max(-1, initial=0) for each in members], -1)
    scales = ((2 * np.maximum(high, -low) if sym else high - low) / top).astype(np.float16)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if sym else np.rint(-low / scales).astype(int)
    zeros = zeros.clip(0, top)
    if not sym:
        zeros[..., 0, 0], zeros[..., 1, 0] = 0, top  # GPTQ stores these as `top` and `top` - 1
    levels = np.rint(matrix / scales[..., groups] + zeros[..., groups]).clip(0, top).astype(int)
    return Rounded(bits, levels, scales, zeros, groups)


def words(values, bits, order=None):
    """Packed along the last axis, with the first value of a word in its lowest bits."""
    count = 32 // bits
    packed = np.zeros((*values.shape[:-1], -(-values.shape[-1] // count)), np.uint32)
    for word in range(packed.shape[-1]):
        for field, place in enumerate(order or range(count)):
            if (index := word * count + place) < values.shape[-1]:
                packed[..., word] |= values[..., index].astype(np.uint32) << (field * bits)
    return packed.view(np.int32)


def gptq(matrix, config):
    zeros = matrix.zeros - (config.get("checkpoint_format") != "gptq_v2")
    return {
        "qweight": words(matrix.levels, matrix.bits).T,
        "qzeros": words(zeros.T % 2**matrix.bits, matrix.bits),
        "scales": matrix.scales.T,
        "g_idx": matrix.groups.astype(np.int32),
    }


def awq(matrix, config):
    return {
        "qweight": words(matrix.levels.T, 4, AWQ_ORDER),
        "qzeros": words(matrix.zeros.T, 4, AWQ_ORDER),
        "scales": matrix.scales.T,
    }


def compressed_tensors(matrix, config):
    weights = config["config_groups"]["group_0"]["weights"]
    tensors = {
        "weight_packed": words(matrix.levels, matrix.bits),
        "weight_scale": matrix.scales,
        "weight_shape": np.array(matrix.levels.shape),
    }
    if not weights["symmetric"]:
        zeros = words(matrix.zeros.swapaxes(-1, -2), matrix.bits)
        tensors["weight_zero_point"] = zeros.swapaxes(-1, -2)
    if weights["actorder"]:
        tensors["weight_g_idx"] = matrix.groups.astype(np.int32)
    return tensors


PACKERS = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed_tensors}


def config_of(method, bits=4, group_size=32, sym=False, desc_act=False):
    if method != "compressed-tensors":
        own = {"sym": sym, "desc_act": desc_act} if method == "gptq" else {"version": "GEMM"}
        return {"quant_method": method, "bits": bits, "group_size": group_size, **own}
    weights = {"num_bits": bits, "type": "int", "symmetric": sym}
    weights["strategy"] = "channel" if group_size == -1 else "group"
    weights["group_size"] = None if group_size == -1 else group_size
    weights["actorder"] = "group" if desc_act else None
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    return {"quant_method": method, "format": "pack-quantized", "config_groups": {"group_0": group}}


def write(source, folder, method, config=None, modules=None, **scheme):
    """Gives the folder of the packed checkpoint, and that of one with the same values as floats.

    Args:
        config: Additions to quantization_config.
        modules: By a pattern, changes to the scheme of some modules. None leaves them as floats.
    """
    model = json.loads((source / "config.json").read_text())
    config = config_of(method, **scheme) | (config or {})
    packed, floats = {}, load_file(source / "model.safetensors")
    rules = [*(modules or {}).items(), (LINEAR, {})]
    for name, tensor in floats.items():
        module, _, leaf = name.rpartition(".")
        changes = next((each for pattern, each in rules if re.search(pattern, module)), None)
        if leaf != "weight" or changes is None:
            packed[name] = tensor
            continue
        is_conv1d = model["model_type"] == "gpt2" and ".h." in module
        # Modules that read the same inputs get the same order, as in calibration.
        seed = zlib.crc32(module.rpartition(".")[0].encode())
        matrix = rounded(tensor.T if is_conv1d else tensor, seed, **scheme | changes)
        packed |= {f"{module}.{k}": v for k, v in PACKERS[method](matrix, config).items()}
        floats[name] = matrix.values().T if is_conv1d else matrix.values()

    def save(folder, tensors, config):
        folder.mkdir()
        tensors = {name: np.ascontiguousarray(each) for name, each in tensors.items()}
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    quantized = model | {"quantization_config": config}
    return save(folder / "packed", packed, quantized), save(folder / "floats", floats, model)
