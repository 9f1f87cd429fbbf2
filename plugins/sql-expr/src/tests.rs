//! Tests the values, types and errors of SQL expressions.

use plugin_sdk::testing::table;
use plugin_sdk::{Absent, Row, Type};

use super::*;

const ROW: &str = r#"{"N":0.1,"BIG":9007199254740993,"T":"Grüße 100%","NIL":null,"CODE":"A7   ",
    "D":"2024-03-09T14:05:00","TS":"2024-01-01T01:00:00+02:00","F":"NaN","USER":"u","SEQ#":7}"#;

fn shape() -> Shape {
    let mut shape = table(
        "T",
        &[],
        &[
            ("CODE", Type::Text),
            ("N", Type::Decimal),
            ("BIG", Type::Integer),
            ("T", Type::Text),
            ("NIL", Type::Integer),
            ("D", Type::Datetime),
            ("TS", Type::Timestamp),
            ("F", Type::Double),
            ("USER", Type::Text),
            ("SEQ#", Type::Integer),
            ("LOB", Type::Text),
        ],
    );
    shape.columns[0].padded = true;
    shape
}

fn evaluate(sql: &str) -> Result<Option<bool>> {
    let json = ROW.replace('\n', "");
    Ok(Sql::parse(sql)?.condition(&shape())?.0.eval(&Row::parse(&json)?)?.truth())
}

/// The value and its column's type, as in `1.5 Decimal 4 2`.
fn compute(sql: &str) -> Result<String> {
    let formula = Sql::parse(sql)?.formula(&shape())?;
    let Column { kind, precision, scale, length, .. } = formula.column("X");
    let sizes: String =
        [precision, scale, length].iter().flatten().map(|size| format!(" {size}")).collect();
    Ok(format!("{} {kind:?}{sizes}", formula.value(&Row::parse(&ROW.replace('\n', ""))?)?))
}

