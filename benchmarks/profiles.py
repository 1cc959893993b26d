"""An asv plugin that keeps every profile's history visible.

asv draws only the benchmarks in its list, and rewrites that list at each run from the one profile that ran.
"""

import json
from pathlib import Path

from asv.benchmarks import Benchmarks

save_this_profile = Benchmarks.save


def profile_of(benchmark: str) -> str:
    return benchmark.rpartition(".")[0]


def save(benchmarks: Benchmarks) -> None:
    path = Path(Benchmarks.get_benchmark_file_path(benchmarks._conf.results_dir))
    earlier = json.loads(path.read_text()) if path.exists() else {}
    save_this_profile(benchmarks)
    now = json.loads(path.read_text())
    others = {name: entry for name, entry in earlier.items() if profile_of(name) not in map(profile_of, now)}
    path.write_text(json.dumps(others | now, indent=4, sort_keys=True))


Benchmarks.save = save
