//! The HTTP store's server, as other clients and strangers see it.

use std::io::{Read, Write};
use std::net::TcpStream;

use allhands_rendezvous::StoreErrorKind::Invalid;
use allhands_rendezvous::{Server, open};

use crate::fails;
use crate::support::{PATIENCE, exchange};

pub fn start(secret: Option<&str>) -> Server {
    Server::start(([127, 0, 0, 1], 0).into(), secret).unwrap()
}

/// Returns the status and the body of the reply to `request`.
fn ask(server: &Server, request: &str) -> (u16, String) {
    let reply = String::from_utf8(exchange(server.address(), request.as_bytes()).unwrap()).unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

#[tokio::test]
async fn speaks_the_plain_protocol() {
    let server = start(None);
    assert_eq!(ask(&server, "GET /scope/key HTTP/1.0\r\n\r\n").0, 404);
    assert_eq!(ask(&server, "PUT /scope/key HTTP/1.0\r\nContent-Length: 2\r\n\r\nhi").0, 200);
    assert_eq!(ask(&server, "GET /scope/key HTTP/1.0\r\n\r\n"), (200, "hi".to_owned()));
    let store = open(&format!("{}/scope", server.url()), None).unwrap();
    assert_eq!(store.get("key").await.unwrap().unwrap(), b"hi");
    assert_eq!(ask(&server, "DELETE /scope/key HTTP/1.0\r\n\r\n").0, 200);
    assert_eq!(ask(&server, "GET /scope/key HTTP/1.0\r\nPrefer: wait=soon\r\n\r\n").0, 404);
}

#[test]
fn takes_the_documented_token() {
    // printf 'allhands store token' | openssl dgst -sha256 -hmac secret
    let token = "5c71610e3cd05257fd00f64bd619508200175d30d5423ae7da340649945fbe54";
    let request = format!("GET / HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n");
    assert_eq!(ask(&start(Some("secret")), &request).0, 200);
    assert_eq!(ask(&start(Some("other")), &request).0, 401);
}

#[test]
fn refuses_what_is_malformed_or_over_a_limit() {
    let server = start(None);
    for (request, status) in [
        ("GET /key HTTP/1.0\r\n\r\n".to_owned(), 400),
        ("POST /scope/key HTTP/1.0\r\nContent-Length: 0\r\n\r\n".to_owned(), 405),
        ("PUT /scope/key HTTP/1.0\r\nContent-Length: 4194305\r\n\r\n".to_owned(), 413),
        (format!("GET /scope/{} HTTP/1.0\r\n\r\n", "k".repeat(1024)), 414),
        (format!("GET /scope/key HTTP/1.0\r\nPadding: {}", "x".repeat(20_000)), 431),
    ] {
        assert_eq!(ask(&server, &request).0, status);
    }
}

#[tokio::test]
async fn a_full_store_refuses_writes_until_a_key_is_deleted() {
    let server = start(None);
    let (store, value) = (open(&server.url(), None).unwrap(), vec![7; 4 << 20]);
    // The keys count too, so only 63 of the largest values fit in 256 MiB.
    for key in 0..63 {
        store.set(&key.to_string(), &value).await.unwrap();
    }
    fails(store.set("more", &value).await, Invalid, &["256 MiB"]);
    store.set("0", &value).await.unwrap();
    store.delete("1").await.unwrap();
    store.set("more", &value).await.unwrap();
}

#[tokio::test]
async fn strangers_are_dropped_and_hold_nobody_up() {
    let server = start(Some("secret"));
    let connect = || TcpStream::connect(server.address()).unwrap();
    let mut silent: Vec<_> = (0..300).map(|_| connect()).collect();
    connect().write_all(&[0xFF; 64]).unwrap();
    let store = open(&server.url(), Some("secret")).unwrap();
    store.set("key", b"1").await.unwrap();
    assert_eq!(store.get("key").await.unwrap().unwrap(), b"1");
    silent[0].set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_taken_port_is_an_error_with_the_address() {
    let server = start(None);
    let error = Server::start(server.address(), None).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::AddrInUse);
    assert!(error.to_string().contains(&server.address().to_string()), "{error}");
}

#[cfg(target_os = "linux")]
#[test]
fn its_thread_takes_no_signals() {
    if crate::support::in_child_with(&[]) {
        let _server = start(None);
        crate::support::assert_blocks_signals("allhands-store");
    }
}
