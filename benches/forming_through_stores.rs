//! How long a job takes to form through slow stores, from starting its processes until every rank
//! has connected.
//!
//! `cargo bench --bench forming_through_stores -- [RANKS] [URL…]`
//!
//! It times a folder, and a folder that adds 200 ms to every call. Then it times the given URLs,
//! or, with the feature `full` and no URL, the HDFS that `.ci/services/hdfs` runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands::Op::Sum;
use allhands::rendezvous::{Store, StoreError, async_trait, open};
use allhands::testing::{Rank, Ranks};

const RUNS: usize = 5;
const DELAY: Duration = Duration::from_millis(200);
const HDFS: [&str; 2] =
    ["hdfs://tester@127.0.0.1:29000/bench", "webhdfs://tester@127.0.0.1:29870/bench"];

struct Slow(Arc<dyn Store>);

#[async_trait]
impl Store for Slow {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        tokio::time::sleep(DELAY).await;
        self.0.set(key, value).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        // The delay comes last, which is the worse case: the answer is already out of date.
        let value = self.0.get(key).await;
        tokio::time::sleep(DELAY).await;
        value
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        tokio::time::sleep(DELAY).await;
        self.0.delete(key).await
    }
}

fn measure(name: &str, size: usize, store: impl Fn(&Rank) -> Arc<dyn Store> + Sync) {
    let body = |rank: Rank| {
        let mut group =
            rank.builder().blocking().connect(store(&rank)).expect("the group did not form");
        println!("formed");
        assert_eq!(group.allreduce_one(1usize, Sum).expect("the allreduce failed"), size);
    };
    Ranks::new(size).deadline(Duration::from_secs(600)).supervise(body, |launcher| {
        let mut times = [(); RUNS].map(|()| {
            let start = Instant::now();
            let mut processes = launcher.start_all();
            for process in &mut processes {
                process.wait_for("formed");
            }
            let time = start.elapsed().as_secs_f64();
            assert!(processes.iter_mut().all(|process| process.wait().success()));
            time
        });
        times.sort_by(f64::total_cmp);
        println!(
            "{size} ranks: median {:.2} s, worst {:.2} s through {name}",
            times[RUNS / 2],
            times[RUNS - 1]
        );
    });
}

fn main() -> Result<(), StoreError> {
    let (mut size, mut stores) = (64, Vec::new());
    // Cargo adds --bench.
    for argument in std::env::args().skip(1).filter(|argument| !argument.starts_with("--")) {
        match argument.parse() {
            Ok(ranks) => size = ranks,
            Err(_) => stores.push(open(&argument, None)?),
        }
    }
    if stores.is_empty() && cfg!(feature = "full") {
        stores = HDFS.iter().map(|url| open(url, None)).collect::<Result<_, _>>()?;
    }

    let folder = |rank: &Rank| open(&rank.store(), None).expect("the folder has a valid path");
    measure("a folder", size, folder);
    measure("a folder that adds 200 ms to every call", size, |rank| Arc::new(Slow(folder(rank))));
    for store in stores {
        measure(&store.location(), size, |_| store.clone());
    }
    Ok(())
}
