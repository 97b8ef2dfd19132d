//! The environments with which this process and its ancestors were started.

use std::collections::HashMap;
use std::{fs, iter};

/// One process's variables.
pub(super) type Environment = HashMap<String, String>;

/// The process `first`, its parent, and so on as far as `/proc` shows.
pub(super) fn lineage(first: u32) -> impl Iterator<Item = u32> {
    iter::successors(Some(first), |process| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    })
}

/// `None` for another user's process, and where there is no `/proc`.
pub(super) fn environment(process: u32) -> Option<Environment> {
    let bytes = fs::read(format!("/proc/{process}/environ")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
    Some(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}
