//! The measurements of all links, and which links or hosts they speak against.

use crate::runtime::roster::Roster;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, time::Duration};

/// A link is slow below this share of the typical rate.
const SLOW: f64 = 0.4;

/// What is wrong with a link, or with most links of a host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// No connection can be made or kept.
    Dead,
    /// Short messages pass, and a stream does not.
    DropsLargePackets,
    /// It has much less bandwidth than a typical link.
    Slow,
}

/// The link between two ranks, which stand for their hosts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Link {
    /// The lower is first.
    pub ranks: [usize; 2],
    /// One way.
    pub latency_us: Option<f64>,
    /// Bytes a second on one connection: from the first rank, and to it.
    pub bytes_per_second: Option<[f64; 2]>,
    /// Why it is dead.
    pub error: Option<String>,
    /// What is wrong with it.
    pub fault: Option<Fault>,
}

/// A host, or a rank if all share one.
#[derive(Debug, Serialize)]
pub struct Host {
    /// Its lowest rank.
    pub rank: usize,
    /// What it calls itself.
    pub name: String,
    /// Whether it took part. One that did not has checked in, but has not received the roster.
    pub tested: bool,
    /// The fault of most of its links, which then lies in its own port or card.
    pub fault: Option<Fault>,
}

/// The outcome of a test.
#[derive(Debug, Serialize)]
pub struct Survey {
    /// By rank.
    pub hosts: Vec<Host>,
    /// By their ranks.
    pub links: Vec<Link>,
    /// The median of the links that carry anything, each in its slower direction.
    pub typical_bytes_per_second: f64,
}

impl Link {
    pub(super) fn dead(ranks: [usize; 2], cause: String) -> Self {
        let error = Some(format!("{cause:.500}"));
        Self { ranks, latency_us: None, bytes_per_second: None, error, fault: Some(Fault::Dead) }
    }

    pub(super) fn measured(ranks: [usize; 2], latency: Duration, rates: [f64; 2]) -> Self {
        let (latency_us, fault) = (
            Some(latency.as_secs_f64() * 1e6),
            rates.contains(&0.0).then_some(Fault::DropsLargePackets),
        );
        Self { ranks, latency_us, bytes_per_second: Some(rates), error: None, fault }
    }

    /// In its slower direction.
    pub fn rate(&self) -> f64 {
        self.bytes_per_second.map_or(0.0, |[out, back]| out.min(back))
    }
}

impl Survey {
    pub(super) fn new(roster: &Roster, is_there: impl Fn(usize) -> bool) -> Self {
        let (members, mut places) = (&roster.members, BTreeSet::new());
        let is_one_host = members.iter().all(|member| member.place == members[0].place);
        let leaders =
            (0..members.len()).filter(|&rank| places.insert(members[rank].place) || is_one_host);
        let host = |rank: usize| Host {
            rank,
            name: members[rank].host.clone(),
            tested: is_there(rank),
            fault: None,
        };
        Self {
            hosts: leaders.map(host).collect(),
            links: Vec::new(),
            typical_bytes_per_second: 0.0,
        }
    }

    pub(super) fn testable(&self) -> Vec<usize> {
        self.hosts.iter().filter(|host| host.tested).map(|host| host.rank).collect()
    }

    /// The links that seem slow.
    pub(super) fn doubtful(&mut self) -> Vec<[usize; 2]> {
        self.links.sort_by_key(|link| link.ranks);
        let mut rates =
            Vec::from_iter(self.links.iter().map(Link::rate).filter(|rate| *rate > 0.0));
        rates.sort_by(f64::total_cmp);
        self.typical_bytes_per_second = rates.get(rates.len() / 2).copied().unwrap_or(0.0);
        self.links.iter().filter(|link| self.is_slow(link)).map(|link| link.ranks).collect()
    }

    fn is_slow(&self, link: &Link) -> bool {
        link.fault.is_none() && link.rate() < SLOW * self.typical_bytes_per_second
    }

    /// Takes a second measurement, if it is better than the first.
    pub(super) fn amend(&mut self, again: Link) {
        if let Ok(at) = self.links.binary_search_by_key(&again.ranks, |link| link.ranks)
            && again.rate() > self.links[at].rate()
        {
            self.links[at] = again;
        }
    }

    pub(super) fn judge(&mut self) {
        for at in 0..self.links.len() {
            if self.is_slow(&self.links[at]) {
                self.links[at].fault = Some(Fault::Slow);
            }
        }
        let faulty = Vec::from_iter(self.links.iter().filter(|link| link.fault.is_some()));
        let peers = self.testable().len().saturating_sub(1);
        for host in &mut self.hosts {
            let own = Vec::from_iter(faulty.iter().filter(|link| link.ranks.contains(&host.rank)));
            let is_common = |&fault: &Fault| {
                let count = own.iter().filter(|link| link.fault == Some(fault)).count();
                count >= 2 && 3 * count >= 2 * peers
            };
            host.fault =
                [Fault::Dead, Fault::DropsLargePackets, Fault::Slow].into_iter().find(is_common);
        }
    }

    /// Whether nothing is wrong.
    pub fn is_sound(&self) -> bool {
        self.hosts.iter().all(|host| host.tested)
            && self.links.iter().all(|link| link.fault.is_none())
    }
}
