//! Markdown, printed a row at a time so that a long run shows its progress.

use std::fmt::Display;

/// Starts a section, with a paragraph on what it measures.
pub fn section(title: &str, about: impl Display) {
    println!("\n## {title}\n\n{about}");
}

/// Starts a table of a label and `figures`.
pub fn header(label: &str, figures: &[&str]) {
    println!("\n| {label} | {} |", figures.join(" | "));
    println!("|---|{}", "--:|".repeat(figures.len()));
}

/// Adds a row to the table.
pub fn row(label: impl Display, figures: &[f64]) {
    let figures: Vec<_> = figures.iter().copied().map(figure).collect();
    println!("| {label} | {} |", figures.join(" | "));
}

/// About three significant digits. What was not measured is a dash.
pub fn figure(value: f64) -> String {
    let decimals = match value {
        _ if value.is_nan() => return "-".to_owned(),
        _ if value >= 100.0 || value.fract() == 0.0 => 0,
        _ if value >= 10.0 => 1,
        _ if value >= 1.0 => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

/// Figures beside what is required of them, kept until the tables that they come from are done.
#[derive(Debug, Default)]
pub struct Targets(Vec<String>);

impl Targets {
    /// Requires `measured <= limit`.
    pub fn at_most(&mut self, what: impl Display, measured: f64, limit: f64) {
        self.add(what, measured, ("at most", limit), measured <= limit);
    }

    /// Requires `measured < limit`.
    pub fn under(&mut self, what: impl Display, measured: f64, limit: f64) {
        self.add(what, measured, ("under", limit), measured < limit);
    }

    /// Requires `measured >= limit`.
    pub fn at_least(&mut self, what: impl Display, measured: f64, limit: f64) {
        self.add(what, measured, ("at least", limit), measured >= limit);
    }

    fn add(&mut self, what: impl Display, measured: f64, (bound, limit): (&str, f64), met: bool) {
        let measured = figure(measured);
        let limit = figure(limit);
        let verdict = if met { "met" } else { "MISSED" };
        self.0.push(format!(
            "| {what} | {measured} | {bound} {limit} | {verdict} |"
        ));
    }

    /// Prints them as a table, if there are any.
    pub fn print(self) {
        if !self.0.is_empty() {
            header("Target", &["Measured", "Required", "Verdict"]);
            println!("{}", self.0.join("\n"));
        }
    }
}
