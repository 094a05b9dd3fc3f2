-- How did each site's results fall into zones, month by month? It needs no outcome.
-- The run must have kept the date of each result, here as to_duckdb(..., keep="collected"). Rows are not weighted.
SELECT run, biomarker, method, group_label, date_trunc('month', collected::DATE)::DATE AS month,
       count(*) AS n,
       avg((zone = 'Negative')::INTEGER) AS share_negative,
       avg((zone = 'Indeterminate')::INTEGER) AS share_indeterminate,
       avg((zone = 'Positive')::INTEGER) AS share_positive
FROM tc_subjects
WHERE zone IS NOT NULL AND collected IS NOT NULL
GROUP BY ALL
ORDER BY ALL;
