-- At which sites is the lower limit of rule-out sensitivity under 0.90?
SELECT run, biomarker, group_label, method, estimate, lower
FROM tc_intervals
WHERE metric = 'rule_out_sensitivity' AND lower < 0.90
ORDER BY lower;
