"""RLtools' C++ PPO, built from the headers in its Python package with that package's own flags."""

import ctypes
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

from benchmarks.contenders import inputs
from benchmarks.timing import Job
from benchmarks.workloads import Workload


def ppo(workload: Workload) -> Job:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as RLtools asks; more are slower at this size
    import scipy_openblas32

    width, *others = workload.hidden
    assert (workload.env_id, workload.activation, others) == ("Pendulum-v1", "relu", [width])
    package, blas = Path(find_spec("rltools").origin).parent, scipy_openblas32.get_lib_dir()
    built = inputs.folder() / "ppo.so"
    command = [
        os.getenv("CXX", "c++"),
        *(Path(__file__).with_name("rltools_ppo.cpp"), "-o", built, "-shared", "-fPIC"),
        *("-std=c++17", "-O3", "-march=native", "-ffast-math"),
        f"-I{package / 'external' / 'rl_tools' / 'include'}",
        *("-DRL_TOOLS_BACKEND_ENABLE_OPENBLAS", "-DRL_TOOLS_DISABLE_UNALIGNED_MEMORY_ALLOCATIONS"),
        *("-Dcblas_sgemm=scipy_cblas_sgemm", f"-L{blas}", "-lscipy_openblas", f"-Wl,-rpath,{blas}"),
        *(f"-DWORK_ENVS={workload.num_envs}", f"-DWORK_STEPS={workload.n_steps}"),
        *(f"-DWORK_EPOCHS={workload.n_epochs}", f"-DWORK_MINIBATCH={workload.batch_size}"),
        f"-DWORK_WIDTH={width}",
    ]
    subprocess.run(command, check=True)
    library = ctypes.CDLL(str(built))
    library.start()
    return library.train
