//! Lists for each column type its edge values with their JSON, and a generator of random values.

use fastrand::Rng;

use crate::support::Release;

pub struct TypeSample {
    pub declared: String,
    /// SQL, and the JSON that it must give.
    pub edges: Vec<(String, String)>,
    pub random: Box<dyn Fn(&mut Rng) -> String>,
    /// Gives the same text for `{}` in the source and in a target that has its value.
    pub compared: &'static str,
    pub can_be_key: bool,
}

const NUMBER: &str = "{} + 0";
const BYTES: &str = "HEX({})";
const TEXT: &str = "HEX(CONVERT({} USING utf8mb4))";
const AS_IT_IS: &str = "{}";

fn sample(
    (declared, compared): (&str, &'static str),
    edges: &[(&str, &str)],
    random: impl Fn(&mut Rng) -> String + 'static,
) -> TypeSample {
    let no_key = ["TEXT", "BLOB", "JSON", "GEOMETRY", "POINT", "VECTOR"];
    TypeSample {
        declared: declared.into(),
        edges: edges.iter().map(|(sql, json)| (sql.to_string(), json.to_string())).collect(),
        random: Box::new(random),
        compared,
        can_be_key: !no_key.iter().any(|word| declared.contains(word)),
    }
}

pub fn all(release: Release) -> Vec<TypeSample> {
    // YEAR and geometry come first, as they shift lists in a table map that later columns use.
    let groups = [dates_and_times(), of_release(release), numbers(), strings()];
    groups.into_iter().flatten().collect()
}

fn numbers() -> Vec<TypeSample> {
    let mut all = Vec::new();
    let integers =
        [("TINYINT", 8), ("SMALLINT", 16), ("MEDIUMINT", 24), ("INT", 32), ("BIGINT", 64)];
    let mut whole = |declared: String, least: i128, most: i128| {
        let edges =
            [least, most, 0, (-5).max(least), 4_000_000_000.min(most)].map(|n| n.to_string());
        let edges: Vec<_> = edges.iter().map(|edge| (&**edge, &**edge)).collect();
        all.push(sample((&declared, NUMBER), &edges, move |rng| {
            rng.i128(least..=most).to_string()
        }));
    };
    for (name, bits) in integers {
        whole(name.into(), -1 << (bits - 1), (1 << (bits - 1)) - 1);
        whole(format!("{name} UNSIGNED"), 0, (1 << bits) - 1);
    }
    whole("INT(12) ZEROFILL".into(), 0, u32::MAX.into());
    for bits in [1, 7, 8, 9, 33, 64] {
        whole(format!("BIT({bits})"), 0, (1 << bits) - 1);
    }
    for (precision, scale) in [(1, 0), (6, 2), (9, 9), (18, 9), (19, 10), (65, 0), (65, 30)] {
        let format_decimal = move |digits: &str| {
            let (whole, fraction) = digits.split_at(precision - scale);
            let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty());
            format!("{}.{fraction}", whole.unwrap_or("0")).trim_end_matches('.').to_owned()
        };
        let (most, zero) =
            (format_decimal(&"9".repeat(precision)), format_decimal(&"0".repeat(precision)));
        let (least, tiny) =
            (format!("-{most}"), format!("-{}", format_decimal(&format!("{:0precision$}", 1))));
        let edges = [&most, &least, &zero, &tiny].map(|edge| (&**edge, &**edge));
        all.push(sample((&format!("DECIMAL({precision},{scale})"), NUMBER), &edges, move |rng| {
            let digits: String = (0..rng.usize(1..=precision)).map(|_| rng.digit(10)).collect();
            format!(
                "{}{}",
                ["", "-"][rng.usize(..2)],
                format_decimal(&format!("{digits:0>precision$}"))
            )
        }));
    }
    let floats = [
        ("0.1", "0.1"),
        ("16777217", "16777216"),
        ("-3.4028234e38", "-3.4028235e38"),
        ("1e-45", "1e-45"),
    ];
    let doubles = [
        ("0.1e0 + 0.2e0", "0.30000000000000004"),
        ("1.7976931348623157e308", "1.7976931348623157e308"),
        ("5e-324", "5e-324"),
    ];
    all.extend([
        sample(("DECIMAL(8,2) ZEROFILL", NUMBER), &[(".5", "0.50")], |rng| rng.u16(..).to_string()),
        sample(("FLOAT", "{} + 0e0"), &floats, |rng| {
            format!("{:e}", f64::from(f32::from_bits(rng.u32(..0x7f80_0000))))
        }),
        sample(("DOUBLE", "{} + 0e0"), &doubles, double),
        sample(("FLOAT(7,2)", "FLOOR({} * 1e9)"), &[("1.005e2", "100.5")], |rng| {
            format!("{:.2}", rng.f32() * 999.0)
        }),
    ]);
    all
}

