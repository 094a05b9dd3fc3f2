-- Format 3. These tables are storage; query the views in views.sql.
CREATE TABLE IF NOT EXISTS tc_format AS SELECT 3 AS version;

CREATE TABLE IF NOT EXISTS tc_stored_runs (
    run VARCHAR, run_id INTEGER, options JSON, version VARCHAR, created_at TIMESTAMP
);

CREATE TABLE IF NOT EXISTS tc_stored_groups (
    run VARCHAR, group_id BIGINT, method VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON,
    closed VARCHAR
);

CREATE TABLE IF NOT EXISTS tc_stored_cutoffs (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, method VARCHAR, direction VARCHAR,
    c_L DOUBLE, c_H DOUBLE, T_L DOUBLE, T_H DOUBLE, flags VARCHAR, closed VARCHAR, applies_to VARCHAR,
    sens_target DOUBLE, spec_target DOUBLE, npv_target DOUBLE, ppv_target DOUBLE, prevalence DOUBLE, confidence DOUBLE,
    bands JSON
);
ALTER TABLE tc_stored_cutoffs ADD COLUMN IF NOT EXISTS risk_from VARCHAR;  -- a file of format 2 may lack it
ALTER TABLE tc_stored_cutoffs ADD COLUMN IF NOT EXISTS study_low DOUBLE;
ALTER TABLE tc_stored_cutoffs ADD COLUMN IF NOT EXISTS study_high DOUBLE;
ALTER TABLE tc_stored_cutoffs ADD COLUMN IF NOT EXISTS reflex_stage TINYINT;

CREATE TABLE IF NOT EXISTS tc_stored_performance (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, split VARCHAR, method VARCHAR,
    c_L DOUBLE, c_H DOUBLE, n BIGINT, n_excluded BIGINT,
    sensitivity DOUBLE, specificity DOUBLE, ppv DOUBLE, npv DOUBLE, accuracy DOUBLE,
    rule_out_sensitivity DOUBLE, rule_in_specificity DOUBLE, pct_indeterminate DOUBLE, flags VARCHAR, apparent BOOLEAN
);
ALTER TABLE tc_stored_performance ADD COLUMN IF NOT EXISTS pct_reflex DOUBLE;
ALTER TABLE tc_stored_performance ADD COLUMN IF NOT EXISTS cases BIGINT;
ALTER TABLE tc_stored_performance ADD COLUMN IF NOT EXISTS controls BIGINT;

CREATE TABLE IF NOT EXISTS tc_stored_confusion (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, split VARCHAR, method VARCHAR,
    zone VARCHAR, cases BIGINT, controls BIGINT,
    probability DOUBLE, probability_lower DOUBLE, probability_upper DOUBLE,
    likelihood_ratio DOUBLE, likelihood_ratio_lower DOUBLE, likelihood_ratio_upper DOUBLE, flags VARCHAR
);

CREATE TABLE IF NOT EXISTS tc_stored_decision_curve (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, split VARCHAR, method VARCHAR,
    threshold DOUBLE, model DOUBLE, treat_all DOUBLE, treat_none DOUBLE
);

CREATE TABLE IF NOT EXISTS tc_stored_intervals (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, split VARCHAR, method VARCHAR,
    metric VARCHAR, estimate DOUBLE, lower DOUBLE, upper DOUBLE, n_failed BIGINT, flags VARCHAR
);

CREATE TABLE IF NOT EXISTS tc_stored_auc (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, split VARCHAR, method VARCHAR,
    score VARCHAR, auc DOUBLE, lower DOUBLE, upper DOUBLE, flags VARCHAR
);

CREATE TABLE IF NOT EXISTS tc_stored_calibration (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, split VARCHAR, method VARCHAR,
    metric VARCHAR, estimate DOUBLE, lower DOUBLE, upper DOUBLE, flags VARCHAR
);
ALTER TABLE tc_stored_calibration ADD COLUMN IF NOT EXISTS apparent BOOLEAN;  -- null in runs stored without it

CREATE TABLE IF NOT EXISTS tc_stored_verdict (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, split VARCHAR, method VARCHAR,
    metric VARCHAR, target DOUBLE, estimate DOUBLE, lower DOUBLE, upper DOUBLE, verdict VARCHAR, evidence VARCHAR,
    p_value DOUBLE, p_adjusted DOUBLE
);

CREATE TABLE IF NOT EXISTS tc_stored_heterogeneity (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, method VARCHAR, metric VARCHAR, sites BIGINT,
    estimate DOUBLE, lower DOUBLE, upper DOUBLE, tau DOUBLE, prediction_lower DOUBLE, prediction_upper DOUBLE
);

CREATE TABLE IF NOT EXISTS tc_stored_zone_counts (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, method VARCHAR,
    zone VARCHAR, n BIGINT, share DOUBLE, lower DOUBLE, upper DOUBLE
);

-- For a run that was written with a baseline.
CREATE TABLE IF NOT EXISTS tc_stored_monitor (
    run VARCHAR, biomarker VARCHAR, group_label VARCHAR, group_keys JSON, method VARCHAR,
    metric VARCHAR, n BIGINT, estimate DOUBLE, lower DOUBLE, upper DOUBLE, flags VARCHAR
);

-- For a run that was written with a model. Each query classifies a table named tc_samples.
CREATE TABLE IF NOT EXISTS tc_stored_queries (run VARCHAR, method VARCHAR, biomarker VARCHAR, query VARCHAR);

-- The last number that a subject was given, in any run, so that none is given twice. It starts far above the numbers in
-- files that had no counter, and above the usual identifiers, which a run that keeps them stores as its subjects.
CREATE TABLE IF NOT EXISTS tc_stored_counter AS SELECT 2000000000::BIGINT AS last_subject;

-- Always empty. Each run's rows are in a table of this shape, tc_stored_rows_<run_id>, plus the columns that it keeps.
-- A zone is stored as 0, 1 or 2, and a direction as whether the marker falls. A subject is a running number.
CREATE TABLE IF NOT EXISTS tc_stored_rows (
    run_id INTEGER, group_id BIGINT, row_index BIGINT, subject VARCHAR, is_test BOOLEAN, value DOUBLE, outcome TINYINT,
    p_disease DOUBLE, adjusted_risk DOUBLE, falls BOOLEAN, c_L DOUBLE, c_H DOUBLE, zone_code TINYINT,
    sampling_weight DOUBLE, outcome_chance DOUBLE
);
ALTER TABLE tc_stored_rows ADD COLUMN IF NOT EXISTS reflex BOOLEAN;
ALTER TABLE tc_stored_rows ADD COLUMN IF NOT EXISTS second_value DOUBLE;
