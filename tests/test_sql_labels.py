"""Whatever the labels, the types of the keys and the database's settings, a row has the zone that Python gives it."""

import datetime
import io
import math
import sys
import unicodedata
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from databases import opened

import twocutoff_polars as tc
from twocutoff_polars._sql.dialects import DIALECTS

BLANKS = [blank for blank in map(chr, range(sys.maxunicode)) if blank.isspace() and not "\x1c" <= blank <= "\x1f"]
WORDS = ["Black", "black", "Métis", "Metis", "Việt", "Ångström", "한국", "ǖ", "UK", "a\\b", "it's", "%_", "Straße", "ﬁ"]
MISSING = ["", "NA", "n/a", "NaN", "null", "<NA>", ".", ".b", "#N/A", "#DIV/0!", "#NAME?", "Err:502"]
NEARLY_MISSING = ["NA.", "#!", "#a b!", "err:", "err:5x", ".ab", "N A"]
NOON = datetime.datetime(2026, 1, 10, 12)
KEYS = {
    "integer": pl.Series([0, 1, 10, -7, 2**53, 2**53 + 1]),
    "double": pl.Series([0.3, 0.1 + 0.2, 3.0, 1e-7, 1e16, -2.5e22, 1 / 3]),
    "single": pl.Series([0.1, 0.25, 1.2345678, 1.2345679, 3.0, 1e-7], dtype=pl.Float32),
    "decimal": pl.Series(list(map(Decimal, ["1.50", "1.05", "10", "100", "0", "-0.1"])), dtype=pl.Decimal(6, 2)),
    "logical": pl.Series([True, False]),
    "date": pl.Series([datetime.date(2026, *day) for day in [(1, 2), (2, 1), (1, 10), (10, 1), (1, 1)]]),
    "timestamp": pl.Series([NOON + datetime.timedelta(seconds=s) for s in (0, -43200, -7200, 600, 0.5, 0.000001)]),
    "time": pl.Series([datetime.time(*time) for time in [(0,), (10,), (10, 30), (1, 2, 3)]]),
}


@pytest.fixture(scope="module", params=[(name, odd) for name in DIALECTS for odd in (False, True)], ids=str)
def database(request):
    with opened(*request.param) as database:
        yield database


def zones_in(database, rows, cutoffs, model=None):
    database.load(rows)
    query = tc.to_sql(cutoffs, model=model, dialect=database.dialect)
    return database.run(f'SELECT "row", zone FROM ({query}) AS triage')["zone"].to_list()


def assert_agree(database, rows, cutoffs, model=None):
    scored, values = (model.predict(rows), "adjusted_risk") if model else (rows, "x")
    expected = tc.classify(scored, values, cutoffs=cutoffs)["zone"].to_list()
    found = zones_in(database, rows, cutoffs, model)
    assert [ascii(row) for row in zip(rows.rows(), found, expected, strict=True) if row[1] != row[2]] == []
    return found


def staircase(labels):
    """Cutoffs under which the zones of `every_step` tell each label from every other."""
    lows = np.arange(len(labels)) + 0.5
    return pl.DataFrame([labels]).with_columns(biomarker=pl.lit("x"), direction=pl.lit("higher"), c_L=lows, c_H=lows)


def every_step(labels, steps):
    return pl.DataFrame([labels]).join(pl.DataFrame({"x": np.arange(steps + 1.0)}), how="cross")


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def respelt(rng, label):
    """In another Unicode form, with other blanks, and now and then in other letters."""
    forms = ["NFC", "NFD", "NFD", *["NFKD"] * (rng.random() < 0.1)]
    label = "".join(unicodedata.normalize(pick(rng, forms), letter) for letter in label)
    for old, new in [("\u0323\u0302", "\u0302\u0323"), ("u\u0308", "ü"), ("Å", "\u212b"), ("K", "\u212a")]:
        label = label.replace(old, new) if rng.random() < 0.5 else label

    def blanks(least):
        return "".join(pick(rng, [" ", "\u00a0", pick(rng, BLANKS)]) for _ in range(rng.integers(least, 3)))

    label = "".join(blanks(1) if letter == " " else letter for letter in label)
    label = pick(rng, [str.upper, str.lower])(label) if rng.random() < 0.15 else label
    return blanks(0) + label + blanks(0) if rng.random() < 0.4 else label


