//! Prints the figures, as a table that grows row by row or as JSON.

use super::{Options, Type, collective::Collective};
use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use std::io::{self, Write};

#[derive(Serialize)]
pub struct Row {
    pub collective: Collective,
    pub bytes: usize,
    pub count: usize,
    pub time_us: f64,
    pub algbw_gb_s: f64,
    pub busbw_gb_s: f64,
    /// Elements, on all ranks together, that were not what they should be.
    pub wrong: u64,
    /// The transport and algorithm.
    pub method: String,
}

#[derive(Serialize)]
pub struct Report {
    ranks: usize,
    #[serde(rename = "type")]
    element: Type,
    op: String,
    results: Vec<Row>,
    #[serde(skip)]
    json: bool,
}

impl Report {
    pub fn new(options: &Options, ranks: usize) -> Self {
        let (element, op, json) = (options.element, options.op.to_string(), options.json);
        Self { ranks, element, op, results: Vec::new(), json }
    }

    pub fn add(&mut self, row: Row) -> io::Result<()> {
        if !self.json {
            if self.results.last().is_none_or(|last| last.collective != row.collective) {
                self.print_heading(row.collective)?;
            }
            let Row { bytes, count, time_us, algbw_gb_s, busbw_gb_s, wrong, method, .. } = &row;
            writeln!(
                io::stdout(),
                "{bytes:>12} {count:>11} {time_us:>12.2} {algbw_gb_s:>13.3} {busbw_gb_s:>13.3} \
                 {wrong:>6}  {method}"
            )?;
        }
        self.results.push(row);
        Ok(())
    }

    fn print_heading(&self, collective: Collective) -> io::Result<()> {
        let gap = if self.results.is_empty() { "" } else { "\n" };
        let op = if collective.reduces() { format!(" {}", self.op) } else { String::new() };
        let ranks =
            if self.ranks == 1 { "1 rank".to_owned() } else { format!("{} ranks", self.ranks) };
        writeln!(
            io::stdout(),
            "{gap}# {}, {}{op}, {ranks}\n\
             #      bytes       count    time (us)  algbw (GB/s)  busbw (GB/s)  wrong  method",
            name(collective),
            name(self.element),
        )
    }

    pub fn finish(self) -> Result<()> {
        if self.json {
            writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&self)?)?;
        }
        Ok(())
    }
}

/// As it is typed on the command line.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
