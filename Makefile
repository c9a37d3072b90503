# Each target sets up what it needs in a virtual environment. `make help` lists them.

PYTHON ?= python3
# It is made if need be. It may also be a conda environment.
VENV ?= .venv
# "auto" takes the site's MPI if there is one; "wheel" always installs MPICH into $(VENV).
MPI ?= auto
MPIEXEC ?= mpiexec
SERIAL ?= tests/launched tests/tools tests/planning tests/core
BENCH_RANKS ?= 2
# For test-conda and test-lowest, which take their Pythons from conda-forge.
MICROMAMBA ?= micromamba
# For parallel-h5py: the pkg-config name of a parallel HDF5. Set HDF5_DIR instead if there is none.
HDF5_PKGCONFIG_NAME ?= $(if $(HDF5_DIR),,hdf5-openmpi)

CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\(1[2-9]\).*/\1/p')
BIN := $(abspath $(VENV))/bin
PIP := python -m pip install --quiet --disable-pip-version-check
CONDA_FORGE := --override-channels --channel conda-forge
CREATE = $(MICROMAMBA) create --yes --quiet --prefix "$(abspath $(@D))" $(CONDA_FORGE)
PARALLEL_H5PY := "h5py=*=mpi_mpich*"
VERSIONS := $(PYTHON) .ci/versions.py
RUN := export PATH="$(BIN):$$PATH" &&
# One rank's failure aborts the others.
ON_RANKS := python -m mpi4py -m pytest -x -q --color=no -p no:cacheprovider tests/ranks
# The tests that a transport can affect.
ENGINE := $(ON_RANKS) --engine
# Tests that start their own jobs spend much of their time waiting.
IN_PARALLEL := python -m pytest -q --numprocesses 2
CORE_SOURCES := setup.py hpcshard/device/values.h $(wildcard hpcshard/device/core/*)
# For each of some modes, which have the form ranks:device:transport:streams.
ON_EMULATOR = for mode in $(1); do echo "$$mode"; set -- $$(echo $$mode | tr : ' '); \
	HPCSHARD_TRANSPORT=$$3 EMULATOR_STREAMS=$$4 $(MPIEXEC) -n $$1 $(ENGINE) --device $$2 || exit; done

export MPIEXEC INPUT
# Open MPI refuses root, and more ranks than cores, unless it is told otherwise.
export OMPI_ALLOW_RUN_AS_ROOT = 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = 1
export OMPI_MCA_rmaps_base_oversubscribe = 1
export PRTE_MCA_rmaps_default_mapping_policy = :oversubscribe
# Ranks that share cores need one BLAS thread each.
export OMP_NUM_THREADS ?= 1
# Otherwise every rank of every job that a test starts compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help run test test-quick test-serial test-ranks test-emulator test-core test-transports \
	test-nodes test-peers test-cupy test-mpio test-slow test-slurm test-scalapack test-gpu test-conda \
	test-lowest test-site-mpi test-installs parallel-h5py bench bench-gpu lint docs clean
.NOTPARALLEL:
.PRECIOUS: $(VENV)/.extra-%

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{printf "%-16s %s\n", $$1, $$2}'

run: $(VENV)/.base $(if $(value INPUT),$(VENV)/.extra-netcdf $(VENV)/.extra-zarr) ## Reshard and save on 4 ranks, restore on 3; INPUT=file takes your data
	@$(RUN) sh jobs/roundtrip.sh "$$INPUT"

test: test-serial test-ranks $(if $(CUDA),test-gpu,test-emulator) ## The serial tests, then real ranks with NumPy and with CuPy

test-quick: $(VENV)/.extra-test ## The planner, the core, and the engine on 3 ranks: about a minute
	$(RUN) $(IN_PARALLEL) tests/planning tests/core && $(MPIEXEC) -n 3 $(ENGINE)

test-serial: $(VENV)/.extra-test
	$(RUN) $(IN_PARALLEL) $(SERIAL)

test-ranks: $(VENV)/.extra-test
	$(RUN) echo "4 ranks" && $(MPIEXEC) -n 4 $(ON_RANKS)
	$(RUN) echo "1 rank" && $(MPIEXEC) -n 1 $(ON_RANKS) --repeat
	$(RUN) echo "8 ranks" && $(MPIEXEC) -n 8 $(ON_RANKS) --beyond 4

test-emulator: $(VENV)/.extra-test $(VENV)/.extra-emulator ## The real CuPy without a card; needs g++
	$(RUN) python -m pytest -q tests/kernels --device emulator
	$(RUN) echo "emulator" && $(MPIEXEC) -n 2 $(ON_RANKS) --repeat --device emulator

test-core: $(VENV)/.extra-test ## The compiled core against NumPy: as installed, under sanitizers, and without x86's versions
	$(RUN) python -m pytest -q tests/core
	$(RUN) copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -r hpcshard tests setup.cfg "$$copy" && \
		cd "$$copy" && export PYTHONPATH="$$copy" && rm -f hpcshard/_core*.so && \
		includes=$$(python -c "import numpy, sysconfig; print(f'-I{numpy.get_include()} -I' + sysconfig.get_path('include'))") && \
		build="g++ -std=c++17 -ffp-contract=off -fno-trapping-math -shared -fPIC $$includes hpcshard/device/core/module.cpp -o hpcshard/_core.so" && \
		echo "AddressSanitizer and UBSan" && $$build -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all && \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
			python -m pytest -q --capture=sys tests/core && \
		echo "plain" && $$build -O3 -DHPCSHARD_PLAIN && python -m pytest -q tests/core

test-transports: $(VENV)/.extra-test $(VENV)/.extra-emulator ## The engine without the core, and through MPI's collectives
	$(RUN) echo "no core" && HPCSHARD_CORE=0 $(MPIEXEC) -n 2 $(ON_RANKS) --repeat
	$(RUN) echo "collectives" && HPCSHARD_TRANSPORT=collectives $(MPIEXEC) -n 3 $(ENGINE)
	$(RUN) $(call ON_EMULATOR,2:emulator-aware:collectives:eager 2:emulator-mixed:auto:late)

test-nodes: $(VENV)/.extra-test $(VENV)/.extra-emulator ## The engine on two simulated nodes (MPICH only)
	$(RUN) export MPIR_CVAR_NUM_CLIQUES=2 && $(MPIEXEC) -n 4 hpcshard doctor | grep "4 ranks on 2 nodes" && \
		$(MPIEXEC) -n 4 $(ENGINE) && $(MPIEXEC) -n 3 $(ENGINE) --tags 1 --device emulator-aware-blocking

test-site-mpi: $(VENV)/.extra-test ## The engine on 8 ranks, and through this MPI's collectives
	$(RUN) $(MPIEXEC) -n 8 $(ENGINE) && HPCSHARD_TRANSPORT=collectives $(MPIEXEC) -n 4 $(ENGINE)

test-installs: ## Install from a git URL with a compiler and without one, and from a wheel
	PYTHON="$(PYTHON)" .ci/installs

test-peers: $(VENV)/.extra-test $(VENV)/.extra-peers ## Compare with torch, transformers, xarray, VTK and ncdump; downloads a model of 350 MB
	$(RUN) for n in 3 4; do $(MPIEXEC) -n $$n $(ON_RANKS) -m peer || exit; done
	$(RUN) $(IN_PARALLEL) -m peer tests/launched

test-cupy: $(VENV)/.extra-test $(VENV)/.extra-emulator ## Without a card: NVRTC, start-up, the counts of waits and launches, every fence
	$(RUN) $(IN_PARALLEL) -m "cupy or emulator" tests/tools tests/launched

test-mpio: $(VENV)/.extra-test parallel-h5py ## The checkpoint tests through parallel HDF5; needs h5dump and h5repack
	$(RUN) python -m pytest -q -m mpio tests/tools
	$(RUN) for n in 1 4; do $(MPIEXEC) -n $$n $(ON_RANKS) -m mpio || exit; done

test-scalapack: $(VENV)/.extra-test ## Hand block-cyclic pieces to a real pdgesv; needs Debian's ScaLAPACK for Open MPI
	$(RUN) python -m pytest -q -m scalapack tests/launched/test_scalapack.py

test-slow: $(VENV)/.extra-test ## Move and save more than 2 GiB; needs 16 GiB of memory
	$(RUN) python -m pytest -q tests/launched -m "slow $$(test -e "$(VENV)/.parallel-h5py" || echo and not mpio)"

test-slurm: $(VENV)/.extra-test $(VENV)/.extra-peers ## Submit jobs/ to a private SLURM; needs root, and SLURM and munge installed
	$(RUN) python -m pytest -q -m slurm tests/launched

test-gpu: $(VENV)/.extra-test ## The tests on real CuPy; fails without a GPU
	$(RUN) python -m pytest -q tests/kernels --device gpu
	$(RUN) for mode in 1:gpu:auto 2:gpu:auto 4:gpu:auto 3:gpu:collectives 2:gpu:messages 2:gpu-staged:messages; do \
		set -- $$(echo $$mode | tr : ' '); HPCSHARD_TRANSPORT=$$3 $(MPIEXEC) -n $$1 $(ON_RANKS) --device $$2 || exit; done

# Without these, conda-forge's MPICH spins while the rank that it waits for needs the core.
test-conda: export MPIR_CVAR_POLLS_BEFORE_YIELD = 1
test-conda: export MPIR_CVAR_ENABLE_HEAVY_YIELD = 1
test-conda: .venv-conda/.created ## The main job, the quick tests and the tests of exits, on conda-forge's Python, MPICH and parallel h5py
	$(MAKE) --assume-old=parallel-h5py VENV=.venv-conda MPI=auto SERIAL=tests/launched/test_endings.py \
		run test-quick test-serial test-mpio
	PATH="$(abspath .venv-conda)/bin:$$PATH" python -m pytest -q -m mpi4py_fft tests/launched/test_solvers.py

test-lowest: .venv-lowest/.created ## The main job, and the calls to CuPy, with the lowest versions that setup.cfg allows
	$(MAKE) VENV=.venv-lowest MPI=wheel CUDA= run
	.venv-lowest/bin/python -m pytest -q -m cupy tests/tools/test_real_cupy.py -k "not nvrtc_compiles"

parallel-h5py: $(VENV)/.parallel-h5py ## Build h5py against the site's MPI and parallel HDF5

bench: $(VENV)/.extra-bench $(VENV)/.extra-peers ## Time hpcshard beside its peers, into out/; SUITES="reshards fft" chooses
	@$(RUN) $(PIP) mpi4py-fft 2>/dev/null || echo "mpi4py-fft is left out: building it needs FFTW"
	$(RUN) $(MPIEXEC) -n $(BENCH_RANKS) python -m benchmarks --json out/bench.json $(SUITES)
	$(RUN) python -m benchmarks.report out/bench.png out/bench.json
	$(RUN) python -m benchmarks.scale && python -m benchmarks.planners

bench-gpu: $(VENV)/.base ## Time packing, reducing, resharding and saving on a GPU
	$(RUN) $(MPIEXEC) -n $(BENCH_RANKS) python -m benchmarks --json out/bench-gpu.json gpu

lint: $(VENV)/.extra-lint ## ruff on all code, and mypy on the package
	$(RUN) ruff check . && ruff format --check . && mypy

docs: $(VENV)/.extra-docs ## Build the manual into docs/_build
	$(RUN) python -m sphinx -q -W docs docs/_build

clean: ## Remove the environments and all output
	rm -rf .venv* hpcshard/*.so out build docs/_build *.egg-info

$(VENV)/.base: setup.cfg $(CORE_SOURCES)
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	$(RUN) $(PIP) --editable ".$(if $(CUDA),[cuda$(if $(filter 12,$(CUDA)),12,13)])"
	@$(RUN) if [ "$(MPI)" = auto ] && command -v $(firstword $(MPIEXEC)) >/dev/null && \
		MPI4PY_RC_INITIALIZE=0 python -c "import mpi4py.MPI" 2>/dev/null; \
	then echo "Using the MPI of $$(command -v $(firstword $(MPIEXEC)))"; \
	else echo "Installing MPICH" && $(PIP) "hpcshard[mpich]"; fi
	@touch "$@"

# The package is installed by now, so pip takes only the extra, and does not build the core again.
$(VENV)/.extra-%: $(VENV)/.base
	$(RUN) $(PIP) "hpcshard[$*]"
	@touch "$@"

$(VENV)/.parallel-h5py: $(VENV)/.base
	$(RUN) $(PIP) "setuptools>=77" wheel Cython pkgconfig
	$(RUN) CC=mpicc HDF5_MPI=ON $(if $(HDF5_PKGCONFIG_NAME),HDF5_PKGCONFIG_NAME=$(HDF5_PKGCONFIG_NAME)) $(PIP) \
		--force-reinstall --no-deps --no-cache-dir --no-build-isolation --no-binary=h5py h5py
	$(RUN) python -c "import h5py; assert h5py.get_config().mpi"
	@touch "$@"

# The newest Python for which conda-forge has a parallel h5py.
.venv-conda/.created:
	version=$$($(MICROMAMBA) search --json $(CONDA_FORGE) $(PARALLEL_H5PY) | $(VERSIONS) newest-python) && \
		$(CREATE) python=$$version pip mpich mpi4py mpi4py-fft $(PARALLEL_H5PY)
	@touch "$@"

# The lowest mpi4py has no wheel. It is built against the MPICH wheel, and builds faster unoptimised.
.venv-lowest/.created: setup.cfg
	rm -rf "$(@D)"
	version=$$($(VERSIONS) lowest-python) && $(CREATE) python=$$version pip
	$(VERSIONS) lowest mpich cuda12 > "$(@D)/lowest.txt"
	export PATH="$(abspath $(@D))/bin:$$PATH" && $(PIP) --constraint "$(@D)/lowest.txt" mpich && \
		CFLAGS="-O0 -g0" $(PIP) --no-cache-dir --requirement "$(@D)/lowest.txt" pytest pytest-mpi
	@touch "$@"