def labels_and_spellings(rng, count):
    words = rng.permutation(WORDS)[:count].tolist()
    plain = [f"{word} {pick(rng, WORDS)}" if rng.random() < 0.6 else word for word in words]
    own = [respelt(rng, label) for label in plain]
    others = [respelt(rng, label) for label in [*plain * 6, *MISSING, *NEARLY_MISSING]]
    return own, [*own, *plain, *others, None]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("column", ["site", "g_is"])
def test_labels_of_sites_and_of_bands(database, column, seed):
    own, spellings = labels_and_spellings(np.random.default_rng(seed), 5)
    own = [*own, "TRUE", "7", None]
    spellings += ["true", " True", "1", "7", "7.0", "07", " 7"]
    rows = every_step(pl.Series(column.removesuffix("_is"), spellings), len(own))
    found = assert_agree(database, rows, staircase(pl.Series(column, own)))
    for place in range(5):  # the study's own spelling has its own cutoffs
        assert found[place * 9 : place * 9 + 9] == ["Negative"] * (place + 1) + ["Positive"] * (8 - place)


def study_of(rng, labels):
    group = rng.integers(len(labels), size=1200)
    ill = rng.random(len(group)) < np.linspace(0.15, 0.85, len(labels))[group]
    return pl.DataFrame({"g": pl.Series(labels).gather(group), "x": rng.normal(2 * ill + group), "ill": ill})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_labels_of_a_models_confounder(database, seed):
    own, spellings = labels_and_spellings(rng := np.random.default_rng(seed), 4)
    model = tc.fit(study_of(rng, own), "x", "ill", ["g"], complete_cases=bool(seed % 2))
    cutoffs = tc.cutoffs(tc.cutoffs_empirical(model.data, "adjusted_risk"))
    found = assert_agree(database, every_step(pl.Series("g", spellings), 6), cutoffs, model)
    assert {"Negative", "Indeterminate", "Positive"} <= set(found)


def copies(cutoffs):
    """As it is, and with its keys as text or as whatever a CSV file makes of them."""
    return cutoffs, cutoffs.cast({"site": pl.String}), pl.read_csv(io.StringIO(cutoffs.write_csv()))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KEYS)
def test_types_of_keys(database, kind, seed):
    if (database.dialect, kind) == ("sqlite", "single"):
        pytest.skip("SQLite has no single precision")
    keys = KEYS[kind].alias("site").shuffle(seed)
    known = pl.concat([keys[:-1], keys.clear(1)])
    gaps = pl.Series([math.nan, -math.nan, None], dtype=keys.dtype) if keys.dtype.is_float() else keys.clear(1)
    rows = every_step(pl.concat([keys, gaps]), len(known))
    for cutoffs in copies(staircase(known))[: 2 if kind == "time" else 3]:  # a time does not survive a CSV file
        found = assert_agree(database, rows, cutoffs)
        assert found[: len(known) + 1] == ["Negative", *["Positive"] * len(known)]
    assert_agree(database, rows.cast({"site": pl.String}), staircase(known))


@pytest.mark.parametrize(
    ("study", "laboratory"),
    [
        (["007", "12", "A"], [7, 12, 13]),
        (["007", "1.50", "A"], [7.0, 1.5, 0.0]),
        ([7, 10, 12], ["007", " 12.0", "1e1", "A", "1_2", "NA\r"]),
        ([1, 0], [True, False]),
        ([True, False], ["yes", "No"]),
        (["TRUE", "FALSE"], [1, 0, 2]),
        ([datetime.date(2026, 1, 10)], [NOON, NOON.replace(hour=0)]),
        ([NOON], ["2026-01-10T12:00", "2026-01-10 12:00:01", "2026-01-10"]),
        (["2026-01-02", "01.02.2026"], [datetime.date(2026, 1, 2), datetime.date(2026, 2, 1)]),
    ],
)
def test_a_key_of_another_type_than_the_studys(database, study, laboratory):
    found = assert_agree(database, every_step(pl.Series("site", laboratory), 3), staircase(pl.Series("site", study)))
    assert any(found)


