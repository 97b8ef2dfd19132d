//! Reads the files that ranks write under `ALLHANDS_RECORD`, and makes a report or a timeline.
//!
//! The files are streamed, never loaded. They may be cut short, come from hosts whose clocks
//! disagree, and belong to many groups.

use std::io::{self, Write};
use std::path::Path;

use super::Report;
use super::journal::{EXTENSION, MAGIC};
use reader::Track;

mod clocks;
mod groups;
mod reader;
mod summary;
#[cfg(test)]
mod tests;
mod timeline;

/// The straggler report of the job that recorded its calls in `folder`.
///
/// It counts the calls that every rank of their group recorded. A process keeps the rank that it
/// had first, through splits and regroupings, and newcomers get the next unused numbers.
///
/// # Errors
/// If the folder or a file in it cannot be read, or a file is of another format.
pub fn report(folder: &Path) -> io::Result<Report> {
    summary::report(&groups::in_order(tracks(folder)?))
}

/// The same, from what the ranks' files would hold.
pub(crate) fn report_of<'a>(files: impl Iterator<Item = &'a Vec<u8>>) -> io::Result<Report> {
    let tracks = files.filter_map(|bytes| Track::of_bytes(bytes).transpose());
    summary::report(&groups::in_order(tracks.collect::<io::Result<_>>()?))
}

/// Writes one timeline of the calls recorded in `folder`, in the Chrome trace format.
///
/// # Errors
/// As [`report`], and if `out` cannot be written.
pub fn trace(folder: &Path, out: impl Write) -> io::Result<()> {
    timeline::write(&groups::in_order(tracks(folder)?), out)
}

/// Makes a report and a timeline from arbitrary bytes, which must not cause a panic. Each
/// occurrence of the format's first line starts another rank's file.
pub fn fuzz(bytes: &[u8]) {
    let bytes = [MAGIC, bytes].concat();
    let starts = (0..bytes.len()).filter(|start| bytes[*start..].starts_with(MAGIC));
    let bounds = Vec::from_iter(starts.chain([bytes.len()]));
    let files = bounds.windows(2).map(|file| Track::of_bytes(&bytes[file[0]..file[1]]));
    let groups = groups::in_order(files.flatten().flatten().collect());
    let report = summary::report(&groups).expect("memory can be read");
    write!(io::sink(), "{report}").expect("a sink can be written");
    timeline::write(&groups, io::sink()).expect("a sink can be written");
}

fn tracks(folder: &Path) -> io::Result<Vec<Track>> {
    let mut tracks = Vec::new();
    for entry in folder.read_dir().map_err(|error| unreadable(folder, error))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == EXTENSION) {
            tracks.extend(Track::of_file(&path).map_err(|error| unreadable(&path, error))?);
        }
    }
    Ok(tracks)
}

fn unreadable(path: &Path, error: io::Error) -> io::Error {
    let text = format!("cannot read the calls recorded in {}: {error}", path.display());
    io::Error::new(error.kind(), text)
}
