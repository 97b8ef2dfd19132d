//! What the processes tell their supervisor, as lines of their output.

use super::plan::Phase;
use crate::{member::Id, support::now};
use allhands::ErrorKind;
use serde::{Deserialize, Serialize};
use std::{env, time::Duration};

/// The variable that has the trial's start, from [`now`].
pub const START: &str = "CHAOS_START";

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// It waits for the first fault to be laid.
    Ready,
    /// These answered a roll call.
    Members(Vec<Id>),
    /// It finished a step's work with them.
    Worked,
    /// It could not form or join the group, and exits.
    GaveUp,
    /// The culprits are those whose ids it knows.
    Failed { phase: Phase, kind: ErrorKind, culprits: Vec<Id>, text: String },
}

pub struct Entry {
    pub at: Duration,
    pub event: Event,
}

pub fn note(event: &Event) {
    let at = now() - env::var(START).unwrap().parse::<u64>().unwrap();
    println!("{:.6} {}", at as f64 / 1e6, serde_json::to_string(event).unwrap());
}

pub fn parse(output: &str) -> Vec<Entry> {
    let entry = |line: &str| {
        let (at, event) = line.split_once(' ')?;
        let at = Duration::from_secs_f64(at.parse().ok()?);
        Some(Entry { at, event: serde_json::from_str(event).ok()? })
    };
    output.lines().filter_map(entry).collect()
}