fn dates_and_times() -> Vec<TypeSample> {
    let years = [("0", "0"), ("1901", "1901"), ("2155", "2155")];
    let dates = ["0000-00-00", "2031-00-00", "2031-02-31", "0001-01-01", "9999-12-31"];
    let mut all = vec![
        sample(("YEAR", NUMBER), &years, |rng| rng.u16(1901..=2155).to_string()),
        quoted("DATE", &dates, "", |rng| day(rng, 1..9999)),
    ];
    for digits in 0..=6 {
        let fraction =
            move |all: &str| format!(".{}", &all[..digits]).trim_end_matches(['0', '.']).to_owned();
        let (half, most, least) = (fraction("500000"), fraction("999999"), fraction("111111"));
        let clock = move |rng: &mut Rng, hours: u32| {
            let fraction = fraction(&format!("{:06}", rng.u32(..1_000_000)));
            format!("{:02}:{:02}:{:02}{fraction}", rng.u32(..hours), rng.u8(..60), rng.u8(..60))
        };
        let times = [
            "-700:00:00".into(),
            "838:59:59".into(),
            "-838:59:59".into(),
            "00:00:00".into(),
            format!("-00:00:01{half}"),
            format!("-12:59:59{most}"),
            format!("-00:00:0{}{least}", u8::from(digits == 0)),
        ];
        let datetimes = [
            "0000-00-00T00:00:00".into(),
            "2031-00-00T01:02:03".into(),
            format!("9999-12-31T23:59:59{most}"),
        ];
        let timestamps = [
            "0000-00-00T00:00:00".into(),
            "1970-01-01T00:00:01".into(),
            format!("2038-01-19T03:14:07{most}"),
        ];
        all.extend([
            quoted(&format!("TIME({digits})"), &times, "", move |rng| {
                format!("{}{}", ["", "-"][rng.usize(..2)], clock(rng, 838))
            }),
            quoted(&format!("DATETIME({digits})"), &datetimes, "", move |rng| {
                format!("{} {}", day(rng, 1..9999), clock(rng, 24))
            }),
            quoted(&format!("TIMESTAMP({digits})"), &timestamps, "Z", move |rng| {
                format!("{} {}", day(rng, 1971..2038), clock(rng, 24))
            }),
        ]);
    }
    all
}

/// A sample of a type whose JSON is its SQL literal followed by `suffix`.
fn quoted(
    declared: &str,
    edges: &[impl AsRef<str>],
    suffix: &str,
    random: impl Fn(&mut Rng) -> String + 'static,
) -> TypeSample {
    let edge = |value: &str| (format!("'{value}'"), format!("\"{value}{suffix}\""));
    let edges = edges.iter().map(|value| edge(value.as_ref())).collect();
    TypeSample {
        edges,
        ..sample((declared, AS_IT_IS), &[], move |rng| format!("'{}'", random(rng)))
    }
}

