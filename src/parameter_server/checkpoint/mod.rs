//! Checkpoints on disk. `docs/parameter-server.md` describes the format.
//!
//! Each attempt writes its files into a new folder. Only when all are synced is the manifest
//! replaced, by one rename, and only then is the checkpoint that it replaced removed.

pub(super) mod manifest;
pub(super) mod tensors;

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use self::manifest::{SavedSlice, SavedTable};
use super::storage::{Snapshot, Storage};
use super::{invalid, placement};
use crate::{Error, ErrorKind, Result};

const MANIFEST: &str = "manifest.json";

/// The folder of one named checkpoint.
pub(super) struct Folder(PathBuf);

fn is_plain_name(name: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=128).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(plain)
}

pub(super) fn check_name(name: &str) -> Result<()> {
    is_plain_name(name).then_some(()).ok_or_else(|| {
        invalid(format!(
            "{name:?} cannot name a checkpoint: use 1 to 128 letters, digits, '-', '_' and '.', \
             with no '.' first"
        ))
    })
}

fn attempt_name(attempt: u64) -> String {
    format!("data-{attempt:016x}")
}

fn is_attempt(name: &str) -> bool {
    let number = name.strip_prefix("data-").and_then(|hex| u64::from_str_radix(hex, 16).ok());
    number.is_some_and(|number| attempt_name(number) == name)
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::new(ErrorKind::System, format!("cannot write {}: {error}", path.display()))
}

fn unreadable(path: &Path, why: impl Display) -> Error {
    Error::new(ErrorKind::Corrupt, format!("cannot restore from {}: {why}", path.display()))
}

/// Passes over a folder that cannot be synced at all, as on some network and FUSE mounts, or that
/// may be entered but not read. Nothing more can be done for those.
fn sync_folder(path: &Path) -> Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(path).and_then(|folder| folder.sync_all()) {
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied) => {
            Ok(())
        }
        outcome => outcome.map_err(unwritable(path)),
    }
}

impl Folder {
    pub fn new(root: Option<&Path>, name: &str) -> Result<Self> {
        check_name(name)?;
        if cfg!(target_endian = "big") {
            return Err(Error::new(ErrorKind::System, "checkpoints need a little-endian host"));
        }
        let unset = "the server has no checkpoint folder: set one with `checkpoints`";
        let root = root.ok_or_else(|| Error::new(ErrorKind::Setting, unset))?;
        Ok(Self(std::path::absolute(root)?.join(name)))
    }

    /// Writes and syncs one server's slices. Each table comes, and is returned, with one slice.
    pub fn write(
        &self,
        attempt: u64,
        server: usize,
        tables: Vec<(SavedTable, Snapshot)>,
    ) -> Result<Vec<SavedTable>> {
        let folder = self.0.join(attempt_name(attempt));
        fs::create_dir_all(&folder).map_err(unwritable(&folder))?;
        let mut saved = Vec::new();
        for (index, (mut table, snapshot)) in tables.into_iter().enumerate() {
            let name = format!("{}/{server}-{index}.safetensors", attempt_name(attempt));
            let path = self.0.join(&name);
            let write = || -> io::Result<_> {
                let file = File::create(&path)?;
                let sha256 = tensors::write(&file, &table, &snapshot)?;
                file.sync_all()?;
                Ok((sha256, file.metadata()?.len()))
            };
            let (sha256, bytes) = write().map_err(unwritable(&path))?;
            table.slices[0] = SavedSlice { file: name, sha256, bytes, ..table.slices[0] };
            saved.push(table);
        }
        sync_folder(&folder)?;
        Ok(saved)
    }

    /// Makes an attempt the checkpoint. It must not overlap another commit or a sweep.
    pub fn commit(&self, attempt: u64, tables: &[SavedTable]) -> Result<()> {
        manifest::check(tables).map_err(invalid)?;
        for slice in tables.iter().flat_map(|table| &table.slices) {
            let path = self.0.join(&slice.file);
            if !fs::metadata(&path).is_ok_and(|file| file.len() == slice.bytes) {
                return Err(Error::new(
                    ErrorKind::System,
                    format!(
                        "{} is missing: all servers must share the checkpoint folder, and one \
                         worker at a time may save under a name",
                        path.display()
                    ),
                ));
            }
        }
        let (kept, path) = (attempt_name(attempt), self.0.join(MANIFEST));
        let draft = self.0.join(&kept).join("manifest.draft");
        let write = || -> io::Result<()> {
            let mut file = File::create(&draft)?;
            file.write_all(&manifest::encode(tables)?)?;
            file.sync_all()
        };
        write().map_err(unwritable(&draft))?;
        self.0.ancestors().take(2).try_for_each(sync_folder)?;
        fs::rename(&draft, &path).map_err(unwritable(&path))?;
        sync_folder(&self.0)?;
        self.remove_attempts(|name| name != kept);
        Ok(())
    }

