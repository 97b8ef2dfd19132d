//! `--stragglers` and `--trace`: ranks leave their records in a folder, and node 0 reads them all.

use super::{Options, nodes::Nodes};
use allhands::{Group, internal::recording};
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use tempfile::TempDir;

/// Finds out before a long job, not after it, that the trace cannot be written.
pub fn check_destination(options: &Options) -> Result<()> {
    if let Some(path) = options.trace.as_ref().filter(|_| options.node() == 0) {
        open_trace(path).with_context(|| unwritable(path))?;
    }
    Ok(())
}

/// Opens the trace's file as it is, or makes it private. A user who wants to share it makes it first.
fn open_trace(path: &Path) -> io::Result<File> {
    // In a folder such as /tmp, anyone could have put a file or a link there to get the trace.
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let is_shared = fs::metadata(folder)?.mode() & 0o002 != 0;
    let check_owner = |found: fs::Metadata| {
        // Root owns /dev/stdout and the like, and could read the trace anyway.
        if is_shared && ![0, rustix::process::geteuid().as_raw()].contains(&found.uid()) {
            return Err(io::Error::other("another user has made that name in a shared folder"));
        }
        Ok(())
    };
    let mut options = File::options();
    options.write(true).mode(0o600);
    match options.clone().create_new(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            check_owner(fs::symlink_metadata(path)?)?;
            options.create(true).truncate(false).open(path)
        }
        made => made,
    }
}

fn unwritable(path: &Path) -> String {
    format!("cannot write the trace to {}", path.display())
}

/// Makes the folder, and tells the ranks of it.
pub fn prepare(environment: &mut Vec<(&'static str, OsString)>) -> Result<TempDir> {
    let private = fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("allhands-").permissions(private).tempdir();
    let folder = folder.context("cannot make a folder for the records")?;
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
            let file = open_trace(path)?;
            if file.metadata()?.is_file() {
                file.set_len(0)?;
            }
            let mut file = BufWriter::new(file);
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
