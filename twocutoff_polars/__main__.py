"""`python -m twocutoff_polars` is the command `twocutoff`."""

from twocutoff_polars._command.main import main

if __name__ == "__main__":
    raise SystemExit(main())
