//! A folder with a file for each key. It takes no locks, so it works on NFS: a value is written
//! under a temporary name, flushed to the server and then renamed.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;

use crate::backend::Backend;
use crate::error::{Result, StoreError, StoreErrorKind};
use crate::store::{MAX_VALUE, check_length};
use crate::{name, os};

pub(crate) struct Folder {
    path: PathBuf,
    probed: AtomicBool,
}

impl Folder {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, probed: AtomicBool::new(false) }
    }

    /// Runs `work` off the runtime's thread, because a network file system can stall.
    async fn run<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&Path, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (folder, file) = (self.path.clone(), self.path.join(name));
        let outcome = tokio::task::spawn_blocking(move || work(&folder, &file)).await;
        outcome.map_err(StoreError::unavailable)?.map_err(classify)
    }
}

#[async_trait]
impl Backend for Folder {
    async fn write(&self, name: &str, value: &[u8]) -> Result<()> {
        let value = value.to_vec();
        self.run(name, move |folder, file| write(folder, file, &value)).await
    }

    async fn read(&self, name: &str, _hold: Duration) -> Result<Option<Vec<u8>>> {
        match self.run(name, read).await? {
            Some(value) => check_length(value.len() as u64).map(|()| Some(value)),
            None => {
                // Readers would otherwise wait out their timeout for a write that cannot happen.
                if !self.probed.load(Ordering::Relaxed) {
                    self.run(name, |folder, _| probe(folder)).await?;
                    self.probed.store(true, Ordering::Relaxed);
                }
                Ok(None)
            }
        }
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.run(name, |_, file| if_present(fs::remove_file(file)).map(drop)).await
    }
}

fn write(folder: &Path, file: &Path, value: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let temporary = folder.join(name::temporary());
    fill(File::create_new(&temporary)?, value)
        .and_then(|()| fs::rename(&temporary, file))
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// A network file system holds writes back. Until it has sent them, other hosts would read an
/// empty file, and a full quota would not show. The folder needs no sync: no key must outlive a crash.
fn fill(mut file: File, value: &[u8]) -> io::Result<()> {
    file.write_all(value)?;
    match file.sync_all() {
        // A mount that cannot sync sends the file on closing.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {}
        synced => synced?,
    }
    os::close(file)
}

fn read(folder: &Path, file: &Path) -> io::Result<Option<Vec<u8>>> {
    // NFS clients remember that a file was missing. Opening its folder makes them check again.
    drop(fs::read_dir(folder));
    let Some(metadata) = if_present(fs::metadata(file))? else { return Ok(None) };
    if !metadata.is_file() {
        return Err(io::Error::new(
            ErrorKind::InvalidInput,
            format!("{} is not a file", file.display()),
        ));
    }
    let Some(file) = if_present(File::open(file))? else { return Ok(None) };
    let mut value = Vec::new();
    file.take(MAX_VALUE as u64 + 1).read_to_end(&mut value)?;
    Ok(Some(value))
}

/// Checks that `folder` can be written, or made if it is absent.
fn probe(folder: &Path) -> io::Result<()> {
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(folder);
    let temporary = nearest.join(name::temporary());
    match File::create_new(&temporary).map(drop) {
        Ok(()) => fs::remove_file(temporary),
        Err(error) => Err(io::Error::new(
            error.kind(),
            format!("{} is not writable: {error}", nearest.display()),
        )),
    }
}

fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn classify(error: io::Error) -> StoreError {
    let kind = match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => StoreErrorKind::Denied,
        ErrorKind::NotFound
        | ErrorKind::AlreadyExists
        | ErrorKind::NotADirectory
        | ErrorKind::IsADirectory
        | ErrorKind::InvalidInput
        | ErrorKind::InvalidFilename
        | ErrorKind::StorageFull
        | ErrorKind::QuotaExceeded
        | ErrorKind::Unsupported => StoreErrorKind::Invalid,
        _ => StoreErrorKind::Unavailable,
    };
    StoreError::new(kind, error)
}
