-- How often does a person's zone change from one classified visit to the next, and to what?
-- The run must name the subject and keep the date, here as to_duckdb(..., subject="id", keep="collected").
-- To follow people across runs, keep their identifier too, and take run out of PARTITION BY.
WITH visits AS (
    SELECT run, biomarker, method, zone AS to_zone,
           lag(zone) OVER (PARTITION BY run, biomarker, method, subject ORDER BY collected, row_index) AS from_zone
    FROM tc_subjects
    WHERE zone IS NOT NULL AND subject IS NOT NULL AND collected IS NOT NULL
)
SELECT run, biomarker, method, from_zone, to_zone, count(*) AS n
FROM visits
WHERE from_zone IS NOT NULL
GROUP BY ALL
ORDER BY ALL;
