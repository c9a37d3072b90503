#!/bin/sh
# Save on 4 ranks and restore on 3, under mpiexec:  jobs/roundtrip.sh [INPUT]
set -eu
job="$(dirname "$0")/roundtrip.py"

${MPIEXEC:-mpiexec} -n 1 python -m hpcshard doctor | grep -o "core: .*"
${MPIEXEC:-mpiexec} -n 4 python "$job" save out/roundtrip.h5 ${1:+--input "$1"}
${MPIEXEC:-mpiexec} -n 3 python "$job" restore out/roundtrip.h5 ${1:+--input "$1"}
