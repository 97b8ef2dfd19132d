//! Keeps the launchers of a job's nodes in step, through a group of their own.

use super::{Failure, Options, Venue, torchrun};
use allhands::{Group, Transport, internal::status::LAUNCHERS};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};
use tokio::sync::watch;

const EXCHANGE_EVERY: Duration = Duration::from_millis(100);
/// In place of ALLHANDS_TIMEOUT, which is meant for the job's own calls.
const CALL_TIMEOUT: Duration = Duration::from_secs(600);

/// What the nodes agree on before an attempt.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    pub first_rank: usize,
    pub size: usize,
    pub restarts: u32,
    /// Whether node 0 wants the ranks' calls recorded.
    pub record: bool,
    /// Where rank 0 of a PyTorch program serves torch's store.
    pub master_host: String,
    pub master_port: u16,
}

/// How one node's ranks are doing, or those of all the other nodes together.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub running: usize,
    pub succeeded: usize,
    /// Nothing runs there, and nothing more will be started.
    pub finished: bool,
    /// A restart would be unwanted or useless.
    pub is_final: bool,
    pub failure: Option<Failure>,
    /// The latest death that the job went on after.
    pub loss: Option<Failure>,
}

/// A node's progress and the time of its failure, as its supervisor publishes them.
pub type Published = (Progress, Option<Instant>);

/// The other launchers: none if the job has one node, or once they are out of reach.
pub struct Nodes {
    group: Option<Group>,
    elastic: bool,
}

impl Nodes {
    pub async fn meet(
        options: &Options,
        venue: &Venue,
        restarts: u32,
        master_port: u16,
    ) -> Result<(Self, Layout)> {
        let record = options.stragglers || options.trace.is_some();
        let mine = Layout {
            first_rank: 0,
            size: options.ranks,
            restarts,
            record,
            master_host: "127.0.0.1".to_owned(),
            master_port,
        };
        let elastic = options.min_ranks.is_some();
        if options.nodes == 1 {
            return Ok((Self { group: None, elastic }, mine));
        }
        const CONTEXT: &str = "the launchers, each with its --node-rank as its rank, did not meet";
        let builder = Group::builder(options.node(), options.nodes);
        let builder = if options.encrypt { builder.encrypt(true) } else { builder };
        let mut group = builder
            .job(format!("{}{LAUNCHERS}", venue.job))
            .transport(Transport::Tcp)
            .timeout(CALL_TIMEOUT)
            .stragglers(false)
            .min_size(1)
            .connect(venue.store.as_str())
            .await
            .map_err(name_nodes)
            .context(CONTEXT)?;
        let all: Vec<Layout> = group.allgather_values(&mine).await.context(CONTEXT)?;
        let master_host = torchrun::master_host(group.addresses(0)).await;
        let layout = Layout {
            first_rank: all[..options.node()].iter().map(|node| node.size).sum(),
            size: all.iter().map(|node| node.size).sum(),
            // A launcher that was itself started again has lost count.
            restarts: all.iter().map(|node| node.restarts).fold(0, u32::max),
            record: all[0].record,
            master_host: master_host.unwrap_or(mine.master_host),
            master_port: all[0].master_port,
        };
        Ok((Self { group: Some(group), elastic }, layout))
    }

    pub fn group(&mut self) -> Option<&mut Group> {
        self.group.as_mut()
    }

    /// To the others, this is the loss of a launcher.
    pub fn leave(&mut self) {
        self.group = None;
    }

    /// Trades progress with the other launchers until all have finished. In `others`, the
    /// failure is the job's first on any node, this one included, so that all report the same.
    pub async fn follow(
        &mut self,
        mine: watch::Receiver<Published>,
        others: watch::Sender<Progress>,
    ) {
        while let Some(group) = &mut self.group {
            let (progress, failed_at) = mine.borrow().clone();
            // Ages compare across machines; their clocks may not.
            let news = (progress, failed_at.map(|time| time.elapsed()));
            match group.allgather_values(&news).await {
                Ok(all) => {
                    others.send_modify(|others| others.absorb(&all, group.rank()));
                    if all.iter().all(|(node, _)| node.finished) {
                        return;
                    }
                    tokio::time::sleep(EXCHANGE_EVERY).await;
                }
                Err(error) => {
                    let text = format!("a launcher was lost (ranks here are nodes): {error}");
                    let failure = Failure { text, status: 1 };
                    if self.elastic && group.shrink().await.is_ok() {
                        crate::say(&failure.text);
                        others.send_modify(|others| others.loss = Some(failure));
                    } else {
                        others.send_modify(|others| _ = others.failure.get_or_insert(failure));
                        self.group = None;
                    }
                }
            }
        }
    }
}

/// The launchers' group blames ranks, which the user knows as nodes.
fn name_nodes(error: allhands::Error) -> anyhow::Error {
    let nodes = Vec::from_iter(error.culprits().iter().map(|node| format!("node {node}")));
    match nodes.is_empty() {
        true => error.into(),
        false => anyhow::Error::from(error).context(format!("look at {}", nodes.join(", "))),
    }
}

impl Progress {
    fn absorb(&mut self, all: &[(Progress, Option<Duration>)], me: usize) {
        let others = || all.iter().enumerate().filter(|(node, _)| *node != me).map(|(_, (n, _))| n);
        self.running = others().map(|node| node.running).sum();
        self.succeeded = others().map(|node| node.succeeded).sum();
        self.is_final = others().any(|node| node.is_final);
        self.loss = others().find_map(|node| node.loss.clone()).or(self.loss.take());
        let oldest = all.iter().max_by_key(|(_, age)| age);
        self.failure = oldest.and_then(|(node, _)| node.failure.clone());
    }
}
