//! Federated averaging on loopback: ten clients, of which each round takes the first seven.
//! One client is slow and one stops, and neither holds up the others or the end of the job.
//!
//! Run it with `cargo run --release --example federated`.

use std::collections::BTreeMap;
use std::time::Duration;

use allhands::parameter_server::{Declaration, Mode, Outcome, Server, Update, Worker};
use allhands::rendezvous::MemoryStore;
use allhands::round::Quorum;
use anyhow::{Context, Result, ensure};
use tokio::time::sleep;

const SERVERS: usize = 2;
const CLIENTS: usize = 10;
const THRESHOLD: usize = 7;
const ROUNDS: u64 = 8;
/// Long enough for each server to hold a slice.
const LENGTH: usize = 20_000;
const SLOW_CLIENT: usize = 3;
const STOPPING_CLIENT: usize = 6;
const STOPS_AT: u64 = 3;

/// What the clients saw, for the check at the end.
#[derive(Default)]
struct Log {
    /// By version.
    models: BTreeMap<u64, Vec<f32>>,
    /// By round and client.
    counted: BTreeMap<(u64, usize), Vec<usize>>,
}

fn samples(client: usize) -> f32 {
    10.0 * (client + 1) as f32
}

/// Stands for local training: it moves half way to the client's own optimum.
fn train(client: usize, model: &[f32]) -> Vec<f32> {
    let optimum = |index: usize| (index % 7 + client) as f32;
    model.iter().enumerate().map(|(index, value)| (value + optimum(index)) / 2.0).collect()
}

async fn client(id: usize, store: MemoryStore) -> Result<Log> {
    let worker = Worker::builder(id).open(store)?;
    let quorum = Quorum::new(THRESHOLD, 5, Duration::from_secs(30))?;
    let declared = Declaration::new("model", Update::weighted_average()).mode(Mode::Quorum(quorum));
    let mut table = worker.dense(&declared, LENGTH).await?;

    let (mut model, mut log) = (vec![0.0; LENGTH], Log::default());
    let mut round = table.pull(0, &mut model).await?;
    loop {
        log.models.insert(round, model.clone());
        if id == STOPPING_CLIENT && round >= STOPS_AT {
            println!("client {id} stops without a word");
            return Ok(log);
        }
        if round == ROUNDS {
            worker.complete().await?;
            return Ok(log);
        }
        let trained = train(id, &model);
        sleep(Duration::from_millis(if id == SLOW_CLIENT { 150 } else { 20 })).await;
        let receipt = table.push_pull(round, &trained, samples(id), &mut model).await?;
        if receipt.outcome == Outcome::Counted {
            log.counted.insert((round, id), receipt.counted);
        }
        round = receipt.version;
    }
}

/// Checks that a round's model is the weighted mean of exactly the clients listed.
fn check(log: &Log, round: u64) -> Result<()> {
    let told: Vec<_> = log.counted.range((round, 0)..(round + 1, 0)).collect();
    let clients: Vec<usize> = told.iter().map(|((_, client), _)| *client).collect();
    ensure!(clients.len() == THRESHOLD, "round {round} counted {clients:?}");
    ensure!(told.iter().all(|(_, list)| **list == clients), "the lists differ: {told:?}");

    let model = |version| log.models.get(&version).context("no client pulled a version");
    let total: f32 = clients.iter().copied().map(samples).sum();
    let mut mean = vec![0.0; LENGTH];
    for &client in &clients {
        for (mean, value) in mean.iter_mut().zip(train(client, model(round)?)) {
            *mean += value * samples(client) / total;
        }
    }
    let right = mean.iter().zip(model(round + 1)?).all(|(a, b)| (a - b).abs() < 1e-4);
    ensure!(right, "the model after round {round} is not the mean of {clients:?}");
    println!("round {round}: the model is the weighted mean of clients {clients:?}");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let (store, mut servers) = (MemoryStore::new(), Vec::new());
    for index in 0..SERVERS {
        let builder = Server::builder(index, SERVERS).workers(CLIENTS).interface("127.0.0.1");
        servers.push(builder.start(store.clone()).await?);
    }
    let clients: Vec<_> = (0..CLIENTS).map(|id| tokio::spawn(client(id, store.clone()))).collect();
    let mut all = Log::default();
    for client in clients {
        let log = client.await??;
        all.models.extend(log.models);
        all.counted.extend(log.counted);
    }
    for server in &servers {
        server.finished().await?;
    }
    (0..ROUNDS).try_for_each(|round| check(&all, round))
}

#[test]
fn each_round_is_the_weighted_mean_of_the_clients_listed() -> Result<()> {
    main()
}
