//! Every backend against the conformance suite, and against faults.

use allhands_rendezvous::{MemoryStore, conformance, open_folder};

#[tokio::test]
async fn the_memory_store_conforms() {
    conformance::check(&MemoryStore::new()).await;
}

#[tokio::test]
async fn the_file_store_conforms() {
    let folder = tempfile::tempdir().unwrap();
    conformance::check(&open_folder(folder.path().join("a/b")).unwrap()).await;
}

#[cfg(feature = "http")]
#[tokio::test]
async fn the_http_store_conforms() {
    let server = allhands_rendezvous::Server::start(([127, 0, 0, 1], 0).into(), Some("s")).unwrap();
    conformance::check(&allhands_rendezvous::open(&server.url(), Some("s")).unwrap()).await;
}
