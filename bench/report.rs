//! Reports the ratios to the peers, as lines of text and as a chart.

use std::fmt::Write;

use anyhow::Result;

const ROW_HEIGHT: usize = 26;
/// The x coordinate of a ratio of 1, and the width of each power of ten.
const ORIGIN: f64 = 400.0;
const DECADE: f64 = 130.0;

pub struct Report {
    /// False in a trial, which only shows that the benchmarks of `cdc-run` still run.
    pub has_peers: bool,
    bars: Vec<Bar>,
}

struct Bar {
    name: &'static str,
    ratio: f64,
    goal: f64,
}

impl Report {
    pub fn new(has_peers: bool) -> Self {
        Self { has_peers, bars: Vec::new() }
    }

    /// How often a run is repeated for its median.
    pub fn repeats(&self) -> usize {
        if self.has_peers { 3 } else { 1 }
    }

    /// `ratio` is above 1 where `cdc-run` does better.
    pub fn add(&mut self, name: &'static str, (ratio, goal): (f64, f64), figures: &str) {
        println!("{name}: {figures}; ratio {ratio:.2}, goal {goal}");
        self.bars.push(Bar { name, ratio, goal });
    }

    /// Draws the chart as SVG, on a logarithmic scale.
    pub fn chart(&self) -> Result<Option<String>> {
        let (x, height) =
            (|ratio: f64| ORIGIN + DECADE * ratio.log10(), self.bars.len() * ROW_HEIGHT);
        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"800\" height=\"{}\" \
             font-family=\"sans-serif\" font-size=\"13\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n",
            height + 50
        );
        for tick in [1.0, 10.0, 100.0] {
            let (x, y) = (x(tick), height + 24);
            writeln!(svg, r##"<path d="M{x} 4v{height}" stroke="#bbb"/>"##)?;
            writeln!(svg, r#"<text x="{x}" y="{y}" text-anchor="middle">{tick}×</text>"#)?;
        }
        for (index, Bar { name, ratio, goal }) in self.bars.iter().enumerate() {
            let (y, end) = (index * ROW_HEIGHT + 18, x(*ratio));
            let (colour, label) = (
                if ratio >= goal { "#2a7ab0" } else { "#d98324" },
                end.max(x(*goal)).max(ORIGIN) + 8.0,
            );
            writeln!(svg, r#"<text x="8" y="{}">{name}</text>"#, y + 4)?;
            writeln!(
                svg,
                r#"<path d="M{ORIGIN} {y}H{end:.0}" stroke="{colour}" stroke-width="16"/>"#
            )?;
            writeln!(
                svg,
                r#"<path d="M{:.0} {}v22" stroke="black" stroke-width="2"/>"#,
                x(*goal),
                y - 11
            )?;
            writeln!(svg, r#"<text x="{label:.0}" y="{}">{ratio:.1}×</text>"#, y + 4)?;
        }
        let caption = "How many times better than the peer. A black mark is the goal; orange falls short of it.";
        writeln!(svg, r#"<text x="8" y="{}">{caption}</text>{}</svg>"#, height + 44, '\n')?;
        Ok((!self.bars.is_empty()).then_some(svg))
    }
}
