//! The parameter server.

use crate::{
    cluster::{OWNER, STRANGER, assert_fails, assert_succeeds, on_a_cluster},
    groups::open_store,
    programs::{DATA, TRAFFIC},
};

#[test]
#[ignore = "needs root"]
fn only_the_owners_workers_reach_a_server_and_its_tables_travel_encrypted() {
    on_a_cluster(|cluster| {
        let (_server, url) = open_store(cluster);
        let folder = cluster.folder("store", OWNER, 0o755);
        let strangers_home = cluster.home("strangers-home", STRANGER);
        // Only the open store needs a home.
        for (store, home) in [(url, cluster.home("home", OWNER)), (folder, String::new())] {
            let variables = |home| format!("ALLHANDS_STORE={store} {home}");
            let capture = cluster.capture();
            let mut server = cluster.start("server", OWNER, 0, &variables(&home));
            server.wait_for("serving");
            let mut stranger = cluster.start("worker", STRANGER, 1, &variables(&strangers_home));
            assert_fails(&mut stranger, &["ALLHANDS_SECRET"]);
            assert_succeeds(&mut cluster.start("worker", OWNER, 1, &variables(&home)));
            assert_succeeds(&mut server);
            assert!(!capture.holds(DATA, TRAFFIC));
        }
    });
}
