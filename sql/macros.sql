-- A FLOAT or DECIMAL counts as the number that it prints as, so 0.223::FLOAT lies on the cutoff 0.223.
CREATE OR REPLACE MACRO tc_number(x) AS
CASE WHEN typeof(x) = 'DOUBLE' THEN x::DOUBLE ELSE x::VARCHAR::DOUBLE END;

-- -1 below the gray zone, 1 above it, and 0 inside it.
CREATE OR REPLACE MACRO tc_side(x, low, high, closed) AS
CASE
    WHEN closed NOT IN ('both', 'left', 'right', 'none')
        THEN error('tc_zone: closed must be both, left, right or none')
    WHEN isfinite(x) AND low <= high AND NOT isnan(high)
        THEN (x > high OR (x = high AND closed IN ('left', 'none')))::INTEGER
           - (x < low OR (x = low AND closed IN ('right', 'none')))::INTEGER
END;

CREATE OR REPLACE MACRO tc_zone(value, c_L, c_H, direction := 'higher', closed := 'both') AS
['Negative', 'Indeterminate', 'Positive'][
    2 + tc_side(tc_number(value), tc_number(c_L), tc_number(c_H), closed) * CASE
        WHEN direction NOT IN ('higher', 'lower') THEN error('tc_zone: direction must be higher or lower')
        WHEN direction = 'higher' THEN 1
        WHEN direction = 'lower' THEN -1
    END
];
