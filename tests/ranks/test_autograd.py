"""torch learns of hpcshard's writes, so that a backward pass is right or raises."""

import gc
import weakref

import numpy as np
import pytest
from job import LAST, RANK, S0, SIZE, R, line, ranks
from torch_job import device_mesh, gloo

import hpcshard as hs

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]

STALE = "modified by an inplace operation"


def ones(*shape):
    return np.ones(shape or SIZE, "float32")


def replicated(local=None):
    return hs.dtensor_from_local(ones() if local is None else local, line(), [R], shape=SIZE)


def receive(t):
    sending = hs.send(ones(), (RANK + 1) % SIZE, async_op=True)
    hs.recv(t, (RANK - 1) % SIZE)
    sending.wait()


def in_a_program(t):
    program = hs.Program()
    hs.all_reduce(program.input("t", SIZE, "float32"))
    program.run({"t": t})


def from_a_handle(t):
    x = hs.dtensor_from_local(None if RANK else ones(), line(1), [R])
    hs.reshard(x, line(), [R], out=t)


WRITES = {
    "all_reduce": hs.all_reduce,
    "all_reduce as a task": lambda t: hs.all_reduce(t, async_op=True).wait(),
    "all_reduce of a view": lambda t: hs.all_reduce(t[:1]),
    "all_reduce of a split": lambda t: [hs.all_reduce(part) for part in t.unbind()],
    "all_reduce of a local": lambda t: hs.all_reduce(replicated(t)[::-1].local),
    "all_reduce in a Program": in_a_program,
    "reduce": lambda t: [hs.reduce(t, dst) for dst in range(SIZE)],
    "all_gather": lambda t: hs.all_gather(list(t.split(1)), ones(1)),
    "all_gather_into_tensor": lambda t: hs.all_gather_into_tensor(t, ones(1)),
    "reduce_scatter": lambda t: hs.reduce_scatter(t, [ones()] * SIZE),
    "reduce_scatter_tensor": lambda t: hs.reduce_scatter_tensor(t, ones(SIZE, SIZE)),
    "all_to_all_single": lambda t: hs.all_to_all_single(t, ones()),
    "scatter": lambda t: hs.scatter(t, None if RANK else [ones()] * SIZE),
    "recv": receive,
    "reshard": lambda t: hs.reshard(replicated(), line(), [R], out=t),
    "reshard from a handle": from_a_handle,
    "reshard_many": lambda t: hs.reshard_many(
        {"x": replicated()}, {"x": (line(), [R])}, out={"x": replicated(t)}
    ),
    "exchange_halo": lambda t: hs.exchange_halo(replicated(), 0, out=t),
    "multiply": lambda t: replicated(t).__imul__(2),
    "assignment": lambda t: replicated(t).__setitem__(slice(1), 2),
}


@pytest.fixture(scope="module")
def torch():
    with gloo() as torch:
        yield torch


@pytest.fixture
def w(torch):
    return torch.ones(SIZE, requires_grad=True)


@pytest.mark.parametrize("name", WRITES)
def test_backward_through_a_written_tensor_names_the_call(w, name):
    y = 3 * w
    earlier = (2 * y).sum()
    WRITES[name](y)
    with pytest.raises(RuntimeError, match=f"hpcshard's {name.split()[0]} .*has no derivative"):
        y.sum().backward()
    earlier.backward()
    assert w.grad.tolist() == [6] * SIZE


@pytest.mark.parametrize("name", WRITES)
def test_a_written_leaf_stops_an_earlier_graph_and_starts_a_new_one(w, name):
    loss = (w * w).sum()
    WRITES[name](w)
    with pytest.raises(RuntimeError, match=STALE):
        loss.backward()
    (w * w).sum().backward()
    assert w.is_leaf and w.grad.tolist() == (2 * w).tolist()


def test_losses_and_gradients_are_reduced_as_ever(torch, w):
    loss, parts = (w * w).sum(), (5 * w).unbind()
    hs.all_reduce(loss.detach())
    loss.backward()
    for value in loss, *parts, w.grad:
        hs.all_reduce(value)
    assert (loss / SIZE).item() == SIZE**2 and parts[-1].item() == 5 * SIZE
    assert w.grad.tolist() == [2 * SIZE] * SIZE
    with torch.inference_mode():
        metric = w.sum()
        hs.all_reduce(metric)
    hs.all_reduce(metric)
    assert metric.item() == SIZE**3


def test_the_parts_of_a_split_are_written_in_any_order(w):
    for part in reversed((y := 3 * w).unbind()):
        hs.all_reduce(part)
    assert y.tolist() == [3 * SIZE] * SIZE
    with pytest.raises(RuntimeError, match="hpcshard's all_reduce"):
        y.sum().backward()


