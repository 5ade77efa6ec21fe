"""Arrays cross to and from other libraries at the same address, and bad ones are refused."""

import ctypes
import gc
import weakref
from typing import Any

import numpy as np
import pytest

import opdock
from common import address, random
from opdock import Tensor

DELETER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Numbers = ctypes.POINTER(ctypes.c_int64)


class Header(ctypes.Structure):
    """DLManagedTensorVersioned, from dlpack.h."""

    _fields_ = [
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", DELETER),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", Numbers),
        ("strides", Numbers),
        ("byte_offset", ctypes.c_uint64),
    ]


NAME = b"dltensor_versioned"
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)
header_of = ctypes.PYFUNCTYPE(ctypes.POINTER(Header), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Producer:
    """Lends the floats 0 to 7, described by any fields, and counts the calls of its deleter."""

    def __init__(self, **fields: Any) -> None:
        self.values, self.deleted = np.arange(8, dtype=np.float32), 0
        usual = {"major": 1, "data": address(self.values), "device": 1, "ndim": 2, "shape": [2, 3]}
        fields = usual | {"code": 2, "bits": 32, "lanes": 1} | fields
        for name, value in fields.items():
            if isinstance(value, list):
                fields[name] = (ctypes.c_int64 * len(value))(*value)
        self.header = Header(deleter=DELETER(self.delete), **fields)

    def delete(self, _header: int) -> None:
        self.deleted += 1

    def __dlpack__(self, **_options: Any) -> Any:
        return new_capsule(ctypes.addressof(self.header), NAME, None)


class Legacy:
    """An array of a library from before DLPack 1.0."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self, stream: None = None) -> Any:
        return self.array.__dlpack__()


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int64"])
@pytest.mark.parametrize("shape", [(), (5,), (2, 1, 3)])
def test_a_round_trip_keeps_the_address(dtype: str, shape: tuple[int, ...]) -> None:
    array = np.ones(shape, dtype)
    tensor = Tensor(array)
    assert (tensor.dtype, tensor.shape) == (dtype[0] + dtype[-2:], shape)
    for back in [tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)]:
        assert (address(back), back.dtype, back.shape) == (address(array), array.dtype, shape)
    tensor.numpy()[...] = 7
    assert (array == 7).all()


def test_the_old_protocol_shares_both_ways() -> None:
    array = random(3, 4)
    tensor = Tensor(Legacy(array))
    legacy: Any = Legacy(tensor)
    assert address(tensor) == address(np.from_dlpack(legacy)) == address(array)


def test_a_copy_is_made_when_asked_for() -> None:
    tensor = Tensor(random(3, 4))
    for copy in [np.from_dlpack(tensor, copy=True), np.array(tensor)]:
        assert address(copy) != address(tensor)
        np.testing.assert_array_equal(copy, random(3, 4))


def test_read_only_memory_stays_so() -> None:
    tensor = Tensor(np.frombuffer(bytes(16), np.float32))
    assert not tensor.numpy().flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()


def test_memory_lives_as_long_as_its_last_user() -> None:
    array = random(1000)
    alive = weakref.ref(array)
    tensor = Tensor(array)
    view, unused = tensor.numpy(), tensor.__dlpack__()
    del array, tensor
    gc.collect()
    np.testing.assert_array_equal(view, random(1000))
    assert alive() is not None
    del view, unused
    Tensor.zeros([1])  # What another library's deleter lets go of is freed at the next call.
    assert alive() is None


def test_a_producer_is_paid_once() -> None:
    producer = Producer(byte_offset=8)
    tensor = Tensor(producer)
    assert tensor.numpy().tolist() == [[2, 3, 4], [5, 6, 7]]
    assert producer.deleted == 0
    del tensor
    assert producer.deleted == 1


def test_bf16_crosses_dlpack_though_numpy_lacks_it() -> None:
    producer = Producer(code=4, bits=16)
    tensor = Tensor(producer)
    capsule = tensor.__dlpack__(max_version=(1, 0))
    header = header_of(capsule, NAME).contents
    assert (tensor.dtype, header.code, header.bits) == ("bf16", 4, 16)
    assert (header.data, header.strides[:2]) == (address(producer.values), [3, 1])
    with pytest.raises(opdock.InvalidError, match="NumPy has no bf16"):
        tensor.numpy()
    del header, capsule, tensor
    Tensor.zeros([1])
    assert producer.deleted == 1


def test_unsigned_integers_are_the_bytes_of_any_dtype() -> None:
    blocks = np.zeros((3, 2 * 34), np.uint8)
    tensor = Tensor(blocks, "q8_0")
    assert (tensor.shape, tensor.raw().shape, address(tensor)) == (
        (3, 64),
        (3, 68),
        address(blocks),
    )
    assert Tensor(np.zeros((2, 5), np.uint16), "bf16").shape == (2, 5)
    with pytest.raises(BufferError, match="DLPack has no q8_0"):
        np.from_dlpack(tensor)
    with pytest.raises(opdock.InvalidError, match="33 bytes is not whole q8_0 blocks"):
        Tensor(np.zeros(33, np.uint8), "q8_0")
    with pytest.raises(opdock.InvalidError, match="not whole f16"):
        Tensor(np.zeros((), np.uint32), "f16")
    with pytest.raises(opdock.InvalidError, match="float64, so neither f32"):
        Tensor(np.zeros(4), "f32")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"major": 2}, "not version 1"),
        ({"device": 2}, "move it to the CPU"),
        ({"ndim": -1}, "-1 axes"),
        ({"ndim": 9, "shape": [1] * 9}, "9 axes"),
        ({"shape": None}, "out of range"),
        ({"shape": [2, -3]}, "out of range"),
        ({"shape": [2**40, 2**40]}, "out of range"),
        ({"shape": [2**30, 2**30]}, "too large"),
        ({"strides": [2**62, 1]}, "out of range"),
        ({"strides": [-(2**63), 1]}, "out of range"),
        ({"data": None}, "no memory"),
        ({"lanes": 4}, "no dtype for 4"),
        ({"bits": 4}, "no dtype"),
        ({"bits": 64}, "float64; convert it"),
        ({"code": 77}, "type 77"),
    ],
)
def test_a_bad_description_is_refused_and_released(fields: dict[str, Any], cause: str) -> None:
    producer = Producer(**fields)
    with pytest.raises(opdock.InvalidError, match=cause):
        opdock.Graph().constant("c", producer)
    assert producer.deleted == 1


def test_what_is_no_array_is_refused() -> None:
    with pytest.raises(TypeError, match="not list"):
        Tensor([1.0])  # type: ignore[arg-type]
    with pytest.raises(opdock.InvalidError, match="not C-contiguous"):
        Tensor(random(3, 4).T)
    with pytest.raises(opdock.NoRoomError):
        Tensor.zeros([2**46])
    with pytest.raises(opdock.InvalidError, match="too large"):
        Tensor.zeros([2**62, 2**62])
