"""What default calls deliver in the designs that real registries have, with normal and with skewed classes.

    python benchmarks/defaults_study.py [cutoffs | sites | intervals | laboratory | risk]...

Each part is a file designs_*.py, whose `lines(population)` gives a name and some figures for each design.
"""

import sys
from importlib import import_module

import common  # noqa: F401
from populations import POPULATIONS

PARTS = ("cutoffs", "sites", "intervals", "laboratory", "risk")


def main():
    for part in sys.argv[1:] or PARTS:
        for population in POPULATIONS:
            for name, figures in import_module(f"designs_{part}").lines(population):
                print(f"{part}, {population.name}, {name}:", *(f"{figure:.3f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
