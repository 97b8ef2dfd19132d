//! Groups formed, or refused with a clear error, through stores that misbehave.

use std::sync::atomic::{AtomicUsize, Ordering};

use allhands::ErrorKind;
use allhands::rendezvous::{MemoryStore, Store, StoreError, async_trait};
use allhands::testing::Ranks;

use crate::{SIZE, form};

/// Like a client of a shared folder that has cached a file's absence.
struct Lagging {
    store: MemoryStore,
    sightings: AtomicUsize,
}

#[async_trait]
impl Store for Lagging {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.store.set(key, value).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        Ok(self
            .store
            .get(key)
            .await?
            .filter(|_| self.sightings.fetch_add(1, Ordering::Relaxed) >= 5))
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        self.store.delete(key).await
    }
}

#[test]
fn a_store_that_shows_values_late_forms_a_group() {
    let store = MemoryStore::new();
    Ranks::new(SIZE)
        .threads(move |rank| form(&rank, Lagging { store: store.clone(), sightings: 0.into() }));
}

#[test]
fn a_folder_that_cannot_be_made_fails_every_rank_with_its_path() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = format!("{}/store", file.path().display());
    Ranks::new(SIZE).threads(move |rank| {
        // Longer than the test's deadline, so only an immediate error passes.
        let builder = rank.builder().connect_timeout(std::time::Duration::from_secs(3600));
        let error = builder.blocking().connect(&*path).map(drop).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Store, "{error}");
        assert!(error.to_string().contains(&path), "{error}");
    });
}

#[cfg(feature = "http")]
mod http {
    use std::sync::Mutex;
    use std::time::Duration;

    use allhands::rendezvous::Server;

    use super::*;
    use crate::support::{mock, plain_server, reply, reserve_port, unreliable};

    fn server(secret: Option<&str>) -> Server {
        Server::start(([127, 0, 0, 1], 0).into(), secret).unwrap()
    }

    fn form_through(address: std::net::SocketAddr) {
        Ranks::new(SIZE).threads(move |rank| form(&rank, format!("http://{address}/scope")));
    }

    #[test]
    fn a_store_that_starts_late_forms_a_group() {
        let (_port, address) = reserve_port();
        let late = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(300));
            Server::start(address, None).unwrap()
        });
        form_through(address);
        late.join().unwrap();
    }

    #[test]
    fn groups_form_despite_503s_resets_and_lost_replies() {
        let server = server(None);
        let address = unreliable(server.address());
        for _ in 0..5 {
            form_through(address);
        }
    }

    #[test]
    fn groups_form_one_after_another_on_a_plain_server_that_never_deletes() {
        let address = plain_server(false);
        for _ in 0..3 {
            form_through(address);
        }
    }

    #[test]
    fn a_store_that_restarts_and_loses_the_record_forms_a_group() {
        // The first write is acknowledged, and then lost.
        let (server, lost) = (server(None), Mutex::new(false));
        form_through(mock(move |request| {
            if request.method == "PUT" && !std::mem::replace(&mut *lost.lock().unwrap(), true) {
                return reply(200, "");
            }
            request.forward(server.address())
        }));
    }

    #[test]
    fn a_store_that_drops_every_delete_forms_a_group() {
        let server = server(None);
        form_through(mock(move |request| {
            (request.method != "DELETE").then(|| request.forward(server.address()))?
        }));
    }

    #[test]
    fn a_store_that_stays_down_gives_every_rank_its_url_and_the_last_cause() {
        let url = format!("http://{}/scope", mock(|_| reply(503, "down for repairs")));
        Ranks::new(2).threads(move |rank| {
            let outcome =
                rank.builder().connect_timeout(Duration::from_secs(2)).blocking().connect(&*url);
            let text = outcome.map(drop).unwrap_err().to_string();
            assert!(text.contains(&url) && text.contains("down for repairs"), "{text}");
        });
    }

    #[test]
    fn the_groups_secret_opens_the_store_and_another_does_not() {
        let server = server(Some("right"));
        let url = server.url();
        Ranks::new(2).threads(move |rank| {
            let error =
                rank.builder().secret("hunter2").blocking().connect(&*url).map(drop).unwrap_err();
            let text = format!("{error} {error:?}");
            assert!(text.contains("ALLHANDS_SECRET") && !text.contains("hunter2"), "{text}");
            assert_eq!(rank.builder().secret("right").blocking().connect(&*url).unwrap().size(), 2);
        });
    }
}
