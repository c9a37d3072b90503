import h5py
import pytest


@pytest.fixture(params=["direct", pytest.param("mpio", marks=pytest.mark.mpio)])
def driver(request):
    assert request.param == "direct" or h5py.get_config().mpi, "this h5py was built without MPI"
    return request.param
