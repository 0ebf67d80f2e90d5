"""Builds a tiny model of each family, and checks every output in every engine that it names.

Usage: scripts/run sweep [--quick] [--table] [NAME ...]. It needs llama.cpp on PATH, and without
--quick also scripts/build_llama_cpp. A name is a model type of transformers, in the catalog or
not; the default is all of the catalog.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import gc
import io
import logging
import multiprocessing
import os
import warnings

import torch
import transformers

from sweep import families, table, tokens
from sweep.cells import Cell, Outcome, all_cells, gpu_cells, quick_cells, run_all
from tools import binary


def quieten() -> None:
    torch.set_num_threads(1)
    # For the engines' own processes.
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()


def run_quietly(subject: families.Subject, cells: list[Cell]) -> list[Outcome]:
    with contextlib.redirect_stderr(io.StringIO()):
        try:
            return run_all(subject, cells)
        except Exception as error:
            return [Outcome(cells[0], faults=[f"the model cannot be built: {error!r:.300}"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--quick", action="store_true", help="fewer families and combinations")
    parser.add_argument("--table", action="store_true", help="rewrite the docs' table to match")
    options = parser.parse_args()
    names = options.names or (families.QUICK if options.quick else [])
    subjects = [families.named(name) for name in names] or families.in_catalog()
    is_thorough = [not options.quick and (options.names or subject.is_core) for subject in subjects]
    cells = [
        gpu_cells() if subject.is_for_gpus else all_cells() if thorough else quick_cells()
        for subject, thorough in zip(subjects, is_thorough, strict=True)
    ]

    binary()
    results, counts = {}, collections.Counter[str]()
    # Or each worker would walk, and so copy, all that the libraries have made.
    gc.freeze()
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context, initializer=quieten) as pool:
        kinds = [] if options.names else tokens.KINDS
        for kind, faults in zip(kinds, pool.map(tokens.faults, kinds), strict=True):
            print("tokenizer", kind.__name__, *(faults or ["right"]), flush=True)
            counts["wrong"] += len(faults)
        for subject, outcomes in zip(subjects, pool.map(run_quietly, subjects, cells), strict=True):
            results[subject.name] = outcomes
            verdicts = collections.Counter(map(table.verdict, outcomes))
            counts += verdicts
            print(subject.name, dict(verdicts), flush=True)
            for outcome in outcomes:
                for fault in outcome.faults:
                    print("  WRONG", *vars(outcome.cell).values(), "|", fault, flush=True)
            for departure in [] if options.table else table.departures(subject.name, outcomes):
                print("  WRONG", departure, flush=True)
                counts["wrong"] += 1
    print(len(subjects), "models:", dict(counts))
    if counts["wrong"]:
        raise SystemExit(1)
    if options.table:
        table.rewrite(results)


if __name__ == "__main__":
    main()
