"""The whole job with `borrow=True`: beside the R baseline on 200 sites of 250 rows, and from 20 to 20,000 sites.

python benchmarks/sites_speed.py
"""

import common
from cohorts import cohort


def main():
    data = cohort("plasma", 200, 250, 2027)
    r_seconds, r_risk, _ = common.r_baseline(data)
    print("200 × 250 | seconds | R ÷ ours | error ÷ R's")
    print("R", f"{r_seconds:.3g}", sep=" | ")
    for borrow in (False, True):
        seconds, adjusted = common.timed(lambda borrow=borrow: common.job(data, borrow=borrow), 9)
        error = common.error(adjusted["adjusted_risk"], data) / common.error(r_risk, data)
        print(f"borrow={borrow}", f"{seconds:.3g}", f"{r_seconds / seconds:.1f}", f"{error:.2f}", sep=" | ")
    print("sites of 100 rows | seconds")
    for sites in (20, 200, 2000, 20_000):
        data = cohort("plasma", sites, 100, 2027)
        seconds, _ = common.timed(lambda data=data: common.job(data, borrow=True), 3)
        print(sites, f"{seconds:.3g}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
