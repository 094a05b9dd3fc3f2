-- Apply the stored cutoffs to new laboratory values. Cutoffs on risk are left out, since they need the model,
-- and so are those that vary with the patient.
SELECT c.run, c.biomarker, c.group_label, c.method, new.value,
       tc_zone(new.value, c.c_L, c.c_H, direction := c.direction, closed := c.closed) AS zone
FROM (VALUES (0.08), (0.25), (0.9)) AS new (value)
CROSS JOIN tc_cutoffs AS c
WHERE c.biomarker = 'ptau217' AND c.applies_to = 'biomarker' AND c.bands IS NULL
ORDER BY ALL;
