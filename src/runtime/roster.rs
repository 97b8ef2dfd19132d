//! Who is in a group, and where each runs.

use crate::{
    runtime::{Contact, Id},
    types::settings::{Settings, Transport},
};
use allhands_transports::host;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, time::Duration};

/// The most ranks in one group.
pub(crate) const MAX_SIZE: usize = 16_384;

/// What a rank tells the others about itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub contact: Contact,
    pub host: String,
    pub pid: u32,
    /// Equal for ranks that compete for the same cores.
    pub kernel: u64,
    /// Equal for ranks that count as local to each other.
    pub place: u64,
    /// Equal for ranks that may be able to share memory.
    pub neighbourhood: Option<u64>,
    pub liveness: Duration,
    /// The cores that it may use, as inclusive runs.
    cores: Vec<(u16, u16)>,
    quota: Option<u16>,
}

impl Member {
    pub fn local(contact: Contact, settings: &Settings) -> Self {
        let (cores, quota) = host::cores();
        let runs = cores.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1]));
        let label = settings.tuning.host.map_or(0, |label| u64::from(label) + 1);
        let place = crate::fingerprint([contact.network, label].map(u64::to_le_bytes));
        Self {
            host: host::name(),
            pid: std::process::id(),
            kernel: crate::fingerprint([host::kernel()]),
            place,
            neighbourhood: (settings.transport == Transport::Auto)
                .then(|| place ^ u64::from(host::user())),
            liveness: settings.liveness_timeout,
            cores: runs.collect(),
            quota,
            contact,
        }
    }

    /// As in "node7, pid 4411".
    pub fn process(&self) -> String {
        format!("{}, pid {}", self.host, self.pid)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// Fresh for each run, and for each group made from another.
    pub id: Id,
    pub members: Vec<Member>,
}

impl Roster {
    /// The roster of a group made from this one. `salt` tells it from any other.
    pub fn derive(&self, salt: &[u8], members: Vec<Member>) -> Self {
        use sha2::{Digest, Sha256};
        let mut hash = Sha256::new().chain_update(self.id).chain_update(salt);
        members.iter().for_each(|member| hash.update(member.contact.id));
        let hash = hash.finalize();
        Self { id: std::array::from_fn(|at| hash[at]), members }
    }

    pub fn rank_of(&self, node: Id) -> Option<usize> {
        self.members.iter().position(|member| member.contact.id == node)
    }

    /// As in "rank 3 (node7, pid 4411)".
    pub fn name(&self, rank: usize) -> String {
        format!("rank {rank} ({})", self.members[rank].process())
    }

    /// How many ranks run on the machine of `rank`, and how many cores they have between them.
    pub fn ranks_and_cores(&self, rank: usize) -> (usize, usize) {
        let me = &self.members[rank];
        let beside: Vec<_> =
            self.members.iter().filter(|other| other.kernel == me.kernel).collect();
        let runs: BTreeSet<_> = beside.iter().flat_map(|other| &other.cores).collect();
        let cores: BTreeSet<u16> =
            runs.into_iter().flat_map(|&(first, last)| first..=last).collect();
        (beside.len(), cores.len().min(me.quota.map_or(usize::MAX, usize::from)).max(1))
    }
}
