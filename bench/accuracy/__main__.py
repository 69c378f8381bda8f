"""Runs the study and the robustness suite, and writes per-seed CSVs, a summary and figures."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
from tqdm import tqdm

from bench.accuracy import analysis, figures, protocol
from bench.accuracy.classification import analysis as classification_analysis
from bench.accuracy.classification import jobs as classification
from bench.accuracy.comparison import analysis as comparison_analysis
from bench.accuracy.comparison import balancing
from bench.accuracy.comparison import protocol as comparison
from bench.accuracy.repair import analysis as repair_analysis
from bench.accuracy.repair import jobs as repair_jobs
from bench.accuracy.robustness import analysis as robustness_analysis
from bench.accuracy.robustness import jobs as robustness_jobs

# For each stage that --only can select: run_stage(run, scale), and build_sections(its result).
STANDALONE_STAGES = {
    "balancing": (balancing.run_balancing, balancing.build_sections),
    "classification": (classification.run_classification, classification_analysis.build_sections),
    "repair": (repair_jobs.run_repair, repair_analysis.build_sections),
}


def _run_job(job: Any) -> dict[str, object]:
    return job.run()


def write_report(directory: Path) -> None:
    """Write summary.md and the figures, from the CSV files in ``directory``."""
    frames = {path.stem: pd.read_csv(path) for path in directory.glob("*.csv")}
    methods, mechanism, results = frames["methods"], frames["mechanism"], frames["tables"]
    sections = comparison_analysis.build_sections(methods, frames["forecaster"])
    for name, (_, build_sections) in STANDALONE_STAGES.items():
        sections |= build_sections(frames[name])
    sections |= robustness_analysis.build_sections(frames["robustness"])
    sections |= analysis.build_sections(mechanism, results)
    (directory / "summary.md").write_text(analysis.format_markdown(sections))
    figures.plot_mechanism(mechanism, directory / "mechanism.png")
    figures.plot_trade_off(results, directory / "trade_off.png")
    means = comparison_analysis.average_by_method(methods)
    figures.plot_strengths(means, directory / "strengths.png")
    print(f"The tables are in {directory / 'summary.md'}")


def main() -> None:
    root = Path(__file__).parents[2]
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="a few steps of a few jobs; needs --out"
    )
    parser.add_argument("--out", type=Path, help="default: bench/results/evidence")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--cache",
        type=Path,
        default=root / "build/evidence",
        help="finished jobs, so that an interrupted run resumes; delete it after changing the code",
    )
    parser.add_argument(
        "--only",
        choices=STANDALONE_STAGES,
        help="write this stage's CSV, and print its tables",
    )
    parser.add_argument(
        "--report-only",
        action="store_true",
        help="fit nothing, and write the summary and the figures from the stored CSV files",
    )
    args = parser.parse_args()
    if args.tiny and not args.out:
        parser.error("--tiny needs --out, so that it does not overwrite the full results")
    out, scale = (
        args.out or root / "bench/results/evidence",
        protocol.TINY if args.tiny else protocol.FULL,
    )
    if args.report_only:
        write_report(out)
        return
    fit = joblib.delayed(joblib.Memory(args.cache, verbose=0).cache(_run_job))

    def run(stage: str, jobs: Iterable[Any]) -> pd.DataFrame:
        calls = [fit(job) for job in jobs]
        results = joblib.Parallel(args.workers, return_as="generator")(calls)
        return pd.DataFrame(list(tqdm(results, stage, len(calls), unit=" fits")))

    out.mkdir(parents=True, exist_ok=True)
    for name in [args.only] if args.only else STANDALONE_STAGES:
        run_stage, build_sections = STANDALONE_STAGES[name]
        frame = run_stage(run, scale)
        frame.to_csv(out / f"{name}.csv", index=False, float_format="%.6g")
        if args.only:
            print(analysis.format_markdown(build_sections(frame)))
            return

    tuning, results = protocol.run_datasets(run, scale)
    mechanism = protocol.run_mechanism(run, scale)
    methods, forecaster = comparison.run_methods(run, scale), comparison.run_forecaster(run, scale)
    robustness = run("robustness", robustness_jobs.list_jobs(scale))

    frames = {"tuning": tuning, "tables": results, "mechanism": mechanism}
    frames |= {"methods": methods, "forecaster": forecaster, "robustness": robustness}
    for name, frame in frames.items():
        frame.to_csv(out / f"{name}.csv", index=False, float_format="%.6g")
    write_report(out)


if __name__ == "__main__":
    main()
