//! What the stores behind a URL share: safe names, the limit on values, and errors that say where.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::error::{Result, StoreError};
use crate::store::{Store, check_length};
use crate::{name, retry};

const LONGEST_CAUSE: usize = 600;

/// Storage for values under names from [`name::encode`]. Each call is one attempt.
#[async_trait]
pub(crate) trait Backend: Send + Sync + 'static {
    async fn write(&self, name: &str, value: &[u8]) -> Result<()>;

    /// A backend that can wait for a missing name may do so for up to `hold`.
    async fn read(&self, name: &str, hold: Duration) -> Result<Option<Vec<u8>>>;

    async fn remove(&self, name: &str) -> Result<()>;

    /// Whether [`write_private`](Self::write_private) and [`read_private`](Self::read_private) keep
    /// strangers out.
    fn has_private_values(&self) -> bool {
        false
    }

    /// Writes a value that no stranger can read. The default suits a backend with credentials.
    async fn write_private(&self, name: &str, value: &[u8]) -> Result<()> {
        self.write(name, value).await
    }

    /// Reads a value, and fails if a stranger wrote it. The default suits a backend with credentials.
    async fn read_private(&self, name: &str, hold: Duration) -> Result<Option<Vec<u8>>> {
        self.read(name, hold).await
    }

    /// Text that must not appear in an error, even if a server or a library echoes it.
    fn secrets(&self) -> Vec<String> {
        Vec::new()
    }
}

pub(crate) fn into_store(backend: impl Backend, location: String) -> Arc<dyn Store> {
    Arc::new(Located { backend: Arc::new(backend), location, is_private: false })
}

/// Says why a private value is refused, if it belongs to `owner`, who is not this user.
pub(crate) fn foreign_value(owner: impl std::fmt::Display) -> String {
    format!(
        "it belongs to another user ({owner}); give this job a name of its own in ALLHANDS_JOB, \
         or, for a job of several users, set the same ALLHANDS_SECRET on every rank"
    )
}

struct Located<B> {
    backend: Arc<B>,
    location: String,
    /// Whether this is the store's private view.
    is_private: bool,
}

impl<B: Backend> Located<B> {
    async fn call<T>(
        &self,
        verb: &str,
        key: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        retry::note_call(&self.location);
        call.await.map_err(|error| {
            let secrets = self.backend.secrets().into_iter().filter(|secret| !secret.is_empty());
            let cause =
                secrets.fold(error.to_string(), |text, secret| text.replace(&secret, "***"));
            // Cut only now, since half a secret would not have been recognised.
            let cause: String = cause.chars().take(LONGEST_CAUSE).collect();
            StoreError::new(
                error.kind(),
                format!("cannot {verb} {key:?} in {}: {cause}", self.location),
            )
        })
    }

    async fn read(&self, key: &str, hold: Duration) -> Result<Option<Vec<u8>>> {
        let name = name::encode(key);
        let read = if self.is_private {
            self.backend.read_private(&name, hold)
        } else {
            self.backend.read(&name, hold)
        };
        self.call("read", key, read).await
    }
}

#[async_trait]
impl<B: Backend> Store for Located<B> {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let write = async {
            check_length(value.len() as u64)?;
            let name = name::encode(key);
            if self.is_private {
                self.backend.write_private(&name, value).await
            } else {
                self.backend.write(&name, value).await
            }
        };
        self.call("write", key, write).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.read(key, Duration::ZERO).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.call("delete", key, self.backend.remove(&name::encode(key))).await
    }

    async fn wait(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        retry::wait(&self.location, keys, timeout, |index, hold| self.read(keys[index], hold)).await
    }

    fn private_view(self: Arc<Self>) -> Option<Arc<dyn Store>> {
        if !self.backend.has_private_values() {
            return None;
        }
        let (backend, location) = (self.backend.clone(), self.location.clone());
        Some(Arc::new(Self { backend, location, is_private: true }))
    }

    fn location(&self) -> String {
        self.location.clone()
    }
}
