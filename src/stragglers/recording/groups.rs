//! Sorts the ranks' files into groups, and the groups into the order in which they were formed.

use std::collections::{BTreeMap, HashMap};

use super::reader::Track;

/// The files of one group, by ascending rank. There is at least one, but some may be missing.
pub(super) struct Members(pub Vec<Track>);

impl Members {
    pub fn size(&self) -> usize {
        self.0[0].header.size
    }

    pub fn is_root(&self) -> bool {
        self.0[0].header.root
    }
}

pub(super) fn in_order(tracks: Vec<Track>) -> Vec<Members> {
    let mut by_id = BTreeMap::<_, BTreeMap<_, _>>::new();
    for track in tracks {
        let header = &track.header;
        by_id.entry((header.group, header.size)).or_default().insert(header.rank, track);
    }
    let mut left =
        Vec::from_iter(by_id.into_values().map(|by| Members(by.into_values().collect())));
    left.sort_by_key(|group| group.0[0].header.epoch);
    let mut ordered = Vec::new();
    while !left.is_empty() {
        ordered.push(left.remove(earliest(&left)));
    }
    ordered
}

/// The first group that none of its processes formed after another. Only times from one process
/// are compared, since the clocks of two may disagree.
fn earliest(groups: &[Members]) -> usize {
    let mut firsts = HashMap::new();
    for track in groups.iter().flat_map(|group| &group.0) {
        let first = firsts.entry(track.process()).or_insert((u64::MAX, [0; 16]));
        *first = (track.header.epoch, track.header.group).min(*first);
    }
    let is_first = |track: &Track| firsts[&track.process()].1 == track.header.group;
    groups.iter().position(|group| group.0.iter().all(is_first)).unwrap_or(0)
}