fn strings() -> Vec<TypeSample> {
    let odd = [("''", r#""""#), (r#"'\0"\\\n😀'"#, r#""\u0000\"\\\n😀""#)];
    let mut all = vec![
        sample(("CHAR(9)", TEXT), &[("' a  '", r#"" a""#), odd[0], odd[1]], |rng| text(rng, 9)),
        sample(("CHAR(255)", TEXT), &odd, |rng| text(rng, 255)),
        sample(("CHAR(9) CHARSET utf16", TEXT), &[("'† '", r#""†""#)], |rng| text(rng, 9)),
        sample(("CHAR(9) CHARSET utf32", TEXT), &[("'† '", r#""†""#)], |rng| text(rng, 9)),
        sample(("VARCHAR(63)", TEXT), &[("'a  '", r#""a  ""#), odd[0]], |rng| text(rng, 63)),
        sample(("VARCHAR(64)", TEXT), &odd, |rng| text(rng, 64)),
        sample(("VARCHAR(9) CHARSET gbk", TEXT), &[("'北京'", r#""北京""#)], word),
        sample(("VARCHAR(9) CHARSET latin1", TEXT), &[("x'80E981'", "\"€é\u{81}\"")], word),
        sample(
            ("BINARY(4)", BYTES),
            &[
                ("x'7A010000'", r#""egEAAA==""#),
                ("''", r#""AAAAAA==""#),
                ("'a   '", r#""YSAgIA==""#),
            ],
            |rng| bytes(rng, 4),
        ),
        sample(("VARBINARY(300)", BYTES), &[("x'FF00'", r#""/wA=""#), odd[0]], |rng| {
            bytes(rng, 300)
        }),
        sample(
            ("ENUM('s','m','l','a,\\\\b','')", TEXT),
            &[("'m'", r#""m""#), ("4", r#""a,\\b""#), odd[0]],
            |rng| rng.u8(1..=5).to_string(),
        ),
        sample(("ENUM('上海','北京') CHARSET gbk", TEXT), &[("2", r#""北京""#)], |rng| {
            rng.u8(1..=2).to_string()
        }),
        sample(("SET('r','w','x')", TEXT), &[("'x,r'", r#""r,x""#), odd[0]], |rng| {
            rng.u8(..8).to_string()
        }),
    ];
    let labels = |count| (1..=count).rev().map(|n| format!("'l{n}'")).collect::<Vec<_>>().join(",");
    all.extend([
        sample((&format!("ENUM({})", labels(300)), TEXT), &[("300", r#""l1""#)], |rng| {
            rng.u16(1..=300).to_string()
        }),
        sample((&format!("SET({})", labels(64)), TEXT), &[("'l1,l64'", r#""l64,l1""#)], |rng| {
            rng.u64(..).to_string()
        }),
    ]);
    for size in ["TINY", "", "MEDIUM", "LONG"] {
        all.push(sample((&format!("{size}TEXT"), TEXT), &odd, |rng| text(rng, 60)));
        all.push(sample((&format!("{size}BLOB"), BYTES), &[odd[0]], |rng| bytes(rng, 255)));
    }
    all
}

fn of_release(release: Release) -> Vec<TypeSample> {
    let origin = [("POINT(0, 0)", r#""AAAAAAEBAAAAAAAAAAAAAAAAAAAAAAAAAA==""#)];
    let point = |rng: &mut Rng| format!("POINT({}, {})", rng.f64(), rng.f64());
    let mut all = vec![
        sample(("POINT", BYTES), &origin, point),
        sample(("GEOMETRY", BYTES), &origin, move |rng| {
            format!("LINESTRING({}, {})", point(rng), point(rng))
        }),
    ];
    if release == Release::Mysql9 {
        let edges = [("STRING_TO_VECTOR('[1]')", r#""AACAPw==""#)];
        all.push(sample(("VECTOR(3)", BYTES), &edges, |rng| {
            format!("STRING_TO_VECTOR('[{}, 2]')", rng.f32())
        }));
    }
    if release.is_mariadb() {
        let uuids =
            ["123e4567-e89b-12d3-a456-426655440000", "00000000-0000-0000-0000-000000000000"];
        all.extend([
            sample(
                ("JSON", TEXT),
                &[("'{\"b\":1.50, \"a\":null}'", r#""{\"b\":1.50, \"a\":null}""#)],
                |rng| rng.u8(..).to_string(),
            ),
            quoted("UUID", &uuids, "", |rng| {
                uuid::Builder::from_random_bytes(rng.u128(..).to_le_bytes()).into_uuid().to_string()
            }),
            quoted("INET4", &["10.0.0.0", "0.0.0.0"], "", |rng| {
                std::net::Ipv4Addr::from(rng.u32(..)).to_string()
            }),
            quoted("INET6", &["::", "2001:db8::", "::ffff:1.2.3.4"], "", |rng| {
                std::net::Ipv6Addr::from(rng.u128(..)).to_string()
            }),
        ]);
    } else {
        let edges = [
            ("'null'", r#""null""#),
            (r#"'{"bb":[1,2.5],"c":"é"}'"#, r#""{\"c\": \"é\", \"bb\": [1, 2.5]}""#),
            ("'2.0'", if release.is_57() { r#""2""# } else { r#""2.0""# }),
        ];
        // MySQL 5.7 leaves one control character unescaped.
        let compared = r"HEX(REPLACE(CONVERT({} USING utf8mb4), x'1F', '\\u001f'))";
        all.push(sample(("JSON", compared), &edges, |rng| document(rng, 3)));
    }
    all
}

/// SQL for JSON that has only values of JSON's own types.
pub fn document(rng: &mut Rng, depth: u32) -> String {
    let list = |rng: &mut Rng, has_keys: bool| {
        let item = |rng: &mut Rng| match has_keys {
            true => format!("{}, {}", text(rng, 4), document(rng, depth - 1)),
            false => document(rng, depth - 1),
        };
        (0..rng.usize(..5)).map(|_| item(rng)).collect::<Vec<_>>().join(", ")
    };
    match rng.u8(if depth == 0 { 2 } else { 0 }..if depth > 1 { 4 } else { 8 }) {
        0 => format!("JSON_OBJECT({})", list(rng, true)),
        1 => format!("JSON_ARRAY({})", list(rng, false)),
        2 => format!("CAST({} AS JSON)", rng.i64(..) >> rng.u8(..64)),
        3 => format!("JSON_EXTRACT(JSON_ARRAY({}), '$[0]')", text(rng, 150)),
        4 => format!("CAST({} AS JSON)", rng.u64(..) >> rng.u8(..64)),
        5 => format!("CAST({} AS JSON)", double(rng)),
        6 => format!("CAST({}e{} AS JSON)", rng.i32(..) >> rng.u8(..32), rng.i8(-25..20)),
        _ => format!("CAST('{}' AS JSON)", ["null", "true", "false"][rng.usize(..3)]),
    }
}

fn double(rng: &mut Rng) -> String {
    format!("{:e}", f64::from_bits(rng.u64(..0x7ff << 52) | rng.u64(..2) << 63))
}

fn day(rng: &mut Rng, years: std::ops::Range<u32>) -> String {
    format!("{:04}-{:02}-{:02}", rng.u32(years), rng.u8(1..=12), rng.u8(1..=28))
}

fn word(rng: &mut Rng) -> String {
    format!("'{}'", (0..rng.usize(..9)).map(|_| rng.alphanumeric()).collect::<String>())
}

fn text(rng: &mut Rng, most: usize) -> String {
    let character = |rng: &mut Rng| {
        let last = ['\u{7f}', '\u{7f}', '\u{ffff}', char::MAX][rng.usize(..4)];
        rng.char(..=last)
    };
    let text: String = (0..rng.usize(..=most)).map(|_| character(rng)).collect();
    format!("_utf8mb4 x'{}'", hex::encode(text))
}

fn bytes(rng: &mut Rng, most: usize) -> String {
    let byte = |rng: &mut Rng| [0, b' ', rng.u8(..), rng.u8(..)][rng.usize(..4)];
    format!("x'{}'", hex::encode((0..rng.usize(..=most)).map(|_| byte(rng)).collect::<Vec<_>>()))
}
