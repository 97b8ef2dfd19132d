//! Real groups, formed through each store and through stores that misbehave.

mod faults;
#[cfg(feature = "full")]
mod servers;
#[allow(dead_code, reason = "the stores' own tests use the rest")]
#[path = "../../rendezvous/tests/backends/support.rs"]
mod support;

use std::sync::{Arc, Mutex};

use allhands::Op::Sum;
use allhands::rendezvous::{MemoryStore, Store, StoreError, async_trait, open};
use allhands::testing::{Launcher, Rank, Ranks, block_on};

const SIZE: usize = 4;

/// Forms the group through `store`, and checks that all ranks are in it.
fn form(rank: &Rank, store: impl allhands::IntoStore) {
    let mut group = rank.builder().job("Job: 1/2 ü?").blocking().connect(store).unwrap();
    assert_eq!(group.allreduce_one(1u32 << rank.rank(), Sum).unwrap(), (1 << rank.size()) - 1);
    group.close().unwrap();
}

/// Prints when it has written or found a value, and remembers what it wrote.
struct Watched {
    store: Arc<dyn Store>,
    written: Mutex<Vec<String>>,
}

#[async_trait]
impl Store for Watched {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.written.lock().unwrap().push(key.to_owned());
        self.store.set(key, value).await.inspect(|()| println!("wrote"))
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let value = self.store.get(key).await?;
        Ok(value.inspect(|_| println!("found")))
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        self.store.delete(key).await
    }
}

/// Runs a job of real processes through a store, then kills a second run that has written its
/// record, and runs a third whose other ranks read that record before rank 0 starts.
///
/// `provide` runs in the test's own process, and returns the URL and whatever keeps it working.
fn forms_and_recovers<T>(provide: impl FnOnce(&Launcher) -> (String, T)) {
    let body = |rank: Rank| {
        let store = open(&std::env::var("STORE_URL").unwrap(), None).unwrap();
        let watched = Arc::new(Watched { store, written: Mutex::default() });
        form(&rank, watched.clone() as Arc<dyn Store>);
        for key in watched.written.lock().unwrap().iter() {
            assert_eq!(block_on(watched.get(key)).unwrap(), None, "{key} was left behind");
        }
    };
    Ranks::new(SIZE).supervise(body, |launcher| {
        let (url, _server) = provide(launcher);
        launcher.env("STORE_URL", url);
        for mut process in launcher.start_all() {
            assert!(process.wait().success());
        }

        let mut doomed = launcher.start(0);
        doomed.wait_for("wrote");
        doomed.kill();

        let mut processes: Vec<_> = (1..SIZE).map(|rank| launcher.start(rank)).collect();
        for process in &mut processes {
            process.wait_for("found");
        }
        processes.push(launcher.start(0));
        for mut process in processes {
            assert!(process.wait().success());
        }
    });
}

#[test]
fn threads_form_a_group_through_memory() {
    let store = MemoryStore::new();
    Ranks::new(SIZE).threads(move |rank| form(&rank, store.clone()));
}

#[test]
fn a_folder_forms_a_group_even_after_a_kill() {
    forms_and_recovers(|launcher| {
        (format!("file://{}/absent/at first", launcher.rank(0).store()), ())
    });
}

#[cfg(feature = "http")]
#[test]
fn the_http_store_forms_a_group_even_after_a_kill() {
    forms_and_recovers(|_| {
        let server = allhands::rendezvous::Server::start("[::1]:0".parse().unwrap(), None).unwrap();
        (server.url(), server)
    });
}
