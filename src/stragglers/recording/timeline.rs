//! Writes the Chrome trace format: a process for each rank of each group, and a slice for each call.

use std::io::{self, BufWriter, Write};

use serde_json::{Value, json};

use super::clocks::{self, Clock};
use super::groups::Members;
use super::reader::{Call, Entry, Track};

pub(super) fn write(groups: &[Members], out: impl Write) -> io::Result<()> {
    let clocks = clocks::align(groups)?;
    let origin = clocks.iter().flatten().map(|clock| clock.align(0)).min().unwrap_or(0);
    let mut timeline = Timeline { out: BufWriter::new(out), origin, row: 0, cursor: origin };
    timeline.out.write_all(br#"{"displayTimeUnit":"ms","traceEvents":["#)?;
    let mut number = 0;
    for (group, clocks) in groups.iter().zip(&clocks) {
        let rows_before = timeline.row;
        for (track, clock) in group.0.iter().zip(clocks) {
            timeline.track(track, clock, number)?;
        }
        number += usize::from(timeline.row > rows_before);
    }
    timeline.out.write_all(b"\n]}\n")?;
    timeline.out.flush()
}

struct Timeline<W: Write> {
    out: BufWriter<W>,
    origin: i128,
    /// The row being written. Rows count from 1, because viewers take process 0 for the kernel.
    row: usize,
    /// The end of the row's latest slice. Viewers drop slices that overlap.
    cursor: i128,
}

impl<W: Write> Timeline<W> {
    /// Writes one row, unless the rank made no calls.
    fn track(&mut self, track: &Track, clock: &Clock, group: usize) -> io::Result<()> {
        let mut reader = track.read()?;
        let mut next_call = || loop {
            match reader.entry()? {
                Some(Entry::Spread(..) | Entry::Skipped(_) | Entry::Progress(..)) => {}
                entry => return io::Result::Ok(entry),
            }
        };
        let Some(mut entry) = next_call()? else { return Ok(()) };
        self.start_row(track, group)?;
        let rank = track.header.rank;
        loop {
            let next = next_call()?;
            match entry {
                Entry::Call(Call { start, end, facts, .. }) => {
                    let (operation, failed) = (&*facts.operation, !facts.succeeded);
                    let args = json!({
                        "rank": rank, "operation": operation, "bytes": facts.bytes, "failed": failed
                    });
                    let name = [&*facts.label, if failed { " (failed)" } else { "" }].concat();
                    self.slice(&name, clock.align(start), clock.align(end), args)?;
                }
                Entry::Unfinished { start, end } if next.is_none() => {
                    let args = json!({ "rank": rank });
                    self.slice("unfinished call", clock.align(start), clock.align(end), args)?;
                }
                _ => {}
            }
            let Some(next) = next else { return Ok(()) };
            entry = next;
        }
    }

    fn start_row(&mut self, track: &Track, group: usize) -> io::Result<()> {
        let (rank, (host, pid)) = (track.header.rank, track.process());
        let name = match group {
            0 => format!("rank {rank} ({host}, pid {pid})"),
            _ => format!("rank {rank} of group {} ({host}, pid {pid})", group + 1),
        };
        let separator = if self.row == 0 { "" } else { "," };
        (self.row, self.cursor) = (self.row + 1, self.origin);
        let row = self.row;
        let about =
            |what, args| json!({ "ph": "M", "name": what, "pid": row, "tid": row, "args": args });
        write!(self.out, "{separator}\n{}", about("process_name", json!({ "name": name })))?;
        write!(self.out, ",\n{}", about("process_sort_index", json!({ "sort_index": row })))
    }

    fn slice(&mut self, name: &str, start: i128, end: i128, args: Value) -> io::Result<()> {
        let start = start.max(self.cursor);
        self.cursor = end.max(start);
        let [ts, dur] = [start - self.origin, self.cursor - start].map(|nanos| nanos as f64 / 1e3);
        let (row, name) = (self.row, Value::from(name));
        write!(self.out, ",\n{{\"ph\":\"X\",\"name\":{name},\"pid\":{row},\"tid\":{row},")?;
        write!(self.out, "\"ts\":{ts:.3},\"dur\":{dur:.3},\"args\":{args}}}")
    }
}
