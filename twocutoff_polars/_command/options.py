"""The command's options, and the library's messages in their terms."""

import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import NoReturn

from twocutoff_polars._errors import OptionError
from twocutoff_polars._version import __version__

_STATUS = "Exit status: 0 if clean, 2 on bad input (nothing is written), 3 if something was flagged (all is written)."
_QUOTED = r"""'[^']*'|"[^"]*\""""
_KEYWORDS = "biomarker|outcome|confounders|by|positive|negative|subject|weights|verification|direction"
_WORDING = {
    r"use by=\[\]": "leave out --by",
    r"(with )?by=\[\]": "by leaving out --by",
    r": \.rename\(.*\)": "",
    r"biomarker_name=": "--by",
    r"(?:skip_rows|skiprows)=(\w+)(?: \(in read_excel.*?\))?": r"--skip \1",
    r"separator=(\S+) \(in pandas, sep=\)": r"--separator \1",
    r"Read it as text in both, with schema_overrides=": "Store it as text in both",
    r"see pl\.col\(\.\.\.\)\.twocutoff\.parse\b": "see --missing and --value",
    r"pl\.col\(\.\.\.\)\.twocutoff\.parse\(missing=\[\.\.\.\]\)": "--missing COLUMN CODE",
    r"instead, with \.str\.replace_all\(.*?\)": "from the file instead",
    r"in missing= (.*) in values=": r"in --missing \1 in --value",
    r"or use pooled cutoffs": "and what derive said of it. Without --confounders, --pooled serves new sites",
    r" to the first step": "",
    rf'\b({_KEYWORDS})="(\w+)"': r"--\1 \2",
    rf"(?<![\w\[])({_KEYWORDS})=(?![\w'])": r"--\1",
    r"\b([Tt]he) frame\b": r"\1 file",
    r"\b(audit|bridge)\(\)": r"\1(), in Python,",
    r",([.,;])(?= |$)": r"\1",
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. See {self.prog} --help.")


def parser() -> ArgumentParser:
    about = "Derive rule-out and rule-in cutoffs for a biomarker, and apply them to new results."
    main = _Parser("twocutoff", description=about, epilog=_STATUS, allow_abbrev=False)
    main.add_argument("--version", action="version", version=__version__)
    commands = main.add_subparsers(dest="command", required=True)
    for name, about, add_options in (
        ("derive", "Derive a rule from a study, and write it to a folder.", _derive_options),
        ("classify", "Classify new results by a rule, and check that it still holds.", _classify_options),
    ):
        command = commands.add_parser(name, help=about, description=about, epilog=_STATUS, allow_abbrev=False)
        command.add_argument("data", type=_path, metavar="DATA", help="a .parquet file, or a CSV file")
        add_options(command)
        command.add_argument("--subject", metavar="COLUMN", help="identifies a person with repeat visits")
        command.add_argument("--overwrite", action="store_true", help="replace what an earlier call wrote")
        _reading_options(command)
    return main


def _derive_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--biomarker", required=True, metavar="COLUMN", help="the marker's values")
    add("--outcome", required=True, metavar="COLUMN", help="says who has the disease")
    add("--out", required=True, type=_path, metavar="DIR", help="the folder for the rule")
    _add_list(command, "--confounders", "COLUMN", "fit a risk model with these, and set the cutoffs on the risk")
    _add_list(command, "--by", "COLUMN", "derive cutoffs for each value of these, such as each site")
    add("--pooled", action="store_true", help="with --by, add cutoffs of all rows together, for new sites")
    add("--sens-target", type=_target, default=0.95, metavar="P", help="share of cases not ruled out (0.95)")
    add("--spec-target", type=_target, default=0.95, metavar="P", help="share of controls not ruled in (0.95)")
    add("--direction", choices=("auto", "higher", "lower"), default="auto", help="which values mean disease (auto)")
    _add_list(command, "--positive", "LABEL", "the outcome's labels for disease")
    _add_list(command, "--negative", "LABEL", "those for its absence; other labels then count as no outcome")
    add("--weights", metavar="COLUMN", help="sampling weights")
    add("--verification", choices=("correct", "ignore"), help="if the marker decided who got an outcome")


def _classify_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--rule", required=True, type=_path, metavar="DIR", help="a folder that derive wrote")
    add("--out", required=True, type=_path, metavar="FILE", help="the rows with their zones: .parquet or .csv")
    _add_list(command, "--by", "COLUMN", "also monitor each value of these, such as each month or lot")
    add("--duckdb", type=_path, metavar="FILE", help="add the results to this database")
    add("--run", metavar="NAME", help="their name in that database")


def _reading_options(command: ArgumentParser) -> None:
    add = command.add_argument_group("reading the data").add_argument
    add("--separator", metavar="MARK", help=r"between cells, such as ';' or '\t' (found from the file)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', where values such as 1,234 leave it open")
    add("--encoding", choices=("utf-8", "latin-1", "utf-16"), default="utf-8", help="of a CSV file (utf-8)")
    add("--skip", type=int, default=0, metavar="N", help="lines above the header (0)")
    add("--censored", choices=("limit", "half", "null"), help="what <0.05 becomes (limit: just beyond it)")
    add("--missing", action="append", default=[], nargs="+", metavar=("COLUMN WORD", "WORD"), help="mean no result")
    add("--value", action="append", default=[], nargs=3, metavar=("COLUMN", "WORD", "NUMBER"), help="a word's number")


def _add_list(command: ArgumentParser, option: str, metavar: str, about: str) -> None:
    command.add_argument(option, action="extend", nargs="+", default=[], metavar=metavar, help=about)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _target(text: str) -> float:
    if not re.fullmatch(r"0?\.\d*[1-9]\d*|1(\.0*)?", text):
        raise ArgumentTypeError(f"must be a proportion between 0 and 1 (0.95 for 95%), got {text!r}")
    return float(text)


def in_option_terms(message: str) -> str:
    """One line, with `--positive` where the library says `positive=`."""
    message = re.sub(rf"pl\.col\(({_QUOTED})\)\.twocutoff\.parse\((.*?)\)(?=\.( |$))", _parse_options, message)
    for pattern, replacement in _WORDING.items():
        message = re.sub(pattern, replacement, message)
    return " ".join(message.splitlines())


def _parse_options(call: re.Match[str]) -> str:
    """The options that stand for a suggested call of `parse`."""
    column, arguments = shlex.quote(call[1][1:-1]), call[2]
    options = [f"--{name} {value}" for name, value in re.findall(r'(censored)="(\w+)"', arguments)]
    options += [f"--decimal '{mark}'" for mark in re.findall(r'decimal="(.)"', arguments)]
    for word, number in re.findall(rf"({_QUOTED}): ([^,}}]+)", arguments):
        options.append(f"--value {column} {_argument(word[1:-1])} {number.replace('...', 'NUMBER')}")
    for words in re.findall(r"missing=\[(.*)\]", arguments):
        listed = (_argument(word.strip("'\"")) for word in re.findall(rf"{_QUOTED}|[^, ]+", words))
        options.append(f"--missing {column} {' '.join(listed)}")
    return " ".join(options) + " "  # so that the sentence's period is not copied with them


def _argument(word: str) -> str:
    """A space keeps a word such as -- from being taken for an option."""
    return shlex.quote(f" {word}" if word.startswith("-") else word)
