//! Reads a CSV file of numbers, as spreadsheets, pandas and R save it.

use anyhow::{Context, Result, ensure};

/// One line of the file.
#[derive(Debug, PartialEq)]
pub struct Row {
    pub values: Vec<f64>,
    /// The last cell, if it was asked for as text.
    pub label: Option<String>,
}

/// Reads cells that are separated by commas, semicolons, tabs or bars. A title and a header with
/// no numbers in them are passed over, and so are the first `skip` lines.
pub fn read(file: &[u8], skip: Option<usize>, labelled: bool) -> Result<Vec<Row>> {
    let text = encoding_rs::UTF_8.decode(file).0.replace("\r\n", "\n").replace('\r', "\n");
    let is_data = |line: &&str| line.trim_start_matches([' ', '"']).starts_with(starts_number);
    let last = text.lines().rfind(is_data).unwrap_or(&text);
    let delimiter = b"\t;|".iter().find(|&&byte| last.contains(char::from(byte))).unwrap_or(&b',');
    let mut format = csv::ReaderBuilder::new();
    format.delimiter(*delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);

    let mut rows: Vec<Row> = Vec::new();
    let mut unnamed_first_column = false;
    for record in format.from_reader(text.as_bytes()).records() {
        let record = record?;
        // The reader's own count starts at any blank lines before the record.
        let position = record.position().context("a row has no position")?;
        let blanks = text[position.byte() as usize..].bytes().take_while(|&byte| byte == b'\n');
        let line = position.line() as usize + blanks.count();
        let mut cells: Vec<&str> = record.iter().map(|cell| cell.trim_matches('"')).collect();
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        if cells.is_empty() || line <= skip.unwrap_or(0) {
            continue;
        }
        if rows.is_empty() && !cells.iter().any(|cell| cell.starts_with(starts_number)) {
            unnamed_first_column = cells[0].is_empty();
            continue;
        }
        // pandas and R write row numbers under an empty heading.
        let cells = &cells[usize::from(unnamed_first_column)..];
        let row = parse(cells, labelled, rows.first()).with_context(|| format!("line {line}"))?;
        let counts_up =
            cells.len() > 2 && (0..).zip(cells).all(|(n, cell)| cell.parse() == Ok::<u32, _>(n));
        ensure!(
            !(rows.is_empty() && skip.is_none() && counts_up),
            "line {line} counts 0, 1, 2: pass --skip {line} if it is a header, or else --skip 0"
        );
        rows.push(row);
    }
    ensure!(!rows.is_empty(), "it has no rows of numbers");
    Ok(rows)
}

fn starts_number(first: char) -> bool {
    first.is_ascii_digit() || "+-.".contains(first)
}

fn parse(cells: &[&str], labelled: bool, first: Option<&Row>) -> Result<Row> {
    let found = cells.len();
    let wanted = first.map_or(found, |first| first.values.len() + usize::from(labelled));
    ensure!(found == wanted, "it has {found} values, but the first row has {wanted}");
    let hint = if first.is_none() { ", or pass over a title with --skip" } else { "" };
    ensure!(found > usize::from(labelled), "it needs a number before its label{hint}");
    let number = |cell: &&str| {
        let value = cell.parse().ok().filter(|value: &f64| value.is_finite());
        value.with_context(|| format!("{cell:?} is not a number: write it like -1234.5{hint}"))
    };
    let (numbers, label) = cells.split_at(found - usize::from(labelled));
    let values = numbers.iter().map(number).collect::<Result<_>>()?;
    Ok(Row { values, label: label.first().map(|&label| label.to_owned()) })
}
