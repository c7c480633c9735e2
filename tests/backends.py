"""The back ends that parity tests run on.

FASTDEPLOY_TEST_BACKENDS names them, separated by commas, and one that is named but missing is an
error. Unset, it means all that are present.
"""

import contextlib
import functools
import importlib
import os

import ml_dtypes
import numpy as np

from fastdeploy._binding import build, dlpack

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def owner_of(array):
    """The contiguous array that a view looks into, and the view's offset there in elements."""
    owner = array
    while isinstance(owner.base, np.ndarray) and owner.base.dtype == array.dtype:
        owner = owner.base
    if not owner.flags.c_contiguous or array.size == 0:
        return None, 0
    return owner.reshape(-1), (array.ctypes.data - owner.ctypes.data) // array.itemsize


class Backend:
    """Moves NumPy arrays to a framework and back. Views keep their strides and alignment."""

    is_gpu = False
    is_card = False  # a GPU that is not emulated
    has_negative_strides = False

    def put(self, array, on_cpu=False):
        array = np.asarray(array)
        owner, offset = owner_of(array)
        strides = [stride // array.itemsize for stride in array.strides]
        if (
            owner is None
            or (array.flags.c_contiguous and offset == 0)
            or (min(strides, default=0) < 0 and not self.has_negative_strides)
        ):
            return self.upload(array.copy(), on_cpu)
        return self.view(self.upload(owner.copy(), on_cpu), array.shape, strides, offset)

    def active(self):
        """A context in which calls go to this back end."""
        return contextlib.nullcontext()


class NumPy(Backend):
    has_negative_strides = True

    def __init__(self, isa=None):
        if isa and not isa.startswith("portable") and isa not in dlpack.supported_isas():
            raise ImportError(f"this CPU has no {isa}")
        self.isa = isa or dlpack.active_isa()

    def upload(self, array, on_cpu):
        return array

    def view(self, flat, shape, strides, offset):
        size = flat.itemsize
        return np.ndarray(
            shape, flat.dtype, flat.view(np.uint8), offset * size, [s * size for s in strides]
        )

    def get(self, tensor):
        return tensor

    @contextlib.contextmanager
    def active(self):
        before = dlpack.active_isa()
        dlpack.set_active_isa(self.isa)
        try:
            yield
        finally:
            dlpack.set_active_isa(before)


class Emulator(NumPy):
    is_gpu = True

    def __init__(self, card):
        self.emulator = importlib.import_module("tests.emulator.arrays")
        self.card = card

    def upload(self, array, on_cpu):
        return self.emulator.EmulatedArray.of(array, None if on_cpu else self.card)

    def view(self, flat, *layout):
        return self.emulator.EmulatedArray(super().view(flat.array, *layout), flat.card)

    def get(self, tensor):
        return tensor.array.copy()

    def active(self):
        # GPU 0 is current, so every test on the small card also has to switch to it.
        return self.emulator.settings(context=0)


class Paddle(Backend):
    def __init__(self, device):
        if not build.PADDLE:
            raise ImportError("fastdeploy-ops was built without Paddle")
        self.paddle = importlib.import_module("paddle")
        self.is_gpu = self.is_card = device == "gpu"
        if self.is_gpu and not (build.CUDA and self.paddle.device.cuda.device_count()):
            raise ImportError("Paddle has no GPU")

    def upload(self, array, on_cpu):
        place = self.paddle.CUDAPlace(0) if self.is_gpu and not on_cpu else self.paddle.CPUPlace()
        # Paddle takes uint16 to mean bfloat16.
        array = array.view(np.uint16) if array.dtype == BFLOAT16 else array
        return self.paddle.to_tensor(array, place=place)

    def view(self, flat, shape, strides, offset):
        return self.paddle.as_strided(flat, list(shape), strides, offset * flat.element_size())

    def get(self, tensor):
        array = tensor.numpy()
        return array.view(BFLOAT16) if array.dtype == np.uint16 else array


class Torch(Backend):
    def __init__(self, device):
        self.torch = importlib.import_module("torch")
        self.device = device
        self.is_gpu = self.is_card = device == "cuda"
        if self.is_gpu and not (build.CUDA and self.torch.cuda.is_available()):
            raise ImportError("PyTorch has no GPU")

    def upload(self, array, on_cpu):
        if array.dtype == BFLOAT16:
            return self.upload(array.view(np.int16), on_cpu).view(self.torch.bfloat16)
        return self.torch.from_numpy(array).to("cpu" if on_cpu else self.device)

    def view(self, flat, shape, strides, offset):
        return flat.as_strided(shape, strides, offset)

    def get(self, tensor):
        if tensor.dtype == self.torch.bfloat16:
            return self.get(tensor.view(self.torch.int16)).view(BFLOAT16)
        return tensor.cpu().numpy()


MAKERS = {
    "numpy": NumPy,
    "numpy-avx2": functools.partial(NumPy, "avx2"),
    "numpy-portable": functools.partial(NumPy, "portable"),
    "emulator": functools.partial(Emulator, "hopper"),
    "emulator-small": functools.partial(Emulator, "small"),
    "paddle": functools.partial(Paddle, "cpu"),
    "paddle-gpu": functools.partial(Paddle, "gpu"),
    "torch": functools.partial(Torch, "cpu"),
    "torch-gpu": functools.partial(Torch, "cuda"),
}


@functools.cache
def all_backends():
    asked = os.environ.get("FASTDEPLOY_TEST_BACKENDS")
    backends = {}
    for name in asked.split(",") if asked else MAKERS:
        with contextlib.suppress(*() if asked else [ImportError]):
            backends[name] = MAKERS[name]()
    return backends


def is_of_kind(name, kinds):
    """A kind is the start of a name. The H100, plain "emulator", is also "emulator-hopper"."""
    return name.startswith(kinds) or (name == "emulator" and "emulator-hopper" in kinds)
