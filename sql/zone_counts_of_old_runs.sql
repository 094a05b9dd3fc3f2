-- Formats 1 and 2 stored no zone counts, so they are counted from the rows, without intervals.
INSERT INTO tc_stored_zone_counts BY NAME
WITH counted AS (
    SELECT run, biomarker, group_label, group_keys, method, zones.zone,
           count(*) FILTER (s.zone = zones.zone) AS n,
           sum(coalesce(sampling_weight, 1)) FILTER (s.zone = zones.zone) AS in_zone,
           sum(coalesce(sampling_weight, 1)) FILTER (s.zone IS NOT NULL) AS classified
    FROM tc_subjects AS s, (VALUES ('Negative'), ('Indeterminate'), ('Positive')) AS zones (zone)
    GROUP BY ALL
)
SELECT * EXCLUDE (in_zone, classified), coalesce(in_zone, 0) / nullif(classified, 0) AS share FROM counted;
