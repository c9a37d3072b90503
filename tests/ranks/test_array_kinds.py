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


@pytest.mark.parametrize("wrap", [lambda x: x.view(Kilometres), Forwarding])
def test_a_class_with_a_meaning_of_its_own_gets_a_warning(shared, wrap):
    for call in entrances(shared / "a.h5"):
        with pytest.warns(UserWarning, match="Kilometres|Forwarding.*bare numbers") as caught:
            call(wrap(np.ones(2)))
        assert caught[0].filename == __file__


def test_arrays_in_lists_are_looked_at():
    with pytest.warns(UserWarning, match="an item of data is a Kilometres"):
        hs.shard_tensor([[np.ones(2).view(Kilometres)]], line(), [S0])
    with pytest.raises(TypeError, match="masked"):
        hs.shard_tensor([np.ma.array([1, 2], mask=[0, 1])], line(), [S0])


def test_a_memory_map_is_a_plain_array(shared):
    mapped = np.memmap(shared / f"{RANK}.bin", "float64", "w+", shape=2)
    mapped[:] = 1
    check_tensor(hs.shard_tensor(mapped, line(), [S0]), np.ones(2))
    hs.all_reduce(mapped)
    check(np.asarray(mapped), np.full(2, float(SIZE)))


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
    with pytest.warns(UserWarning, match="is a Image"):
        hs.all_reduce(ones().as_subclass(type("Image", (torch.Tensor,), {})))
