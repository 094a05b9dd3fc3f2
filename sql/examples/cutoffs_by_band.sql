-- Apply cutoffs that vary with eGFR. A patient without one gets the row that has no band.
SELECT c.run, c.group_label, c.method, new.value, new.egfr,
       tc_zone(new.value, c.c_L, c.c_H, direction := c.direction, closed := c.closed) AS zone
FROM (VALUES (0.35, 35), (0.35, 90), (0.35, NULL)) AS new (value, egfr)
JOIN tc_cutoffs AS c ON CASE
    WHEN new.egfr IS NULL OR c.bands IS NULL THEN coalesce(c.bands->>'egfr_from', c.bands->>'egfr_below') IS NULL
    ELSE coalesce(c.bands->>'egfr_from', c.bands->>'egfr_below') IS NOT NULL
        AND new.egfr >= coalesce((c.bands->>'egfr_from')::DOUBLE, '-inf')
        AND new.egfr < coalesce((c.bands->>'egfr_below')::DOUBLE, 'inf')
END
WHERE c.biomarker = 'ptau217' AND c.applies_to = 'biomarker'
    AND (c.bands IS NULL OR json_keys(c.bands) = ['egfr_from', 'egfr_below'])
ORDER BY ALL;