    /// Removes one attempt, or all, but never what the manifest names. It must not overlap a commit.
    pub fn sweep(&self, only: Option<u64>) -> Result<()> {
        let tables = match fs::read(self.0.join(MANIFEST)).map(|bytes| manifest::decode(&bytes)) {
            Ok(Ok(tables)) => tables,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            // There is no telling which files it needs.
            _ => return Ok(()),
        };
        if only.is_none() && !tables.is_empty() {
            // A commit may have stopped before its rename was durable.
            sync_folder(&self.0)?;
        }
        let files = tables.iter().flat_map(|table| &table.slices).map(|it| Path::new(&it.file));
        self.remove_attempts(|name| {
            only.is_none_or(|only| name == attempt_name(only))
                && !files.clone().any(|file| file.starts_with(name))
        });
        Ok(())
    }

    fn remove_attempts(&self, unwanted: impl Fn(&str) -> bool) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            if entry.file_name().to_str().is_some_and(|name| is_attempt(name) && unwanted(name))
                && let Err(error) = fs::remove_dir_all(entry.path())
            {
                tracing::warn!(path = %entry.path().display(), %error, "an old checkpoint stays");
            }
        }
    }

    pub fn is_saved(&self) -> Result<bool> {
        let path = self.0.join(MANIFEST);
        let unknown = |error| Error::new(ErrorKind::System, unreadable(&path, error).to_string());
        path.try_exists().map_err(unknown)
    }

    /// The checkpoint's tables, once every file is known to be there at its full size.
    pub fn tables(&self) -> Result<Vec<SavedTable>> {
        let path = self.0.join(MANIFEST);
        let bytes = fs::read(&path).map_err(|error| {
            let kind = match error.kind() {
                io::ErrorKind::NotFound => ErrorKind::Setting,
                _ => ErrorKind::System,
            };
            Error::new(kind, unreadable(&path, error).to_string())
        })?;
        let tables = manifest::decode(&bytes).map_err(|why| unreadable(&path, why))?;
        for slice in tables.iter().flat_map(|table| &table.slices) {
            let path = self.0.join(&slice.file);
            let bytes = fs::metadata(&path).map_err(|error| unreadable(&path, error))?.len();
            if bytes != slice.bytes {
                return Err(unreadable(
                    &path,
                    format!("it has {bytes} bytes, not {}", slice.bytes),
                ));
            }
        }
        Ok(tables)
    }

    /// Fills `storage` with the part of `table` that belongs on `server`, out of `servers`.
    pub fn read(
        &self,
        table: &SavedTable,
        storage: &mut Storage,
        server: usize,
        servers: usize,
    ) -> Result<()> {
        for slice in &table.slices {
            if matches!(storage, Storage::Dense(run) if tensors::overlap(slice, run).is_empty()) {
                continue;
            }
            let path = self.0.join(&slice.file);
            let mine = |id| placement::owner(id, servers) == server;
            File::open(&path)
                .and_then(|file| tensors::read(file, table, slice, storage, mine))
                .map_err(|error| match error.kind() {
                    io::ErrorKind::OutOfMemory => {
                        Error::new(ErrorKind::System, unreadable(&path, error).to_string())
                    }
                    _ => unreadable(&path, error),
                })?;
        }
        Ok(())
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_mount_that_refuses_to_sync_a_folder_is_passed_over_but_a_missing_folder_is_not() {
        let refusal = File::open("/proc").unwrap().sync_all().unwrap_err();
        assert_eq!(refusal.raw_os_error(), Some(libc::EINVAL));
        sync_folder(Path::new("/proc")).unwrap();
        assert_eq!(sync_folder(Path::new("/proc/none")).unwrap_err().kind(), ErrorKind::System);
    }
}
