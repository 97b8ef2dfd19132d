//! A store within one process, which also holds the HTTP server's data.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::watch;

use crate::error::Result;
use crate::retry;
use crate::store::{Store, check_length};

/// What an entry costs beyond its key and value, so that tiny entries count towards a capacity.
const ENTRY_OVERHEAD: usize = 128;

/// A store for ranks that are threads or tasks of one process. Clones share their keys.
#[derive(Clone, Default)]
pub struct MemoryStore {
    table: watch::Sender<Table>,
}

#[derive(Default)]
struct Table {
    values: HashMap<String, Bytes>,
    bytes: usize,
}

fn cost(key: &str, value: &[u8]) -> usize {
    ENTRY_OVERHEAD + key.len() + value.len()
}

impl MemoryStore {
    /// Makes an empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stores the value, unless the store would then take more than `capacity` bytes.
    pub(crate) fn insert(&self, key: &str, value: &[u8], capacity: usize) -> bool {
        self.table.send_if_modified(|table| {
            let freed = table.values.get(key).map_or(0, |old| cost(key, old));
            let bytes = table.bytes - freed + cost(key, value);
            if bytes > capacity {
                return false;
            }
            table.bytes = bytes;
            table.values.insert(key.to_owned(), Bytes::copy_from_slice(value));
            true
        })
    }

    /// Returns the value as soon as there is one, or `None` after `hold`.
    pub(crate) async fn look_up(&self, key: &str, hold: Duration) -> Option<Bytes> {
        if !hold.is_zero() {
            let mut changes = self.table.subscribe();
            let arrival = changes.wait_for(|table| table.values.contains_key(key));
            if let Ok(Ok(table)) = tokio::time::timeout(hold, arrival).await {
                return table.values.get(key).cloned();
            }
        }
        self.table.borrow().values.get(key).cloned()
    }

    pub(crate) fn remove(&self, key: &str) {
        self.table.send_if_modified(|table| {
            table.bytes -= table.values.remove(key).map_or(0, |old| cost(key, &old));
            // Nobody waits for a key to go.
            false
        });
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("keys", &self.table.borrow().values.len()).finish()
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        check_length(value.len() as u64)?;
        self.insert(key, value, usize::MAX);
        Ok(())
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.look_up(key, Duration::ZERO).await.map(Vec::from))
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.remove(key);
        Ok(())
    }

    async fn wait(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        let read = |index: usize, hold| async move {
            Ok(self.look_up(keys[index], hold).await.map(Vec::from))
        };
        retry::wait(&self.location(), keys, timeout, read).await
    }

    fn private_view(self: Arc<Self>) -> Option<Arc<dyn Store>> {
        Some(self)
    }

    fn location(&self) -> String {
        "memory".to_owned()
    }
}
