-- How many people without a known outcome does each site have to send for a confirmatory test?
SELECT run, biomarker, method, group_label, count(*) AS referrals
FROM tc_gray_zone
WHERE outcome IS NULL
GROUP BY ALL
ORDER BY ALL;
