-- What does each method's gray zone cost, and what does it buy?
SELECT
    run, biomarker, group_label,
    percentile_pct_indeterminate, percentile_accuracy,
    sensspec_pct_indeterminate, sensspec_accuracy
FROM tc_comparison
ORDER BY ALL;