@pytest.mark.parametrize("key", [NOON.replace(tzinfo=datetime.UTC), datetime.timedelta(days=1)])
def test_a_key_that_databases_do_not_read_alike_is_refused(key):
    with pytest.raises(tc.OptionError, match="The key 'site' holds durations, or times with a time zone"):
        tc.to_sql(staircase(pl.Series("site", [key])))


def test_every_digit_of_a_number_counts(database):
    cutoffs = pl.DataFrame({"biomarker": "x", "direction": "higher", "c_L": 0.2345678, "c_H": 0.378})
    values = [math.nextafter(0.2345678, 0), 0.2345678, 0.378, math.nextafter(0.378, 1), -math.nan]
    zones = ["Negative", "Indeterminate", "Indeterminate", "Positive", None]
    assert zones_in(database, pl.DataFrame({"x": values}), cutoffs) == zones
    if database.dialect != "sqlite":
        singles = pl.Series("x", [0.2345677, 0.2345678, 0.378, 0.3780001, math.inf], pl.Float32)
        assert zones_in(database, singles.to_frame(), cutoffs) == zones


def test_missing_words_and_numbers_between_any_blanks(database):
    cutoffs = pl.DataFrame({"biomarker": "x", "direction": "higher", "c_L": 0.2, "c_H": 0.4})
    rows = pl.DataFrame({"x": [blank + text + blank for text in [*MISSING, "0.1"] for blank in BLANKS]})
    assert assert_agree(database, rows, cutoffs) == [None] * len(MISSING) * len(BLANKS) + ["Negative"] * len(BLANKS)


def test_the_names_of_biomarkers_in_long_data(database):
    rows = study_of(np.random.default_rng(0), ["Aβ", "aβ", "Na"])
    model = tc.fit(rows, "x", "ill", biomarker_name="g")
    cutoffs = tc.cutoffs(tc.cutoffs_empirical(model.data, "adjusted_risk"))
    new = pl.DataFrame({"g": ["Aβ", "aβ", "Na", "NA\r", "Ná"], "x": 9.0})
    for name, expected in {"Aβ": [0], "aβ": [1], "Na": [2, 3]}.items():
        found = zones_in(database, new, cutoffs.filter(biomarker=name), model)
        assert [place for place, zone in enumerate(found) if zone] == expected


@pytest.mark.slow
def test_acceptance_cases_hold_the_labels_as_the_study_spelt_them(database, tmp_path):
    labels = ["Black  British", "Black\u00a0Irish", "Me\u0301tis", "A", "B", "C", "Z\u2003z"]
    rows = study_of(np.random.default_rng(0), labels)
    tc.fit(rows, "x", "ill", ["g"]).save(tmp_path / "model.zip")
    model = tc.load(tmp_path / "model.zip")
    steps = {
        None: tc.cutoffs_empirical(rows, "x", "ill", vary_with=["g"]),
        model: tc.cutoffs_empirical(model.predict(rows), "adjusted_risk"),
    }
    for own, zones in steps.items():
        cases = tc.acceptance_cases(tc.cutoffs(zones), model=own)
        assert set(labels) < set(cases["g"])
        assert zones_in(database, cases, tc.cutoffs(zones), own) == cases["expected_zone"].to_list()
        assert zones_in(database, rows, tc.cutoffs(zones), own) == zones["zone"].to_list()


@pytest.mark.parametrize("kind", KEYS)
def test_acceptance_cases_keep_the_type_of_a_key(kind):
    keys = KEYS[kind].alias("site")
    cases = tc.acceptance_cases(staircase(keys)).drop_nulls()
    assert cases["site"].unique(maintain_order=True).equals(keys, check_dtypes=True)
