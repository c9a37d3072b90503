"""On a GPU: packing, reducing and resharding, beside a device copy and a plain get, MPI, set."""

from collections.abc import Callable, Iterator

import numpy as np

import hpcshard as hs
from hpcshard.device.selection import device_named, worker_for
from hpcshard.plan.steps import Reduction
from hpcshard.runtime.job import current_job

from .harness import OURS, RANK, Row, race, rows, verify
from .resharding import CALLS, SIZE, Case

COPY, STAGED = "a device-to-device copy", "get, MPI, set"


def gpu(side: int = 4096, rounds: int = 21) -> Iterator[Row]:
    """Square float32 arrays. Every turn ends with a synchronisation, inside its time."""
    cupy = device_named("cuda").xp
    if RANK == 0:
        print(f"CUDA-aware MPI: {current_job().devices.aware}", flush=True)

    def timed(contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
        stream = cupy.cuda.get_current_stream()
        return race(
            {
                name: lambda run=run: (run(), stream.synchronize())
                for name, run in contenders.items()
            },
            rounds,
        )

    wide = cupy.ones((side, 2 * side), np.float32)
    one, other = (cupy.ones((side, side), np.float32) for _ in range(2))
    worker, adding = worker_for([wide]), Reduction("sum", one.dtype, 2)
    for name, run, expected in (
        ("pack", lambda: worker.copy(other, wide[:, :side]), 1),
        ("reduce two terms", lambda: worker.reduce(other, [one, wide[:, side:]], adding), 2),
    ):
        other.fill(0)
        run()
        verify(name, other.get(), np.full((side, side), expected))
        yield from rows(
            f"{side} x {side}, {name}",
            timed({OURS: run, COPY: lambda: cupy.copyto(other, one)}),
            {COPY: None},
        )

    for before, after in CALLS:
        case = Case((-(-side // SIZE) * SIZE,) * 2, before, after)
        x, out = case.x.to("cuda"), case.out.to("cuda")
        plan, spare = hs.plan_reshard(x.layout, out.layout, x.dtype), out.local.copy()
        with case.mpi_call() as call:

            def staged(
                case: Case = case,
                x: hs.DistTensor = x,
                out: hs.DistTensor = out,
                call: Callable[[], None] = call,
            ) -> None:
                x.local.get(out=case.x.local)
                call()
                out.local.set(case.out.local)

            contenders = {
                OURS: lambda x=x, plan=plan, out=out: hs.reshard(x, plan, out=out),
                STAGED: staged,
            }
            for name, run in contenders.items():
                out.local.fill(-1)
                run()
                verify(name, out.local.get(), case.expected)
            contenders[COPY] = lambda out=out, spare=spare: cupy.copyto(spare, out.local)
            yield from rows(f"{case.name}, prepared", timed(contenders), {STAGED: None, COPY: None})
