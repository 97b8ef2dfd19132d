use std::sync::Arc;
use std::time::Duration;

use allhands_rendezvous::{MemoryStore, Prefixed, Store, StoreErrorKind, conformance};

use crate::fails;

#[tokio::test]
async fn conforms() {
    conformance::check(&MemoryStore::new()).await;
}

#[tokio::test]
async fn a_prefixed_view_conforms() {
    conformance::check(&Prefixed::new(Arc::new(MemoryStore::new()), "job/1")).await;
}

#[tokio::test]
async fn prefixes_that_overlap_share_no_key() {
    let store = Arc::new(MemoryStore::new());
    let view = |prefix| Prefixed::new(store.clone(), prefix);
    view("a/b").set("c", b"1").await.unwrap();
    assert_eq!(view("a").get("b/c").await.unwrap(), None);
    assert_eq!(view("a%2Fb").get("c").await.unwrap(), None);
    assert_eq!(view("a/b").get("c").await.unwrap().unwrap(), b"1");
}

#[tokio::test]
async fn the_shortest_and_longest_timeouts_find_a_present_key() {
    let store = MemoryStore::new();
    store.set("key", b"1").await.unwrap();
    for timeout in [Duration::ZERO, Duration::MAX] {
        assert_eq!(store.wait(&["key"], timeout).await.unwrap(), [b"1"]);
    }
}

#[tokio::test]
async fn a_value_over_the_limit_is_refused() {
    fails(
        MemoryStore::new().set("key", &vec![0; (4 << 20) + 1]).await,
        StoreErrorKind::Invalid,
        &["4 MiB"],
    );
}
