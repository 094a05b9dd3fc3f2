"""A registry on a Dask cluster. Each worker reads its own sites and writes their results.

pip install ".[dask]" && python examples/dask_cluster.py [FOLDER]
"""

import sys
from pathlib import Path

from distributed import Client, LocalCluster

import twocutoff_polars as tc


def main(folder):
    tc.datasets.registry(sites=12, rows_per_site=2000).write_parquet(
        folder / "by_site", partition_by="site", mkdir=True
    )
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster) as client:
        for attempt in ("First run", "Second run"):
            run = tc.run_partitioned(
                folder / "by_site",
                folder / "results",
                "ptau217",
                "amyloid",
                ["age", "sex", "egfr"],
                by="site",
                executor=client.get_executor(pure=False),
            )
            print(f"{attempt}: {run.fitted} sites fitted, {run.skipped} skipped")
    tc.show(run.cutoffs)
    run.to_duckdb(folder / "cluster.duckdb")


if __name__ == "__main__":  # Dask's own workers need this guard
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output"))
