"""The emulator as a framework, so that whole models run on the CUDA kernels.

    python -m tests.emulator.device MODEL [PROMPT]

writes a few greedy tokens on them, and fails unless the CPU writes the same.
"""

import argparse
import sys

import numpy as np

from fastdeploy import LLM, SamplingParams
from fastdeploy.devices.numpy import NumPyDevice
from tests.emulator import arrays
from tests.emulator.arrays import CARDS, EmulatedArray


class EmulatedDevice(NumPyDevice):
    runtime = arrays.runtime

    def view(self, tensor, dtype):
        return EmulatedArray(tensor.array.view(dtype), tensor.card)

    def empty_on_gpu(self, shape, dtype):
        return EmulatedArray.empty(shape, dtype, CARDS[self.gpu])

    def multiply_on_gpu(self, x, by_output):
        product = x.array.astype(np.float32) @ by_output.array.astype(np.float32).T
        return EmulatedArray.of(product.astype(x.dtype), x.card)

    def release_spare_memory(self):
        pass


def emulated_llm(model, card="hopper", **options):
    return LLM(model, framework="numpy", device=EmulatedDevice(CARDS.index(card)), **options)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--max-tokens", type=int, default=4)
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
    expected = LLM(args.model, framework="numpy").generate(args.prompt, params)[0].outputs
    print(f"The CPU:      {expected.text!r}")

    llm = emulated_llm(args.model, dtype=args.dtype, num_cache_tokens=1024)
    with arrays.counting() as counts:
        actual = llm.generate(args.prompt, params)[0].outputs
    print(f"CUDA kernels: {actual.text!r}")
    print(f"{counts['launches']} kernel launches and {counts['graph_launches']} graph launches")
    return actual.token_ids != expected.token_ids


if __name__ == "__main__":
    sys.exit(main())
