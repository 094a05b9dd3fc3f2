"""The entry point: it runs a command, and turns errors and warnings into lines and an exit status."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

import polars as pl

from twocutoff_polars._command.options import in_option_terms, parser
from twocutoff_polars._errors import TwoCutoffError, TwoCutoffWarning

CLEAN, REFUSED, FLAGGED, INTERRUPTED = 0, 2, 3, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or else with the process's own, and give its exit status."""
    try:
        options = parser().parse_args(arguments)
        from twocutoff_polars._command import commands  # only now, so that --help is quick

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TwoCutoffWarning)
            results = commands.derive(options) if options.command == "derive" else commands.classify(options)
    except (TwoCutoffError, OSError, pl.exceptions.PolarsError) as error:
        _say("error", str(error))
        return REFUSED
    except (KeyboardInterrupt, RuntimeError) as error:
        if not isinstance(error.__cause__ or error, KeyboardInterrupt):  # DuckDB wraps it
            raise
        _say("error", "Interrupted.")
        return INTERRUPTED
    messages = (str(warning.message) for warning in caught if warning.category is TwoCutoffWarning)
    lines = dict.fromkeys("\n".join(messages).splitlines())
    for line in lines:
        _say("flagged", line)
    with suppress(BrokenPipeError, UnicodeEncodeError):  # the files are written, whatever the terminal can take
        commands.show(results)
    return FLAGGED if lines else CLEAN


def _say(kind: str, message: str) -> None:
    print(f"twocutoff: {kind}: {in_option_terms(message)}", file=sys.stderr)
