-- Apply the stored cutoffs to new laboratory values.
SELECT c.run, c.biomarker, c.group_label, c.method, new.value,
       tc_zone(new.value, c.c_L, c.c_H, direction := c.direction) AS zone
FROM (VALUES (0.08), (0.25), (0.9)) AS new (value)
CROSS JOIN tc_cutoffs AS c
WHERE c.biomarker = 'ptau217'
ORDER BY ALL;