#[test]
fn a_formula_has_a_value_and_a_type() {
    for (sql, expected) in [
        ("BIG + 1", "9007199254740994 Integer"),
        ("SEQ# / 2", "3.5 Decimal"),
        ("N * 3", "0.3 Decimal"),
        ("LENGTH(T)", "10 Integer"),
        ("N > 0", "true Boolean"),
        ("F", r#""NaN" Double"#),
        ("CASE WHEN NIL > 0 THEN 'a' WHEN N > 0 THEN 'b' ELSE 'c' END", r#""b" Text"#),
        ("CASE CODE WHEN 'A7' THEN 1 ELSE 0.5 END", "1 Decimal"),
        ("CASE NIL WHEN NULL THEN 1 END", "null Integer"),
        ("CASE WHEN N < 0 THEN 1 / 0 ELSE 2 END", "2 Decimal"),
        ("CASE WHEN N > 0 THEN 1 ELSE 0 END + 1", "2 Integer"),
        ("COALESCE(NULL, NIL, N)", "0.1 Decimal"),
        ("COALESCE(D, TS)", r#""2024-03-09T14:05:00Z" Timestamp"#),
        ("COALESCE(DATE '2024-01-02', D)", r#""2024-01-02T00:00:00" Datetime"#),
        ("NULLIF(SEQ#, 7)", "null Integer"),
        ("NULLIF(SEQ#, NIL)", "7 Integer"),
        ("CAST(2.5 AS INT)", "3 Integer"),
        ("CAST(' -12 ' AS BIGINT)", "-12 Integer"),
        ("CAST(2 / 3 AS DECIMAL(4, 2))", "0.67 Decimal 4 2"),
        ("CAST(N AS number(3))", "0 Decimal 3 0"),
        ("CAST(1 / 3 AS DOUBLE)", "0.3333333333333333 Double"),
        ("CAST(BIG AS VARCHAR2(20))", r#""9007199254740993" Text 20"#),
        ("CAST(TS AS VARCHAR)", r#""2024-01-01T01:00:00+02:00" Text"#),
        ("CAST(TS AS DATE)", r#""2024-01-01" Date"#),
        ("CAST(CAST(D AS DATE) AS TEXT)", r#""2024-03-09" Text"#),
        (
            "CAST('2024-01-02 03:04:05.678' AS TIMESTAMP(1))",
            r#""2024-01-02T03:04:05.6" Datetime 1"#,
        ),
        ("CAST(D AS TIMESTAMP WITH TIME ZONE)", r#""2024-03-09T14:05:00Z" Timestamp"#),
        ("CAST('-1:02:03.5' AS TIME)", r#""-01:02:03.5" Time"#),
        ("TRY_CAST('1e30:0:0' AS TIME)", "null Time"),
        ("CAST(123456789.12 AS FLOAT)", "123456789.12 Double"),
        ("CAST('Y' AS BOOLEAN)", "true Boolean"),
        ("CAST(N > 1 AS INT)", "0 Integer"),
        ("TRY_CAST(T AS INT)", "null Integer"),
        ("CAST(NULL AS DATE)", "null Date"),
    ] {
        assert_eq!(compute(sql).unwrap_or_else(|error| format!("{error:#}")), expected, "{sql}");
    }
}

#[test]
fn a_cast_loses_nothing_but_a_fraction() {
    for (sql, message) in [
        ("CAST(T AS INT)", "is not a number"),
        ("CAST(T AS VARCHAR(3))", "too long"),
        ("CAST(99.995 AS DECIMAL(4, 2))", "does not fit DECIMAL(4, 2)"),
        ("CAST(BIG * BIG AS BIGINT)", "a whole number that fits"),
        ("CAST(1e300 AS REAL)", "too large"),
        ("CAST('2023-02-29' AS DATE)", "no day of the calendar"),
        ("CAST('12:99:00' AS TIME)", "is not a time"),
        ("CAST(D AS INT)", "a date cannot become a number"),
        ("CAST(N AS DECIMAL(2, 3))", "there is no CAST to"),
        ("CASE WHEN N > 0 THEN T ELSE N END", "expected text, found a number"),
    ] {
        let error = format!("{:#}", compute(sql).unwrap_err());
        assert!(error.contains(message), "{sql}: {error}");
    }
}

fn assert_all(expected: Option<bool>, conditions: &[&str]) {
    for sql in conditions {
        assert_eq!(
            evaluate(sql).unwrap_or_else(|error| panic!("{sql}: {error:#}")),
            expected,
            "{sql}"
        );
    }
}

#[test]
fn numbers_are_exact() {
    assert_all(
        Some(true),
        &[
            "n + 0.2 = 0.3",
            "BIG > 9007199254740992 AND BIG <> 9007199254740992.0",
            "N = .10 AND N = '0.1' AND N = 1e-1 AND -N < 0",
            "7 / 2 = 3.5 AND -7 % 2 = -1 AND MOD(seq#, 4) = 3 AND 2 + 3 * 4 = 14",
            "ROUND(2.5) = 3 AND ROUND(-1.005, 2) = -1.01 AND CEIL(N) = 1 AND FLOOR(-N) = -1",
            "N BETWEEN 0.1 AND 1 AND N NOT BETWEEN 1 AND 2 AND N IN (5, 0.100)",
            "F > BIG AND F = F",
        ],
    );
}

#[test]
fn null_follows_three_valued_logic() {
    assert_all(
        None,
        &[
            "NIL = NIL",
            "NOT NIL > 1",
            "N NOT IN (1, NULL)",
            "NIL > 1 OR N > 1",
            "NIL + 1 = 2",
            "T || NULL LIKE '%'",
        ],
    );
    assert_all(Some(false), &["NIL > 1 AND N > 1", "NIL IS NOT NULL", "(NIL > 1) IS TRUE"]);
    assert_all(
        Some(true),
        &[
            "NIL > 1 OR N < 1",
            "N IN (NULL, 0.1)",
            "COALESCE(NIL, 5) = 5",
            "NIL IS DISTINCT FROM 1",
            "NIL IS NOT DISTINCT FROM NULL",
        ],
    );
}

#[test]
fn text_functions_count_characters() {
    assert_all(
        Some(true),
        &[
            "T LIKE 'Gr__e%' AND T LIKE '%0%0%' AND T NOT LIKE 'gr%' AND T ILIKE 'gRÜ%'",
            r"T LIKE '%0\%' ESCAPE '\' AND T NOT LIKE '%1\%' ESCAPE '\' AND T NOT LIKE 'Gr'",
            "LENGTH(T) = 10 AND LOWER(T) = 'grüße 100%' AND UPPER(user) = 'U'",
            "SUBSTR(T, 3, 2) = 'üß' AND SUBSTRING(T FROM -2) = '0%' AND LEFT(T, 3) = 'Grü'",
            "RIGHT(T, 1) = '%' AND INSTR(T, 'e') = 5 AND POSITION('x' IN T) = 0",
            "TRIM('  a ') = 'a' AND TRIM(LEADING 'G' FROM T) LIKE 'r%' AND REPLACE(T, '0', '') LIKE '%1_'",
            "CONCAT(`user`, '-', \"SEQ#\") = 'u-7' AND 'it''s' || N = 'it''s0.1'",
            "CODE = 'A7' AND CODE IN ('A7 ') AND CODE NOT LIKE 'A7' AND T <> 'Grüße 100% '",
        ],
    );
}

#[test]
fn dates_compare_as_dates() {
    assert_all(
        Some(true),
        &[
            "D = '2024-03-09 14:05:00.000' AND D > '2024-03-09' AND D < DATE '2024-03-10'",
            "D BETWEEN TIMESTAMP '2024-03-09 14:05:00' AND '2024-03-09T14:05:00.1'",
            "TS < '2024-01-01' AND TS = '2023-12-31T23:00:00Z' AND TS < D",
            "YEAR(D) = 2024 AND EXTRACT(MONTH FROM D) = 3",
        ],
    );
}

#[test]
fn mistakes_are_named() {
    for (sql, message) in [
        ("BIGG > 1", "did you mean `BIG`?"),
        ("T > 5", "expected text, found a number"),
        ("D > '09/03/2024'", "is not a date"),
        ("N", "expected a condition"),
        ("UPER(T) = 'A'", "did you mean `UPPER`?"),
        ("N > 1 T", "Expected: EOF"),
        ("N IN (SELECT 1)", "is not supported"),
        ("D < CURRENT_TIMESTAMP", "is not supported"),
        ("DATE '2024-02-30' IS NULL", "no day of the calendar"),
        ("N / 0 > 1", "division by zero"),
        ("N > 1e999999999", "more than 1000 digits"),
    ] {
        let error = format!("{:#}", evaluate(sql).unwrap_err());
        assert!(error.contains(message), "{sql}: {error}");
    }
}

#[test]
fn an_absent_column_is_an_error_and_not_null() {
    assert!(evaluate("LOB IS NULL").unwrap_err().is::<Absent>());
}
