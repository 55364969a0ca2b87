"""``python -m benchmarks [--device cuda] [NAME ...]``"""

import argparse
import importlib
import logging
import platform
import warnings

import threadpoolctl
import torch

from benchmarks.measure import NoDataError

NAMES = [
    "curves",
    "overhead",
    "figures",
    "watching",
    "labels",
    "memory",
    "growth",
    "training",
    "derived",
    "audit",
    "guarantees",
    "clusters",
    "repair",
    "finding",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else platform.machine()
    print(f"torch {torch.__version__} on {hardware}, one thread")
    for name in arguments.names or NAMES:
        module = importlib.import_module(f"benchmarks.{name}")
        threadpoolctl.threadpool_limits(1)  # NumPy, SciPy and scikit-learn have threads of their own.
        print(f"\n{module.__doc__}")
        try:
            module.run(arguments.device)
        except NoDataError as error:
            print(f"The rest was not run: {error}.")
