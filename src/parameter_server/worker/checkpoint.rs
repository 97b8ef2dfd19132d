//! Leading the servers through a checkpoint: sweep, pin, write, commit.

use std::collections::BTreeMap;

use futures_util::future::{join_all, try_join_all};

use super::Worker;
use super::client::{Arrays, Client, Socket};
use crate::parameter_server::checkpoint::check_name;
use crate::parameter_server::checkpoint::manifest::SavedTable;
use crate::parameter_server::wire::{self, Query, Reply, Standing};
use crate::{ErrorKind, Result, runtime};

/// What a checkpoint holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint(BTreeMap<String, u64>);

impl Checkpoint {
    /// The version that `table` will have when it is restored.
    pub fn version(&self, table: &str) -> Option<u64> {
        self.0.get(table).copied()
    }
}

impl Worker {
    /// Saves every table as the checkpoint `name`, in the servers' checkpoint folder, in place of
    /// any earlier one of that name. Other workers can go on meanwhile.
    ///
    /// A synchronous or quorum table is cut at one version. To choose which, pull that version,
    /// and save before this worker pushes again.
    ///
    /// # Errors
    /// [`Argument`](crate::ErrorKind::Argument) unless the name is 1 to 128 letters, digits, `-`,
    /// `_` and `.`, with no `.` first. [`Setting`](crate::ErrorKind::Setting) if the servers have
    /// no folder, and [`System`](crate::ErrorKind::System) with a path that cannot be written.
    ///
    /// # Cancel safety
    /// However this ends, `name` is wholly the earlier checkpoint or wholly the new one.
    pub async fn checkpoint(&self, name: &str) -> Result<Checkpoint> {
        let saved = self.save(name.to_owned()).await;
        saved.map_err(|error| error.during(format_args!("checkpoint {name:?} failed")))
    }

    async fn save(&self, name: String) -> Result<Checkpoint> {
        check_name(&name)?;
        let (clients, attempt) = (self.clients().await?, u64::from_le_bytes(runtime::random()?));
        let sweep = async |only| {
            clients[0].call(&Query::Sweep { name: name.clone(), only }, Arrays::default()).await
        };
        // What killed attempts have left may be all that keeps the disk full.
        sweep(None).await?;
        let saved = self.attempt(clients, name.clone(), attempt).await;
        // A silent server is not waited for twice. The next save removes what stays.
        if saved.as_ref().is_err_and(|error| error.kind() != ErrorKind::Timeout) {
            let _ = sweep(Some(attempt)).await;
        }
        saved
    }

    async fn attempt(&self, clients: &[Client], name: String, attempt: u64) -> Result<Checkpoint> {
        let mut streams = try_join_all(clients.iter().map(Client::open)).await?;
        self.pin(clients, &mut streams).await?;

        let mut tables = BTreeMap::<String, SavedTable>::new();
        let write = Query::Write { name: name.clone(), attempt };
        // All are heard out even if one fails, so that none is still writing during the sweep.
        for reply in join_all(ask_all(clients, &mut streams, &write)).await {
            let Reply::Written(parts) = reply? else { return Err(wire::unexpected_reply()) };
            for mut part in parts {
                let slices = std::mem::take(&mut part.slices);
                let table = tables.entry(part.spec.name.clone()).or_insert(part);
                table.slices.extend(slices);
                table.slices.sort_by_key(|slice| slice.start);
            }
        }
        // A table that lacks a slice is still being declared, so nobody has used it.
        tables.retain(|_, table| table.is_whole(clients.len()));

        let versions = tables.iter().map(|(name, table)| (name.clone(), table.version())).collect();
        let commit = Query::Commit { name, attempt, tables: tables.into_values().collect() };
        clients[0].call_on(&mut streams[0], &commit).await?;
        Ok(Checkpoint(versions))
    }

    /// Has the servers take snapshots until they agree on the version of each table that must.
    /// A snapshot copies nothing, so this is quick even while steps go on.
    async fn pin(&self, clients: &[Client], streams: &mut [Socket]) -> Result<()> {
        let (began, mut floors) = (self.caller().clock.now(), Vec::new());
        loop {
            let (mut newest, mut agreed) = (BTreeMap::<String, Standing>::new(), true);
            for reply in try_join_all(ask_all(clients, streams, &Query::Pin(floors))).await? {
                let Reply::Pinned(standings) = reply else { return Err(wire::unexpected_reply()) };
                for standing in standings {
                    let best = newest.entry(standing.table.clone()).or_insert(standing.clone());
                    agreed &= best.version == standing.version;
                    if standing.version > best.version {
                        *best = standing;
                    }
                }
            }
            if agreed {
                return Ok(());
            }
            self.check_patience(began)?;
            floors = newest.into_values().collect();
        }
    }
}

fn ask_all(
    clients: &[Client],
    streams: &mut [Socket],
    request: &Query,
) -> Vec<impl Future<Output = Result<Reply>>> {
    clients.iter().zip(streams).map(|(client, stream)| client.call_on(stream, request)).collect()
}