def test_under_no_grad_a_write_counts_as_one_of_torchs(torch, w):
    for write in hs.all_reduce, lambda y: y.mul_(SIZE):
        scaled, saved = 3 * w, w.exp()
        with torch.no_grad():
            write(scaled)
            write(saved)
        assert torch.autograd.grad(scaled.sum(), w)[0].tolist() == [3] * SIZE
        with pytest.raises(RuntimeError, match=STALE):
            saved.sum().backward()


def test_tensors_that_a_write_would_leave_wrong_are_refused(torch):
    z, forward = torch.ones(2, dtype=torch.complex64), torch.autograd.forward_ad
    with forward.dual_level():
        for t, message in (
            (z.conj(), "resolve_conj"),
            (z.conj().imag, "resolve_neg"),
            (z[:1].expand(2), "share memory"),
            (forward.make_dual(z, z.clone()), "tangent"),
        ):
            with pytest.raises((TypeError, ValueError), match=message):
                hs.all_reduce(t)
    assert z.tolist() == [1, 1] and z._version == 0


def test_load_into_does_what_load_state_dict_does(torch, shared):
    values = {"weight": torch.full((1, 2), 3.0)}
    hs.save(shared / "a.h5", values)
    for load in (
        lambda layer: layer.load_state_dict(values),
        lambda layer: hs.load_into(shared / "a.h5", layer.state_dict()),
        lambda layer: hs.load_into(shared / "a.h5", dict(layer.named_parameters())),
    ):
        layer, x = torch.nn.Linear(2, 1, bias=False), torch.ones(2, requires_grad=True)
        loss = layer(x)
        load(layer)
        with pytest.raises(RuntimeError, match=STALE):
            loss.backward()
        layer(x).backward()
        assert x.grad.tolist() == [3, 3] and layer.weight.grad.tolist() == [[1, 1]]


def test_an_fft_into_a_tensor(torch):
    x = hs.shard_tensor(np.ones(4, "complex64"), line(), [R], device="cpu")
    y = 3 * torch.ones(4, dtype=torch.complex64, requires_grad=True)
    hs.plan_fft(x.layout, x.dtype).forward(x, out=y)
    assert y.tolist() == [4, 0, 0, 0]
    with pytest.raises(RuntimeError, match="hpcshard's .*forward"):
        y.real.sum().backward()


def test_a_function_of_the_users_own_gives_the_gradient(torch, w):
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.mark_dirty(x)
            hs.all_reduce(x)
            return x

        @staticmethod
        def backward(context, gradient):
            hs.all_reduce(total := gradient.clone())
            return total

    Sum.apply(3 * w).sum().backward()
    assert w.grad.tolist() == [3 * SIZE] * SIZE


@ranks(2)
def test_a_refused_call_and_an_input_leave_the_graph_alone(w):
    y = w.exp()
    with pytest.raises(hs.RankError):
        hs.all_reduce(y, "max" if RANK == LAST else "sum")
    hs.all_gather_into_tensor(ones(SIZE, SIZE), y)
    y.sum().backward()
    assert w.grad.tolist() == y.tolist()


def test_dtensors(torch):
    from torch.distributed.tensor import DTensor, Shard

    mesh = device_mesh(list(range(SIZE)), "x")
    w = DTensor.from_local(torch.ones(1, requires_grad=True), mesh, [Shard(0)])
    w = torch.nn.Parameter(w)
    y, loss = 3 * w, (w * w).sum()
    for out in y, w:
        hs.reshard(2 * replicated(), mesh, [Shard(0)], out=out)
    with pytest.raises(RuntimeError, match="hpcshard's reshard"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match=STALE):
        loss.backward()
    loss = (w * w).sum()
    loss.backward()
    hs.all_reduce(local := loss.to_local())
    assert w.grad.to_local().tolist() == [4] and (local / SIZE).item() == 4
    for view in (3 * w).to_local(), (3 * w).full_tensor()[:], (3 * w).to_local()[:1]:
        hs.all_reduce(view)
        with pytest.raises(RuntimeError, match="hpcshard's all_reduce"):
            view.sum().backward()

    x = hs.zeros(SIZE, line(), [S0], device="cpu")
    for t in x.to_torch(), x.to_torch(mesh):
        loss = (t.requires_grad_() * t).sum()
        hs.reshard(replicated(), x.layout, out=x)
        with pytest.raises(RuntimeError, match=STALE):
            loss.backward()
    memory = weakref.ref(x.local)
    del x, t, loss
    gc.collect()
    assert memory() is None


def test_a_tensor_is_not_kept_after_its_call(torch):
    hs.all_reduce(t := torch.ones(3))
    kept = weakref.ref(t)
    del t
    assert kept() is None
