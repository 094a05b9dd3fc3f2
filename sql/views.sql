-- Run again after every write, with $$rows, $$methods and $$queries filled in from what the file then holds.
CREATE OR REPLACE VIEW tc_runs AS SELECT run, options, version, created_at FROM tc_stored_runs;
CREATE OR REPLACE VIEW tc_cutoffs AS SELECT * FROM tc_stored_cutoffs;
CREATE OR REPLACE VIEW tc_confusion AS SELECT * FROM tc_stored_confusion;
CREATE OR REPLACE VIEW tc_decision_curve AS SELECT * FROM tc_stored_decision_curve;
CREATE OR REPLACE VIEW tc_intervals AS SELECT * FROM tc_stored_intervals;
CREATE OR REPLACE VIEW tc_auc AS SELECT * FROM tc_stored_auc;
CREATE OR REPLACE VIEW tc_calibration AS SELECT * FROM tc_stored_calibration;
CREATE OR REPLACE VIEW tc_verdict AS SELECT * FROM tc_stored_verdict;
CREATE OR REPLACE VIEW tc_heterogeneity AS SELECT * FROM tc_stored_heterogeneity;
CREATE OR REPLACE VIEW tc_zone_counts AS SELECT * FROM tc_stored_zone_counts;
CREATE OR REPLACE VIEW tc_monitor AS SELECT * FROM tc_stored_monitor;
CREATE OR REPLACE VIEW tc_queries AS SELECT * FROM tc_stored_queries;

CREATE OR REPLACE VIEW tc_performance AS
SELECT
    run, biomarker, group_label, group_keys, split, method,
    rule_out_sensitivity, rule_in_specificity, pct_indeterminate, pct_reflex, cases, controls, c_L, c_H, n, n_excluded,
    sensitivity, specificity, ppv, npv, accuracy, apparent, flags
FROM tc_stored_performance;

CREATE OR REPLACE VIEW tc_comparison AS
SELECT * FROM (SELECT * EXCLUDE (n_excluded, apparent, pct_reflex, cases, controls) FROM tc_stored_performance)
PIVOT (
    first(rule_out_sensitivity) AS rule_out_sensitivity, first(rule_in_specificity) AS rule_in_specificity,
    first(pct_indeterminate) AS pct_indeterminate, first(c_L) AS c_L, first(c_H) AS c_H, first(n) AS n,
    first(sensitivity) AS sensitivity, first(specificity) AS specificity,
    first(ppv) AS ppv, first(npv) AS npv, first(accuracy) AS accuracy,
    first(flags) AS flags
    FOR method IN ($methods)
);

CREATE OR REPLACE VIEW tc_subjects AS
SELECT
    g.run, g.biomarker, g.group_label, g.group_keys,
    CASE r.is_test WHEN true THEN 'test' WHEN false THEN 'train' END AS split,
    g.method,
    CASE r.falls WHEN true THEN 'lower' WHEN false THEN 'higher' END AS direction,
    g.closed,
    CASE r.zone_code WHEN 0 THEN 'Negative' WHEN 1 THEN 'Indeterminate' WHEN 2 THEN 'Positive' END AS zone,
    r.* EXCLUDE (run_id, group_id, is_test, falls, zone_code)
FROM ($rows) AS r
JOIN tc_stored_runs AS runs ON runs.run_id = r.run_id
JOIN tc_stored_groups AS g ON g.run = runs.run AND g.group_id = r.group_id;

CREATE OR REPLACE VIEW tc_gray_zone AS SELECT * FROM tc_subjects WHERE zone = 'Indeterminate';

-- query() takes only a constant, so $$queries is a CASE that repeats the texts of tc_queries. Since they stay text, a
-- client that cannot parse them can still open the file.
CREATE OR REPLACE MACRO tc_classify(samples, run := 'default', method := NULL, biomarker := NULL) AS TABLE
FROM query(
    'WITH tc_samples AS (FROM query_table(''' || replace(samples, '''', '''''') || ''')) FROM (' || $queries || chr(10) || ')'
);
