//! Draws the wait of each fetch along the log: two bar charts on one scale, as SVG.
//!
//! It has no background, and its colours are mid-tones that show on light and dark pages alike.

use crate::support::readers::{Reader, Waits};
use crate::support::report::figure;

/// Enough borders to show the pattern, with bars still wide enough to tell apart.
const SEGMENTS: usize = 8;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 340.0;
const LEFT: f64 = 60.0;
const RIGHT: f64 = WIDTH - 20.0;
const PANEL_HEIGHT: f64 = 110.0;

/// The scale ends at a multiple of this many milliseconds.
const SCALE_STEP: f64 = 50.0;

/// A fetch that did not wait is still drawn.
const LEAST_BAR: f64 = 1.0;

const INK: &str = "#7d8590";
const ORANGE: &str = "#d9650f";
const BLUE: &str = "#2f81f7";

/// The picture of two runs' waits in ms, from their first border on.
pub fn draw(reader: Reader, within: &[f64], across: &[f64]) -> String {
    let first = Waits::PER_SEGMENT;
    let end = within.len().min(across.len()).min(first * (SEGMENTS + 1));
    let within = &within[first..end];
    let across = &across[first..end];
    let longest = within
        .iter()
        .chain(across)
        .copied()
        .fold(SCALE_STEP, f64::max);
    let mut chart = Chart {
        step: (RIGHT - LEFT) / within.len() as f64,
        scale: (longest / SCALE_STEP).ceil() * SCALE_STEP,
        elements: Vec::new(),
    };
    let upper = 140.0;
    let lower = 295.0;
    chart.panel(upper, "Prefetch within each segment", ORANGE, within);
    chart.panel(lower, "Prefetch across segment borders", BLUE, across);
    for fetch in (first..=end).step_by(Waits::PER_SEGMENT) {
        let x = LEFT + (fetch - first) as f64 * chart.step;
        chart.label(x, lower + 16.0, "middle", &fetch.to_string());
    }
    let who = match reader {
        Reader::Whole => "a streaming reader",
        Reader::Kafka => "a Kafka-like reader",
        Reader::Pages | Reader::HostPages => "a reader by offset",
    };
    let caption = format!(
        "Wait for each 1 MiB fetch of {who}, by MiB along the log. Each number marks a border. \
         Modelled S3."
    );
    chart.label((LEFT + RIGHT) / 2.0, HEIGHT - 8.0, "middle", &caption);
    let elements = chart.elements.join("\n");
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" height="{HEIGHT}" role="img" font-family="system-ui, sans-serif" font-size="12" fill="{INK}">
<title>{caption}</title>
{elements}
</svg>
"#
    )
}

struct Chart {
    /// The width that each fetch gets.
    step: f64,
    /// The wait that fills a panel's height.
    scale: f64,
    elements: Vec<String>,
}

impl Chart {
    fn panel(&mut self, floor: f64, title: &str, colour: &str, waits: &[f64]) {
        let y = floor - PANEL_HEIGHT - 12.0;
        self.elements.push(format!(
            r#"<text x="{LEFT}" y="{y}" fill="{colour}" font-size="14" font-weight="600">{title}</text>"#
        ));
        for share in [0.0, 0.5, 1.0] {
            let y = floor - share * PANEL_HEIGHT;
            self.elements.push(format!(
                r#"<path d="M{LEFT} {y}H{RIGHT}" stroke="{INK}" stroke-opacity="0.3"/>"#
            ));
            let wait = format!("{} ms", figure(share * self.scale));
            self.label(LEFT - 8.0, y + 4.0, "end", &wait);
        }
        let bar = |(number, wait): (usize, &f64)| {
            let x = LEFT + (number as f64 + 0.5) * self.step;
            let height = (wait / self.scale * PANEL_HEIGHT).max(LEAST_BAR);
            format!("M{x:.1} {floor}v-{height:.1}")
        };
        let bars: Vec<_> = waits.iter().enumerate().map(bar).collect();
        let bars = bars.concat();
        let width = self.step * 0.75;
        self.elements.push(format!(
            r#"<path d="{bars}" stroke="{colour}" stroke-width="{width:.1}"/>"#
        ));
    }

    fn label(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        self.elements.push(format!(
            r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#
        ));
    }
}
