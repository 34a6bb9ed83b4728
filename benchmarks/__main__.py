"""Run the benchmarks, and print a Markdown table."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import gpu, indexing, overhead, paper_step, scale, updates, whole_studies
from benchmarks.model_configs import build_model_configs

BENCHMARKS = {  # by the name that --only takes
    "forward": overhead.benchmark_forward_pass,
    "report": overhead.benchmark_report_generation,
    "paper_step": paper_step.benchmark_paper_step,
    "further_cases": indexing.benchmark_incremental_indexing,
    "clustering": indexing.benchmark_clustering,
    "series": indexing.benchmark_series_scan,
    "gpu": gpu.benchmark_gpu,
    "gpu_second_look": whole_studies.benchmark_gpu_volume_detection,
    "scale": scale.benchmark_bank_scaling,
    "study_scale": whole_studies.benchmark_study_scaling,
    "leak": scale.benchmark_memory_leak,
    "updates": updates.benchmark_updates,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--size", nargs="+", choices=("smolvlm", "medgemma"), default=["smolvlm", "medgemma"])
    parser.add_argument("--keep", type=Path, help="a directory that caches the generated cases and banks between runs")
    arguments = parser.parse_args()
    print("| Size | Benchmark | Measured | Target | Detail |\n|---|---|---|---|---|")
    with TemporaryDirectory() as temporary_directory:
        work_directory = (arguments.keep or Path(temporary_directory)).resolve()
        for size in arguments.size:
            config = build_model_configs(work_directory)[size]
            for name in arguments.only:
                for row in BENCHMARKS[name](config):
                    print("|", " | ".join([size, *row]), "|", flush=True)


if __name__ == "__main__":
    main()
