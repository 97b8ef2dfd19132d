//! `allhands._core`, the extension module under the Python package. Its interface is private, and
//! `allhands/_core.pyi` describes it.

mod buffer;
mod call;
mod ctrl_c;
mod dlpack;
mod error;
mod exit;
mod forming;
mod handle;
mod logging;
mod mask;
mod message;
mod options;
mod queue;
mod reentry;
mod started;
mod wait;
mod whereabouts;

use pyo3::prelude::*;
use std::{ffi::OsString, process::ExitCode};

/// Runs the `allhands` command, and gives its exit status.
#[pyfunction]
fn command(py: Python<'_>, host: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let code = py.detach(|| allhands_cli::main(host, arguments));
    (0..=u8::MAX).find(|&status| ExitCode::from(status) == code).unwrap_or(1)
}

#[pymodule(gil_used = true)]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("SCALARS", buffer::SCALARS.map(|(name, _)| name))?;
    for (place, (name, _)) in call::COLLECTIVES.into_iter().enumerate() {
        module.add(name, place)?;
    }
    module.add_class::<handle::Handle>()?;
    module.add_class::<started::Started>()?;
    module.add_class::<message::Message>()?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(forming::form, module)?)?;
    module.add_function(wrap_pyfunction!(forming::setting_names, module)?)?;
    module.add_function(wrap_pyfunction!(exit::leave_all, module)?)?;
    module.add_function(wrap_pyfunction!(reentry::close_reentry, module)?)?;
    module.add_function(wrap_pyfunction!(logging::flush_warnings, module)?)
}
