//! The ways to name a store.

use crate::{Store, StoreError, open, open_folder};
use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

/// A store's URL, a folder's path, or any [`Store`].
pub trait IntoStore {
    /// Opens the store, with no I/O. `secret` is the job's, from which the HTTP store's token comes.
    ///
    /// # Errors
    /// As for [`open`].
    fn into_store(self, secret: Option<&str>) -> Result<Arc<dyn Store>, StoreError>;
}

impl<S: Store> IntoStore for S {
    fn into_store(self, _: Option<&str>) -> Result<Arc<dyn Store>, StoreError> {
        Ok(Arc::new(self))
    }
}

macro_rules! named_by {
    ($($type:ty),* => |$name:ident, $secret:pat_param| $open:expr) => {$(
        impl IntoStore for $type {
            fn into_store(self, $secret: Option<&str>) -> Result<Arc<dyn Store>, StoreError> {
                let $name = &self;
                $open
            }
        }
    )*};
}

named_by!(&str, &String, String => |url, secret| open(&url[..], secret));
named_by!(&Path, &PathBuf, PathBuf => |path, _| open_folder(path));
