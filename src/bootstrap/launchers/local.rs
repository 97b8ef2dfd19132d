//! A store and a job name for ranks on one host whose launcher offers neither.

use super::{NO_STORE, Outcome, ancestry};
use allhands_transports::host;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::{fs, io, path};

/// Makes this user's folder under `temporary`, and returns its path. If another user has taken
/// that name, which must not stop this user's jobs, the folder is made under `home` instead.
pub(super) fn folder(temporary: &str, home: Option<&str>) -> Outcome<String> {
    let usual = path::Path::new(temporary).join(format!("allhands-{}", host::user()));
    make_private(&usual).or_else(|cause| {
        let Some(home) = home else { return Err(cause) };
        // Hosts may share a home, and each must have a folder of its own.
        let spare = path::Path::new(home).join(format!(".allhands-{}", host::name()));
        make_private(&spare).map_err(|_| cause)
    })
}

fn make_private(folder: &path::Path) -> Outcome<String> {
    let prepare = || {
        match fs::DirBuilder::new().mode(0o700).create(folder) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        // Anyone could have made this name first, and would then choose whom the ranks dial.
        let found = fs::symlink_metadata(folder)?;
        if !found.is_dir() || found.uid() != host::user() || found.mode() & 0o077 != 0 {
            return Err(io::Error::other("it is not a folder private to this user"));
        }
        path::absolute(folder)
    };
    match prepare() {
        Ok(folder) => Ok(folder.to_string_lossy().into_owned()),
        Err(error) => Err(format!("cannot meet in {}: {error}; {NO_STORE}", folder.display())),
    }
}

/// Names the job after the launcher's process, so that two launches at once stay apart.
///
/// A rank may sit below wrappers such as a shell script. Those inherited `rank_variable`, so the
/// launcher is the nearest ancestor without it. With no `/proc`, that is taken to be the parent.
pub(super) fn job(rank_variable: &str) -> String {
    let inherited = |&process: &u32| {
        ancestry::environment(process).is_some_and(|found| found.contains_key(rank_variable))
    };
    let launcher = host::lineage(host::parent()).find(|process| !inherited(process));
    format!("mpi-{}-{}-{}", host::name(), host::user(), launcher.unwrap_or_else(host::parent))
}
