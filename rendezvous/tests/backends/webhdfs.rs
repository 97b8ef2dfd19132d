//! What a one-node HDFS cannot show: failover, safe mode, and tokens.

use std::net::SocketAddr;
use std::time::Instant;

use allhands_rendezvous::StoreErrorKind::{Denied, Invalid, Unavailable};
use allhands_rendezvous::{open, retry};

use crate::fails;
use crate::support::{PATIENCE, in_child_with, mock, reply, reserve_port, silent_server};

fn exception(class: &str, message: &str) -> Option<Vec<u8>> {
    reply(403, format!(r#"{{"RemoteException":{{"exception":"{class}","message":"{message}"}}}}"#))
}

/// A NameNode whose every file holds the request that asked for it.
fn echoing_name_node() -> SocketAddr {
    let data_node = mock(|request| reply(200, request.target));
    mock(move |request| {
        Some(
            format!("HTTP/1.0 307 -\r\nLocation: http://{data_node}{}\r\n\r\n", request.target)
                .into(),
        )
    })
}

async fn read(url: &str) -> String {
    String::from_utf8(open(url, None).unwrap().get("key").await.unwrap().unwrap()).unwrap()
}

#[tokio::test]
async fn dead_and_standby_name_nodes_are_passed_over() {
    let (_port, dead) = reserve_port();
    let standby =
        mock(|_| exception("StandbyException", "Operation category READ is not supported"));
    let shown_a_token =
        mock(|_| exception("SecurityException", "Failed to obtain user: StandbyException"));
    let url =
        format!("webhdfs://ada@{dead},{standby},{shown_a_token},{}/a b/", echoing_name_node());
    assert_eq!(read(&url).await, "/webhdfs/v1/a%20b/key?op=OPEN&user.name=ada");
}

#[tokio::test]
async fn a_name_node_that_hung_is_not_asked_first_again() {
    let store =
        open(&format!("webhdfs://{},{}/a", silent_server(), echoing_name_node()), None).unwrap();
    retry(Instant::now(), || store.get("key")).await.unwrap_err();
    assert!(tokio::time::timeout(PATIENCE, store.get("key")).await.unwrap().unwrap().is_some());
}

#[tokio::test]
async fn safe_mode_is_a_passing_fault() {
    for class in ["SafeModeException", "RetriableException"] {
        let url = format!("webhdfs://{}/a", mock(move |_| exception(class, "wait")));
        fails(open(&url, None).unwrap().set("key", b"1").await, Unavailable, &[class]);
    }
}

#[tokio::test]
async fn the_user_comes_from_the_variable_unless_the_url_has_a_user_or_a_token() {
    if in_child_with(&[("HADOOP_USER_NAME", "a&b")]) {
        let url = format!("webhdfs://{}/a", echoing_name_node());
        assert!(read(&url).await.ends_with("?op=OPEN&user.name=a%26b"));
        assert!(read(&format!("{url}?user.name=ada")).await.ends_with("?op=OPEN&user.name=ada"));
        assert!(
            read(&format!("{url}?delegation=token")).await.ends_with("?op=OPEN&delegation=token")
        );
    }
}

#[tokio::test]
async fn a_refused_token_stays_out_of_the_error() {
    let node = mock(|request| exception("InvalidToken", &request.target));
    let store = open(&format!("webhdfs://{node}/a?delegation=hunter2"), None).unwrap();
    let text = fails(store.wait(&["key"], PATIENCE).await, Denied, &["InvalidToken"]);
    assert!(!text.contains("hunter2"), "{text}");
}

#[tokio::test]
async fn a_server_that_is_not_hadoop_is_not_taken_for_an_empty_one() {
    for status in [200, 404] {
        let store =
            open(&format!("webhdfs://{}/a", mock(move |_| reply(status, "<html>"))), None).unwrap();
        fails(store.wait(&["key"], PATIENCE).await, Invalid, &[]);
        fails(store.set("key", b"1").await, Invalid, &[]);
    }
}

#[tokio::test]
async fn a_gateway_that_serves_data_itself_is_named_as_unsupported() {
    let store = open(&format!("webhdfs://{}/a", mock(|_| reply(200, "1"))), None).unwrap();
    fails(store.get("key").await, Invalid, &["HttpFS"]);
}
