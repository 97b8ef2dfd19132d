//! A job that meets in a bucket of MinIO.

use crate::{
    cluster::{OWNER, assert_succeeds, by_hand, on_a_cluster},
    programs::{DATA, TRAFFIC},
    support::network::ROUTER,
};
use std::{
    io,
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

#[allow(dead_code, reason = "the stores' own tests use the rest")]
#[path = "../../rendezvous/tests/backends/support.rs"]
mod stores;

/// Passes each connection on to MinIO, which listens on this machine's loopback.
fn forward(listener: TcpListener) {
    for client in listener.incoming().flatten() {
        let server = TcpStream::connect(stores::MINIO.trim_start_matches("http://")).unwrap();
        let copies = (client.try_clone().unwrap(), server.try_clone().unwrap());
        for (mut from, mut to) in [copies, (server, client)] {
            thread::spawn(move || {
                let _ = io::copy(&mut from, &mut to);
                let _ = to.shutdown(Shutdown::Write);
            });
        }
    }
}

#[test]
#[ignore = "needs root and .ci/services/minio"]
fn a_bucket_needs_no_home() {
    on_a_cluster(|cluster| {
        let listener = cluster.network.on_router(|| TcpListener::bind((ROUTER, 0)).unwrap());
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        thread::spawn(|| forward(listener));
        let credentials = stores::s3_variables(&endpoint, "test-password");
        let credentials = credentials.iter().map(|(name, value)| format!("{name}={value}"));
        let credentials = Vec::from_iter(credentials).join(" ");
        let store = "s3://allhands/keys";
        let capture = cluster.capture();
        let mut ranks = [0, 1].map(|rank| {
            cluster.start(
                "train",
                OWNER,
                rank,
                &format!("{} {credentials}", by_hand(store, rank, 2)),
            )
        });
        ranks.iter_mut().for_each(assert_succeeds);
        assert!(!capture.holds(DATA, TRAFFIC));
    });
}
