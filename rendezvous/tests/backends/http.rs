//! The HTTP store's client.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use allhands_rendezvous::StoreErrorKind::{Denied, Invalid, TimedOut, Unavailable};
use allhands_rendezvous::{Server, StoreError, conformance, open, retry};

use crate::fails;
use crate::server::start;
use crate::support::{
    PATIENCE, in_child_with, mock, plain_server, reply, reserve_port, unreliable,
};

#[tokio::test]
async fn conforms() {
    let server = start(Some("secret"));
    conformance::check(&open(&server.url(), Some("secret")).unwrap()).await;
}

#[tokio::test]
async fn conforms_over_ipv6() {
    let server = Server::start("[::1]:0".parse().unwrap(), None).unwrap();
    conformance::check(&open(&format!("{}/scope/", server.url()), None).unwrap()).await;
}

#[tokio::test]
async fn conforms_against_a_plain_server() {
    conformance::check(&open(&format!("http://{}", plain_server(true)), Some("secret")).unwrap())
        .await;
}

#[tokio::test]
async fn conforms_despite_503s_resets_and_lost_replies() {
    let server = start(None);
    conformance::check(&open(&format!("http://{}", unreliable(server.address())), None).unwrap())
        .await;
}

#[tokio::test]
async fn scopes_share_no_key() {
    let server = start(None);
    let scope = |name| open(&format!("{}/{name}", server.url()), None).unwrap();
    scope("a").set("key", b"1").await.unwrap();
    assert_eq!(scope("b").get("key").await.unwrap(), None);
}

#[tokio::test]
async fn a_wait_outlasts_a_late_start_and_a_restart_on_the_same_port() {
    let (_port, address) = reserve_port();
    let store = open(&format!("http://{address}"), None).unwrap();
    fails(store.get("key").await, Unavailable, &["refused"]);
    let serve = async {
        let pause = || tokio::time::sleep(Duration::from_millis(100));
        pause().await;
        let first = Server::start(address, None).unwrap();
        store.set("other", b"1").await.unwrap();
        pause().await;
        drop(first);
        // A child that another test is just starting may hold the old listener for a moment.
        let restart = || async {
            Server::start(address, None).map_err(|error| StoreError::new(Unavailable, error))
        };
        let second = retry(Instant::now() + PATIENCE, restart).await.unwrap();
        store.set("key", b"1").await.unwrap();
        second
    };
    let (values, _server) = tokio::join!(store.wait(&["key"], PATIENCE), serve);
    assert_eq!(values.unwrap(), [b"1"]);
}

#[tokio::test]
async fn a_wait_is_a_long_poll() {
    let server = start(None);
    let (upstream, requests) = (server.address(), Arc::new(AtomicUsize::new(0)));
    let counter = requests.clone();
    let counting = mock(move |request| {
        counter.fetch_add(1, Ordering::Relaxed);
        request.forward(upstream)
    });
    let (reader, writer) =
        (open(&format!("http://{counting}"), None).unwrap(), open(&server.url(), None).unwrap());
    let write = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        writer.set("key", b"1").await
    };
    tokio::try_join!(reader.wait(&["key"], PATIENCE), write).unwrap();
    assert!(requests.load(Ordering::Relaxed) <= 3);
}

#[tokio::test]
async fn the_final_error_has_the_url_and_the_last_cause() {
    let url = format!("http://{}/scope", mock(|_| reply(503, "down for repairs")));
    let store = open(&url, None).unwrap();
    let outcome =
        retry(Instant::now() + Duration::from_millis(200), || store.set("key", b"1")).await;
    fails(outcome, TimedOut, &[&url, "503", "down for repairs"]);
}

#[tokio::test]
async fn a_wrong_or_missing_secret_is_denied_at_once() {
    let server = start(Some("right"));
    for secret in [None, Some("hunter2")] {
        let store = open(&server.url(), secret).unwrap();
        fails(store.wait(&["key"], PATIENCE).await, Denied, &["ALLHANDS_SECRET"]);
        fails(store.set("key", b"1").await, Denied, &["401"]);
        fails(store.delete("key").await, Denied, &["401"]);
    }
}

#[tokio::test]
async fn a_token_that_the_server_echoes_stays_out_of_the_error() {
    let echo = mock(|request| reply(403, &request.headers["authorization"]));
    fails(
        open(&format!("http://{echo}"), Some("secret")).unwrap().get("key").await,
        Denied,
        &["Bearer ***"],
    );
}

#[tokio::test]
async fn a_short_endless_or_redirecting_reply_is_never_a_value() {
    let replies = [
        (b"HTTP/1.0 200 OK\r\nContent-Length: 9\r\n\r\nhalf".to_vec(), Unavailable),
        ([b"HTTP/1.0 200 OK\r\n\r\n", &vec![0; 5 << 20][..]].concat(), Invalid),
        (b"HTTP/1.0 302 Found\r\nLocation: /login\r\n\r\n".to_vec(), Invalid),
    ];
    for (bytes, kind) in replies {
        let url = format!("http://{}", mock(move |_| Some(bytes.clone())));
        fails(open(&url, None).unwrap().get("key").await, kind, &[&url]);
    }
}

#[tokio::test]
async fn proxy_variables_and_missing_certificates_do_not_matter() {
    let (_port, address) = reserve_port();
    let proxy = &*format!("http://{address}");
    let variables = [
        ("http_proxy", proxy),
        ("HTTP_PROXY", proxy),
        ("ALL_PROXY", proxy),
        ("SSL_CERT_FILE", "absent"),
    ];
    if in_child_with(&variables) {
        let server = start(None);
        open(&server.url(), None).unwrap().set("key", b"1").await.unwrap();
    }
}

#[test]
fn one_store_serves_a_second_runtime_while_the_first_is_idle() {
    let server = start(None);
    let store = open(&server.url(), None).unwrap();
    let runtimes = [(); 2]
        .map(|()| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    runtimes[0].block_on(store.set("key", b"1")).unwrap();
    let read =
        runtimes[1].block_on(async { tokio::time::timeout(PATIENCE, store.get("key")).await });
    assert_eq!(read.unwrap().unwrap().unwrap(), b"1");
}
