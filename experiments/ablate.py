"""Trains a grid of settings over several seeds, and reports each cell against the first.

  python -m experiments.ablate --recipe=gnmt_small --workdir=runs/study \\
      --vary=model.residual=true,false --vary=model.layers=3,8 --seeds=3

The same command resumes. More seeds or values add only the missing runs. Tables and plots go into
the workdir, and the Markdown table is printed. The exit status is 1 if a run failed.
"""

import csv
from collections.abc import Sequence

from absl import flags

from experiments import process
from experiments.arguments import Arguments
from experiments.train import add_run_flags, run_config
from nmt_jax import UserError
from nmt_jax.ablation import Study, ablate
from nmt_jax.ablation.tables import as_markdown


def main(argv: Sequence[str]) -> None:
    arguments = Arguments(__doc__)
    add = arguments.add
    vary_help = 'FLAG=a,b, the baseline first. Repeat it for a grid. Write "a,b" for one value.'
    add(flags.DEFINE_multi_string, "vary", [], vary_help, required=True)
    add(flags.DEFINE_integer, "seeds", 3, "Runs of each cell, from --train.seed up.", 1)
    add(flags.DEFINE_enum, "split", "dev", ["dev", "test"], "What the report scores.")
    add(flags.DEFINE_bool, "dry_run", False, "Prepare the data, and print the missing commands.")
    add(flags.DEFINE_bool, "report_only", False, "Train nothing: report on what has finished.")
    add_run_flags(arguments, "The study's folder.")
    given = arguments.parse(argv)
    study = run_config(arguments, given), given.workdir, _varied(given.vary)

    if given.dry_run:
        for command in Study(*study, seeds=given.seeds).commands():
            print(command)
        return
    if given.report_only:
        report = Study(*study, seeds=given.seeds).report(split=given.split)
    else:
        report = ablate(*study, seeds=given.seeds, split=given.split)
    print(as_markdown(report))
    if any(run["status"] == "failed" for cell in report["cells"] for run in cell["runs"]):
        raise SystemExit(1)


def _varied(texts: Sequence[str]) -> dict[str, list[str]]:
    """As with any flag, a later use of one setting overrides a flagfile's."""
    vary = {}
    for text in texts:
        name, _, values = text.partition("=")
        if not values or len(values.splitlines()) > 1:
            raise UserError(f"--vary should read FLAG=a,b, not {text!r}.")
        vary[name.removeprefix("--")] = next(csv.reader([values], skipinitialspace=True))
    return vary


if __name__ == "__main__":
    process.run(main)
