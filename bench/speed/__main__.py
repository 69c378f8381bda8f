"""Times the package beside its peers, and writes a CSV, tables and a plot."""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from bench.speed import on_gpu, ops, report, timing
from bench.speed.cases import Case
from bench.speed.entry_points import time_entry_points


def _time_estimator(device: str, seed: int, count: int) -> Iterator[dict[str, object]]:
    from bench.speed import estimator  # The GPU suites must run without its libraries.

    return estimator.time_estimator(device, seed, count)


SUITES = {
    "headline": ops.time_headline,
    "variations": ops.time_variations,
    "entry-points": time_entry_points,
    "draws": ops.time_random_shapes,
    "estimator": _time_estimator,
    "fit": on_gpu.time_fits,
}
EXCLUDED_SUITES = {"cpu": {"fit"}, "cuda": {"variations", "estimator"}}


def _parse_shape(text: str) -> Case:
    """From ROWSxK, CHAINSxROWSxK or lattice:ROWSxK1..xKm."""
    kind, _, sizes = text.rpartition(":")
    first, *rest = numbers = [int(size) for size in sizes.split("x")]
    if not rest or min(numbers) < 1 or kind not in ("", "lattice") or (not kind and len(rest) > 2):
        raise ValueError(text)
    if kind:
        return Case("lattice", first, tuple(rest))
    return ops.make_chain_case(*rest, first) if len(rest) == 2 else ops.make_chain_case(*numbers)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--suites", nargs="+", choices=SUITES, help="default: all that run on the device"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: fresh")
    parser.add_argument("--draws", type=int, default=120, help="how many random shapes")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "results")
    parser.add_argument(
        "--shape",
        type=_parse_shape,
        help="time only this, and write no file: 512x32, 100x8x32 (chains first) or lattice:64x32",
    )
    args = parser.parse_args()
    if args.shape:
        rows = pd.DataFrame(ops.time_headline(args.device, args.seed, 0, [args.shape]))
        print(args.shape, report.format_one_case(rows), sep="\n\n")
        return
    excluded = EXCLUDED_SUITES[args.device]
    suites = args.suites or [suite for suite in SUITES if suite not in excluded]
    if refused := excluded.intersection(suites):
        parser.error(f"the suite {min(refused)} does not run with --device {args.device}")

    args.out.mkdir(parents=True, exist_ok=True)
    csv = args.out / f"{timing.get_hardware_name(args.device)}.csv"
    rows = pd.read_csv(csv).to_dict("records") if csv.exists() else []
    for suite in suites:  # Each replaces its own earlier rows, and is saved as it goes.
        rows = [row for row in rows if not row["suite"].startswith(suite.replace("-", " "))]
        for row in tqdm(SUITES[suite](args.device, args.seed, args.draws), suite, unit=" timings"):
            rows.append(row)
            pd.DataFrame(rows).to_csv(csv, index=False, float_format="%.5g")
    print(report.write_report(csv, args.device))


if __name__ == "__main__":
    main()
