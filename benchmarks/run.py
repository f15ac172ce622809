"""Print each benchmark beside a peer library or a limit, as Markdown tables.

Each module in suites/ holds widthwise's workloads, and a function `generate_rows(options)` that
compares them. The peers' workloads are in peers/. Rows that need a data set are skipped
without its file. To compare two versions of widthwise, use compare.py.
"""

import argparse
import importlib
import sys
import traceback

from harness import DIRECTORY, add_dataset_options

SUITES = sorted(path.stem for path in (DIRECTORY / "suites").glob("*.py"))
# These take ten minutes or more each, so they run only when named, or with --all.
LONG_SUITES = ["convnet_gp", "finite_widths", "full_mnist", "large_corrections"]
HEADER = "| workload | widthwise | peer or limit | ratio | target |\n|---|---|---|---|---|"


def format_row(row):
    ratio = ""
    if row.ratio is not None:
        ratio = f"{row.ratio:,.{2 if row.ratio < 2 else 1 if row.ratio < 100 else 0}f}"
    target = row.target if row.meets_target else f"{row.target}, **not met**"
    return f"| {row.label} | {row.measured} | {row.reference} | {ratio} | {target} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    add_dataset_options(parser)
    parser.add_argument("--all", action="store_true", help="include the longest suites")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}")
    # The suite for GPUs runs only when named.
    default_suites = [name for name in SUITES if name not in (*LONG_SUITES, "gpu")]
    has_failed = False
    for name in options.suites or default_suites + LONG_SUITES * options.all:
        print(f"\n## `{name}`\n\n{HEADER}")
        try:
            for row in importlib.import_module(f"suites.{name}").generate_rows(options):
                print(format_row(row), flush=True)
        except Exception:
            # One failure should not stop the remaining suites.
            traceback.print_exc()
            has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
