//! Forming a group, through a store that has a URL or one that is written in Python.

use crate::{
    error::{Failure, Result},
    handle::Handle,
    logging, reentry, wait,
};
use allhands::{
    Builder, ErrorKind, Group,
    rendezvous::{Store, StoreError, StoreErrorKind, async_trait},
};
use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict, PyString},
};
use std::{
    path::PathBuf,
    pin::Pin,
    sync::{Arc, Weak},
};

/// Torch's store, as an object with `set`, `get` and `delete`. It serves only while the group forms, so that no thread of
/// ours enters Python later, when that may be shutting down.
struct PythonStore {
    object: Weak<Py<PyAny>>,
    location: String,
}

impl PythonStore {
    /// A store's futures run on the thread that sends heartbeats, which must never wait for the GIL.
    async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T> + Send + 'static,
    ) -> std::result::Result<T, StoreError> {
        let object = self.object.clone();
        let attempt = move || {
            let object = object.upgrade()?;
            reentry::attach(|py| call(object.bind(py)).map_err(|error| error.to_string()))
        };
        let outcome = tokio::task::spawn_blocking(attempt).await.ok().flatten();
        outcome.unwrap_or_else(|| Err("it is no longer in use".into())).map_err(|text| {
            StoreError::new(StoreErrorKind::Invalid, format_args!("{}: {text}", self.location))
        })
    }
}

#[async_trait]
impl Store for PythonStore {
    async fn set(&self, key: &str, value: &[u8]) -> std::result::Result<(), StoreError> {
        let (key, value) = (key.to_owned(), value.to_vec());
        self.call(move |it| it.call_method1("set", (key, PyBytes::new(it.py(), &value))).map(drop))
            .await
    }

    async fn get(&self, key: &str) -> std::result::Result<Option<Vec<u8>>, StoreError> {
        let key = key.to_owned();
        self.call(move |it| it.call_method1("get", (key,))?.extract()).await
    }

    async fn delete(&self, key: &str) -> std::result::Result<(), StoreError> {
        let key = key.to_owned();
        self.call(move |it| it.call_method1("delete", (key,)).map(drop)).await
    }

    fn location(&self) -> String {
        self.location.clone()
    }
}

fn setting(text: String) -> Failure {
    Failure::Own(ErrorKind::Setting, text)
}

fn set(builder: Builder, name: &str, value: &Bound<'_, PyAny>) -> Result<Builder> {
    Ok(match name {
        "tls" => {
            let (cert, key, ca): (PathBuf, PathBuf, PathBuf) = value.extract()?;
            builder.tls(cert, key, ca)
        }
        "beyond_launch" => builder.beyond_launch(value.extract()?),
        _ => builder.set(name, &as_text(value)?)?,
    })
}

/// A keyword's value as its variable would hold it.
fn as_text(value: &Bound<'_, PyAny>) -> PyResult<String> {
    if let Ok(is_on) = value.extract::<bool>() {
        Ok(is_on.to_string())
    } else if let Ok(number) = value.extract::<f64>() {
        Ok(number.to_string())
    } else if value.hasattr("__fspath__")? {
        value.call_method0("__fspath__")?.extract()
    } else {
        value.extract()
    }
}

/// The keywords that [`form`] takes from the core's table of settings.
#[pyfunction]
pub fn setting_names() -> Vec<&'static str> {
    allhands::internal::setting_names().collect()
}

/// The launcher gives the rank and size if there is no `place`, and the store if there is none.
#[pyfunction]
pub fn form(
    error: Bound<'_, PyAny>,
    is_torch: bool,
    place: Option<(usize, usize)>,
    store: Option<Bound<'_, PyAny>>,
    joins: bool,
    settings: Bound<'_, PyDict>,
) -> PyResult<Handle> {
    type Forming = Pin<Box<dyn Future<Output = allhands::Result<Group>> + Send>>;
    logging::install();
    let form = || {
        let mut builder = place.map_or_else(Builder::from_env, |it| Group::builder(it.0, it.1));
        for (name, value) in settings.iter().filter(|(_, value)| !value.is_none()) {
            let name = name.extract()?;
            let changed = reentry::run(value.py(), || set(builder, name, &value));
            builder = changed.map_err(|failure| match failure {
                Failure::Raised(cause) => setting(format!("{name}: {cause}")),
                other => other,
            })?;
        }
        let mut kept = None;
        let forming: Forming = match store {
            None => Box::pin(builder.form()),
            Some(url) if url.is_instance_of::<PyString>() => match url.extract::<String>()? {
                url if joins => Box::pin(builder.join(url)),
                url => Box::pin(builder.connect(url)),
            },
            Some(object) => {
                let location = reentry::run(object.py(), || object.str())?.extract()?;
                let object = Arc::downgrade(kept.insert(Arc::new(object.unbind())));
                Box::pin(builder.through_torch().connect(PythonStore { object, location }))
            }
        };
        Result::Ok(error.py().detach(|| wait::finish(forming, None))??)
    };
    let group = form().map_err(|failure| failure.raise(&error))?;
    Ok(Handle::new(group, error, is_torch))
}
