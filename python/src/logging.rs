//! Passes the library's warnings to Python's `logging`.

use crate::{mask::Mask, reentry};
use allhands_transports::{fork::Origin, host};
use parking_lot::Mutex;
use pyo3::prelude::*;
use std::{collections::VecDeque, fmt::Write};
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::Field,
    level_filters::LevelFilter,
    span::{Attributes, Id, Record},
};

/// The method of the logger, and the text.
type Warning = (&'static str, String);

/// With the process in which a thread delivers them.
static UNDELIVERED: Mutex<(VecDeque<Warning>, Option<Origin>)> =
    Mutex::new((VecDeque::new(), None));

pub fn install() {
    // It fails only if it has been done.
    let _ = tracing::subscriber::set_global_default(Warnings(Mask::of_this_thread()));
}

/// Delivers the warnings that wait.
#[pyfunction]
pub fn flush_warnings(py: Python<'_>) {
    let next = || {
        let (warnings, deliverer) = &mut *UNDELIVERED.lock();
        deliverer.take_if(|_| warnings.is_empty());
        warnings.pop_front()
    };
    while let Some((method, text)) = next() {
        let logger =
            py.import("logging").and_then(|it| it.call_method1("getLogger", ("allhands",)));
        if let Err(error) = logger.and_then(|logger| logger.call_method1(method, (text,))) {
            error.write_unraisable(py, None);
        }
    }
}

/// With the signal mask under which the program's log handlers run.
struct Warnings(Mask);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }

    /// This may be the thread that sends heartbeats, so another waits for the GIL.
    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let method = if *event.metadata().level() == Level::WARN { "warning" } else { "error" };
        let (warnings, deliverer) = &mut *UNDELIVERED.lock();
        warnings.push_back((method, text));
        if !deliverer.is_some_and(Origin::is_here) {
            let mask = self.0;
            let deliver = move || mask.apply(|| reentry::attach(flush_warnings));
            let spawned = host::spawn_quiet("allhands-logging", deliver);
            *deliverer = spawned.ok().map(|_| Origin::here());
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
