"""Arrays whose memory is not their value, or not all of their meaning."""

import numpy as np
import pytest
from job import RANK, S0, SIZE, check, check_tensor, line

import hpcshard as hs

TOLD = TypeError, ValueError, hs.RankError


class Kilometres(np.ndarray):
    pass


class Forwarding:
    def __init__(self, array):
        self.array = array

    def __getattr__(self, name):
        return getattr(self.array, name)


class Exporting:
    unit = "km"

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Length(float):
    units = "km"


def entrances(path):
    """The calls through which an array of two float64 can come in."""
    hs.save(path, {"x": np.ones(2)})
    return [
        lambda x: hs.save(path.with_name("other.h5"), {"x": x}),
        lambda x: hs.load_into(path, {"x": x}),
        hs.all_reduce,
        lambda x: hs.broadcast(x, 0),
        lambda x: hs.shard_tensor(x, line(), [S0]),
        lambda x: hs.dtensor_from_local(x, line(), [S0]),
        lambda x: hs.zeros(2, line(), [], dtype="float64", device="cpu") + x,
    ]


@pytest.mark.parametrize("wrap", [lambda x: x.view(Kilometres), Forwarding, Exporting])
def test_a_class_with_a_meaning_of_its_own_is_refused(shared, wrap):
    for call in entrances(shared / "a.h5"):
        with pytest.raises(TOLD, match="(Kilometres|Forwarding|Exporting), whose unit"):
            call(wrap(array := np.zeros(2)))
        check(array, np.zeros(2))


@pytest.mark.once
def test_numbers_with_a_unit_are_refused():
    x = hs.zeros(2, line(), [], dtype="float64", device="cpu")
    for value in Length(1.5), np.ones(()).view(Kilometres):
        for call in (
            x.__mul__,
            lambda value: x.__setitem__(..., [value, value]),
            lambda value: hs.exchange_halo(x, 1, boundary="constant", fill=value),
            lambda value: hs.exchange_halo(x, 1, boundary="constant", fill=[(0, value)]),
        ):
            with pytest.raises(TypeError, match="whose unit"):
                call(value)


@pytest.mark.peer
def test_xarray_is_taken_with_its_labels_but_not_with_a_quantity():
    import xarray

    class Quantity(np.ndarray):
        def __array_function__(self, *args):
            return super().__array_function__(*args)

    labelled = xarray.DataArray(np.ones(2), attrs={"units": "km"})
    check_tensor(hs.shard_tensor(labelled, line(), [S0]), np.ones(2))
    with pytest.raises(TypeError, match="Quantity, whose unit"):
        hs.shard_tensor([labelled.copy(data=np.ones(2).view(Quantity))], line(), [S0])


@pytest.mark.once
def test_arrays_in_lists_are_looked_at():
    with pytest.raises(TypeError, match="an item of data is a Kilometres"):
        hs.shard_tensor([[np.ones(2).view(Kilometres)]], line(), [S0])
    with pytest.raises(TypeError, match="masked"):
        hs.shard_tensor([np.ma.array([1, 2], mask=[0, 1])], line(), [S0])


@pytest.mark.once
def test_lists_are_converted_exactly_or_refused():
    large = [1, 2**63 + 1]
    x = hs.zeros(2, line(), [], dtype="uint64", device="cpu")
    results = [x + large, hs.shard_tensor(large, line(), []), x]
    x[...] = large
    assert [y.local.tolist() for y in results] == [large] * 3
    for values in [-1, 2**63 + 1], [0.5, 2**53 + 1]:
        with pytest.raises(ValueError, match=f"would round {values[1]}"):
            hs.shard_tensor(values, line(), [])
    with pytest.raises(OverflowError, match="300"):
        x.astype("int8")[...] = [1, 300]


def test_a_memory_map_is_a_plain_array(shared):
    mapped = np.memmap(shared / f"{RANK}.bin", "float64", "w+", shape=2)
    mapped[:] = 1
    check_tensor(hs.shard_tensor(mapped, line(), [S0]), np.ones(2))
    hs.all_reduce(mapped)
    check(np.asarray(mapped), np.full(2, float(SIZE)))


@pytest.mark.parametrize("kind", [np.matrix, np.recarray])
def test_numpys_other_subclasses_are_plain_too(kind):
    hs.all_reduce(array := np.ones((1, 2)).view(kind))
    check(np.asarray(array), np.full((1, 2), float(SIZE)))


def test_overlapping_windows_are_not_written_to():
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(5), 3, writeable=True)
    with pytest.raises(TOLD, match="share memory"):
        hs.all_reduce(windows)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
def test_torch_tensors_whose_memory_is_not_their_value(shared):
    import torch
    from torch.testing._internal.two_tensor import TwoTensor

    def ones():
        return torch.ones(2, dtype=torch.float64)

    freed = ones()
    freed.untyped_storage().resize_(0)
    for x, message in (
        (TwoTensor(ones(), ones()), "TwoTensor"),
        (freed, "without memory"),
        (ones().to("meta"), "without memory"),
        (torch._efficientzerotensor(2, dtype=torch.float64), "without memory"),
        (torch.nn.UninitializedParameter(), "without memory"),
        (ones().to_sparse(), "sparse"),
    ):
        for call in entrances(shared / "a.h5"):
            with pytest.raises(TOLD, match=message):
                call(x)


@pytest.mark.peer
def test_subclasses_of_torch_tensors():
    import torch

    class Weight(torch.nn.Parameter):
        pass

    boxes = torch.ones(2).as_subclass(type("Boxes", (torch.Tensor,), {}))
    for x in boxes, Weight(torch.ones(2, dtype=torch.int8), requires_grad=False):
        for call in hs.all_reduce, lambda x: hs.shard_tensor([x], line(), [S0]):
            with pytest.raises(TypeError, match="whose unit or other meaning.*as_subclass"):
                call(x)
    hs.all_reduce(weight := Weight(torch.ones(2)))
    hs.all_reduce(boxes.as_subclass(torch.Tensor))
    assert weight.tolist() == boxes.tolist() == [SIZE] * 2
