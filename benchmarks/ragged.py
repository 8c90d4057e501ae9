"""matmul against cuBLAS at ragged numbers of tokens, after a short search of each.

python -m benchmarks.ragged
"""

import os
import tempfile

from benchmarks import raw
from search.measure.gpu import Gpu
from search.session import Options, Session
from space.task import Task, make_workload
from tiletune.kernels.matmul.space import OPERATOR

SIZES = (200, 4608, 3584), (777, 8192, 2048), (4096, 2304, 768), (6304, 768, 3072)
TRIALS = 24  # for each


def main() -> None:
    options, results = raw.parser(__doc__).parse_args(), []
    with tempfile.TemporaryDirectory() as home, Gpu() as gpu:
        os.environ["TILETUNE_HOME"] = home
        for m, n, k in SIZES:
            task = Task(OPERATOR, make_workload(OPERATOR, {"m": m, "n": n, "k": k, "dtype": "bf16"}))
            (outcome,) = Session([task], Options(TRIALS), lambda: [gpu]).run()
            best = outcome.schedule
            assert best.rival
            times = {"time_us": best.time_us, "cublas_us": best.rival.time_us}
            results.append({"m": m, "n": n, "k": k, "trials": outcome.trials, "config": best.config, **times})
            print(results[-1], flush=True)
        raw.write(options.out, "ragged", "python -m benchmarks.ragged", gpu.device().name, results)


if __name__ == "__main__":
    main()
