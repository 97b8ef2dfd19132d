//! `--stragglers` and `--trace`: ranks leave their records in a folder, and node 0 reads them all.

use super::{Options, nodes::Nodes};
use allhands::{Group, internal::recording};
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use tempfile::TempDir;

/// Finds out before a long job, not after it, that the trace cannot be written.
pub fn check_destination(options: &Options) -> Result<()> {
    if let Some(path) = options.trace.as_ref().filter(|_| options.node() == 0) {
        File::options().append(true).create(true).open(path).with_context(|| unwritable(path))?;
    }
    Ok(())
}

fn unwritable(path: &Path) -> String {
    format!("cannot write the trace to {}", path.display())
}

/// Makes the folder, and tells the ranks of it.
pub fn prepare(environment: &mut Vec<(&'static str, OsString)>) -> Result<TempDir> {
    let folder =
        TempDir::with_prefix("allhands-").context("cannot make a folder for the records")?;
    environment.push(("ALLHANDS_RECORD", folder.path().into()));
    environment.push(("ALLHANDS_STRAGGLERS", "1".into()));
    Ok(folder)
}

/// Gives what there is, however the job ended.
pub async fn finish(options: &Options, folder: &Path, nodes: &mut Nodes) -> Result<()> {
    if let Some(group) = nodes.group()
        && let Err(error) = collect(group, folder).await
    {
        crate::say(format_args!("some nodes' records are missing: {error:#}"));
    }
    if options.node() != 0 {
        return Ok(());
    }
    if options.stragglers {
        let report = recording::report(folder).context("cannot report on stragglers")?;
        writeln!(io::stdout(), "{}", report.to_string().trim_end())?;
    }
    if let Some(path) = &options.trace {
        let write = || {
            let mut file = BufWriter::new(File::create(path)?);
            recording::trace(folder, &mut file)?;
            file.flush()
        };
        write().with_context(|| unwritable(path))?;
    }
    Ok(())
}

/// Copies every node's files into node 0's folder, one file a node at a time.
async fn collect(group: &mut Group, folder: &Path) -> Result<()> {
    let mut names = Vec::new();
    if group.rank() != 0 {
        for entry in fs::read_dir(folder)? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
    }
    let all: Vec<Vec<String>> = group.allgather_values(&names).await?;
    for turn in 0..all.iter().map(Vec::len).fold(0, usize::max) {
        let mine = names.get(turn).map(|name| fs::read(folder.join(name))).transpose()?;
        let files = group.gatherv(&mine.unwrap_or_default(), 0).await?;
        for (node, (names, bytes)) in all.iter().zip(files.iter()).enumerate() {
            if let Some(name) = names.get(turn).and_then(|name| Path::new(name).file_name())
                && group.rank() == 0
            {
                // Names hold process ids, which may repeat on another machine.
                fs::write(folder.join(format!("node{node}-{}", name.display())), bytes)?;
            }
        }
    }
    Ok(())
}
