"""The audit command on 10,000,000 rows, from the start of the process."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.measure import duration, random_rows, report

# A child's peak memory starts from its parent's, so a small process stands in between.
_LAUNCH = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
_LAUNCH += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == 'darwin' else 1024))"


def run(device: str) -> None:
    logits, target, groups = (column.numpy() for column in random_rows(10**7))
    table = pa.table(
        {
            "z0": logits[:, 0],
            "z1": logits[:, 1],
            "y": target,
            "site": pa.array(["north", "south", "east", "west"]).take(groups),
        }
    )
    writers = {
        "CSV": pyarrow.csv.write_csv,
        "Parquet": pyarrow.parquet.write_table,
        "JSON Lines": lambda table, path: table.to_pandas().to_json(path, orient="records", lines=True),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, write in writers.items():
            write(table, path := str(Path(folder, "predictions")))
            command = [
                sys.executable,
                "-m",
                "lightning_selective",
                "audit",
                path,
                "--logits",
                "z0",
                "z1",
                "--target",
                "y",
            ]
            start = time.perf_counter()
            peak = int(
                subprocess.check_output(
                    [
                        sys.executable,
                        "-c",
                        _LAUNCH,
                        *command,
                        "--group",
                        "site",
                        "--cross-with-label",
                        "--certify",
                        "0.5",
                    ]
                )
            )
            report(name, f"{duration(time.perf_counter() - start)}, peak {peak / 1e9:.2f} GB")
