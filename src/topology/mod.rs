//! How a group's ranks lie over hosts. Every rank works out the same picture.

pub(crate) mod select;

use crate::{types::Tuning, types::settings::Settings};
use std::collections::BTreeMap;

/// Some of the group's ranks, ascending, that run an algorithm among themselves.
#[derive(Debug, Clone)]
pub(crate) struct RankSet {
    pub ranks: Vec<usize>,
    /// This rank's position among them.
    pub me: usize,
}

impl RankSet {
    fn with(rank: usize, ranks: Vec<usize>) -> Option<Self> {
        Some(Self { me: ranks.iter().position(|&other| other == rank)?, ranks })
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The others' positions and ranks, starting after this one so that not all turn to the same peer.
    #[inline]
    pub fn others(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.me + 1..self.size())
            .chain(0..self.me)
            .map(|position| (position, self.ranks[position]))
    }
}

/// Here a host is a set of ranks that share memory, so over TCP every rank is a host.
#[derive(Debug)]
pub(crate) struct Topology {
    pub all: RankSet,
    pub host: RankSet,
    pub hosts: Vec<Vec<usize>>,
    /// Each rank's host, and its position there.
    pub positions: Vec<(usize, usize)>,
    /// How many ranks of each host talk to other hosts: as many as the smallest host has.
    pub leaders: usize,
    /// The ranks at this one's position on each host, if it is a leader.
    pub across: Option<RankSet>,
    pub largest_host: usize,
    /// Whether some links cross a real network.
    pub multi_host: bool,
    /// How many cores there are, if the ranks take turns on those of one machine.
    pub oversubscribed_cores: Option<usize>,
    pub reproducible: bool,
    pub tuning: Tuning,
}

impl Topology {
    /// `lowest` gives each rank's host, as the lowest rank there.
    pub fn new(
        rank: usize,
        lowest: &[usize],
        multi_host: bool,
        oversubscribed_cores: Option<usize>,
        settings: &Settings,
    ) -> Self {
        let mut by_lowest = BTreeMap::<usize, Vec<usize>>::new();
        lowest
            .iter()
            .enumerate()
            .for_each(|(rank, &first)| by_lowest.entry(first).or_default().push(rank));
        let hosts: Vec<_> = by_lowest.into_values().collect();
        let mut positions = vec![(0, 0); lowest.len()];
        for (host, ranks) in hosts.iter().enumerate() {
            ranks
                .iter()
                .enumerate()
                .for_each(|(position, &rank)| positions[rank] = (host, position));
        }
        let (host, me) = positions[rank];
        let leaders = hosts.iter().map(Vec::len).min().unwrap_or(1);
        Self {
            all: RankSet { ranks: (0..lowest.len()).collect(), me: rank },
            host: RankSet { ranks: hosts[host].clone(), me },
            across: (me < leaders)
                .then(|| RankSet::with(rank, hosts.iter().map(|ranks| ranks[me]).collect()))
                .flatten(),
            largest_host: hosts.iter().map(Vec::len).max().unwrap_or(1),
            oversubscribed_cores: oversubscribed_cores.filter(|_| !multi_host),
            reproducible: settings.reproducible,
            tuning: settings.tuning,
            hosts,
            positions,
            leaders,
            multi_host,
        }
    }

    /// If so, total work is what counts.
    #[inline]
    pub fn is_oversubscribed(&self) -> bool {
        self.oversubscribed_cores.is_some()
    }

    #[inline]
    pub fn is_one_host(&self) -> bool {
        self.hosts.len() == 1
    }

    #[inline]
    pub fn is_two_level(&self) -> bool {
        self.hosts.len() > 1 && self.largest_host > 1
    }

    pub fn transport(&self) -> &'static str {
        match (self.largest_host > 1, self.hosts.len() > 1) {
            (true, true) => "shm+tcp",
            (true, false) => "shm",
            (false, true) => "tcp",
            (false, false) => "none",
        }
    }
}
