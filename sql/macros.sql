-- $$x, $$low and $$high stand for value, c_L and c_H as the doubles that they print as, so that 0.223::FLOAT lies on
-- the cutoff 0.223. They are filled in as text, because a macro in an attached file cannot call another.
CREATE OR REPLACE MACRO tc_zone(value, c_L, c_H, direction := 'higher', closed := 'both') AS
CASE
    WHEN direction NOT IN ('higher', 'lower') THEN error('tc_zone: direction must be higher or lower')
    WHEN closed NOT IN ('both', 'left', 'right', 'none', 'positive')
        THEN error('tc_zone: closed must be both, left, right, none or positive')
    WHEN isfinite($x) AND $low <= $high AND NOT isnan($high) THEN
        CASE (
            ($x > $high OR ($x = $high AND (
                closed IN ('left', 'none') OR (closed = 'positive' AND direction = 'higher')
            )))::INTEGER
            - ($x < $low OR ($x = $low AND (
                closed IN ('right', 'none') OR (closed = 'positive' AND direction = 'lower')
            )))::INTEGER
        ) * CASE direction WHEN 'higher' THEN 1 WHEN 'lower' THEN -1 END
            WHEN -1 THEN 'Negative'
            WHEN 0 THEN 'Indeterminate'
            WHEN 1 THEN 'Positive'
        END
END;
