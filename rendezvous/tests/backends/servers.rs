//! The backends against real servers.

use allhands_rendezvous::StoreErrorKind::{Denied, Invalid, Unavailable};
use allhands_rendezvous::{conformance, open};

use crate::fails;
use crate::support::{
    AZURE, AZURITE_KEY, HDFS, MINIO, PATIENCE, REDIS, S3, SMALL_REDIS, TCPSTORE, WEBHDFS,
    azure_variables, in_child_with, reserve_port, s3_variables,
};

async fn conforms_at(url: &str) {
    conformance::check(&open(url, None).unwrap()).await;
}

async fn only_the_owner_may_write(url: &str) {
    open(url, None).unwrap().set("owned", b"1").await.unwrap();
    let store = open(&url.replace("tester@", "stranger@"), None).unwrap();
    fails(store.set("owned", b"2").await, Denied, &["Permission denied", "stranger"]);
}

/// "tester" is the superuser, whom no permission stops, so only our own check can refuse it a file.
async fn private_values_are_for_their_owner_alone(url: &str) {
    let protocol = url.split(':').next().unwrap();
    let folder = format!("/shared-{protocol}");
    let make = format!("http://127.0.0.1:29870/webhdfs/v1{folder}?op=MKDIRS&permission=777");
    let curl = ["--fail", "--silent", "--noproxy", "*", "-X", "PUT", &(make + "&user.name=tester")];
    assert!(std::process::Command::new("curl").args(curl).output().unwrap().status.success());
    let url = url.replace("/allhands tests", &folder);
    let shared = |user: &str| open(&url.replace("tester@", &format!("{user}@")), None).unwrap();
    let private = |user| shared(user).private_view().unwrap();

    private("ada").set("key", b"1").await.unwrap();
    assert_eq!(private("ada").get("key").await.unwrap().unwrap(), b"1");
    assert_eq!(private("ada").get("absent").await.unwrap(), None);
    fails(shared("eve").get("key").await, Denied, &["Permission denied"]);
    for other in ["eve", "tester"] {
        fails(private(other).get("key").await, Denied, &["another user (ada)", "ALLHANDS_SECRET"]);
    }
    shared("ada").set("key", b"2").await.unwrap();
    assert_eq!(shared("eve").get("key").await.unwrap().unwrap(), b"2");

    let in_new_folder = |user| open(&format!("{url}/new").replace("tester@", user), None).unwrap();
    in_new_folder("ada@").set("key", b"1").await.unwrap();
    fails(in_new_folder("eve@").get("key").await, Denied, &["Permission denied"]);
}

async fn a_file_is_no_folder(url: &str) {
    open(url, None).unwrap().set("file", b"1").await.unwrap();
    fails(
        open(&format!("{url}/file/folder"), None).unwrap().set("key", b"1").await,
        Invalid,
        &["directory"],
    );
}

mod hdfs {
    use super::*;

    #[tokio::test]
    #[ignore = "needs .ci/services/hdfs"]
    async fn conforms() {
        conforms_at(HDFS).await;
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/hdfs"]
    async fn keeps_private_values_private() {
        private_values_are_for_their_owner_alone(HDFS).await;
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/hdfs"]
    async fn a_forbidden_or_impossible_path_fails_at_once() {
        only_the_owner_may_write(HDFS).await;
        a_file_is_no_folder(HDFS).await;
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/hdfs"]
    async fn the_variables_give_the_user_and_a_name_service_with_a_dead_name_node() {
        let ((_port, dead), folder) = (reserve_port(), tempfile::tempdir().unwrap());
        let properties = [
            ("fs.defaultFS", "hdfs://cluster"),
            ("dfs.ha.namenodes.cluster", "a,b"),
            ("dfs.namenode.rpc-address.cluster.a", &dead.to_string()),
            ("dfs.namenode.rpc-address.cluster.b", "127.0.0.1:29000"),
        ]
        .map(|(name, value)| {
            format!("<property><name>{name}</name><value>{value}</value></property>")
        });
        let configuration = format!("<configuration>{}</configuration>", properties.concat());
        std::fs::write(folder.path().join("core-site.xml"), configuration).unwrap();
        if in_child_with(&[
            ("HADOOP_CONF_DIR", folder.path().to_str().unwrap()),
            ("HADOOP_USER_NAME", "tester"),
        ]) {
            open("hdfs://cluster/configured", None).unwrap().set("key", b"1").await.unwrap();
            assert_eq!(
                open("hdfs:///configured", None).unwrap().get("key").await.unwrap().unwrap(),
                b"1"
            );
        }
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    #[ignore = "needs .ci/services/hdfs"]
    async fn polling_leaks_no_descriptors() {
        if in_child_with(&[]) {
            let store = open(HDFS, None).unwrap();
            for _ in 0..200 {
                assert_eq!(store.get("absent").await.unwrap(), None);
            }
            assert!(std::fs::read_dir("/proc/self/fd").unwrap().count() < 100);
        }
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn its_thread_takes_no_signals() {
        if in_child_with(&[]) {
            let (_port, dead) = reserve_port();
            open(&format!("hdfs://{dead}/a"), None).unwrap().get("key").await.unwrap_err();
            crate::support::assert_blocks_signals("allhands-hdfs");
        }
    }

    #[tokio::test]
    async fn an_absent_server_is_a_passing_fault() {
        let (_port, dead) = reserve_port();
        fails(
            open(&format!("hdfs://{dead}/a"), None).unwrap().get("key").await,
            Unavailable,
            &["refused"],
        );
    }
}

mod webhdfs {
    use super::*;

    #[tokio::test]
    #[ignore = "needs .ci/services/hdfs"]
    async fn conforms() {
        conforms_at(WEBHDFS).await;
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/hdfs"]
    async fn keeps_private_values_private() {
        private_values_are_for_their_owner_alone(WEBHDFS).await;
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/hdfs"]
    async fn a_forbidden_or_impossible_path_fails_at_once() {
        only_the_owner_may_write(WEBHDFS).await;
        a_file_is_no_folder(WEBHDFS).await;
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/hdfs"]
    async fn shares_its_keys_with_the_native_client() {
        open(WEBHDFS, None).unwrap().set("Shared/key", b"1").await.unwrap();
        assert_eq!(open(HDFS, None).unwrap().get("Shared/key").await.unwrap().unwrap(), b"1");
    }
}

mod s3 {
    use super::*;

    #[tokio::test]
    #[ignore = "needs .ci/services/minio"]
    async fn conforms() {
        if in_child_with(&s3_variables(MINIO, "test-password")) {
            conforms_at(S3).await;
        }
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/minio"]
    async fn a_missing_bucket_fails_at_once() {
        if in_child_with(&s3_variables(MINIO, "test-password")) {
            fails(
                open("s3://missing/a", None).unwrap().wait(&["key"], PATIENCE).await,
                Invalid,
                &["NoSuchBucket"],
            );
        }
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/minio"]
    async fn a_wrong_key_fails_at_once() {
        if in_child_with(&s3_variables(MINIO, "hunter2")) {
            fails(
                open(S3, None).unwrap().wait(&["key"], PATIENCE).await,
                Denied,
                &["SignatureDoesNotMatch"],
            );
        }
    }
}

mod azure {
    use super::*;

    #[tokio::test]
    #[ignore = "needs .ci/services/azurite"]
    async fn conforms() {
        if in_child_with(&azure_variables(AZURITE_KEY)) {
            conforms_at(AZURE).await;
        }
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/azurite"]
    async fn a_missing_container_fails_at_once() {
        if in_child_with(&azure_variables(AZURITE_KEY)) {
            let store = open("az://missing/a", None).unwrap();
            fails(store.wait(&["key"], PATIENCE).await, Invalid, &["ContainerNotFound"]);
        }
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/azurite"]
    async fn a_wrong_key_fails_at_once() {
        if in_child_with(&azure_variables("hunter22")) {
            fails(open(AZURE, None).unwrap().wait(&["key"], PATIENCE).await, Denied, &["403"]);
        }
    }
}

mod redis {
    use super::*;

    #[tokio::test]
    #[ignore = "needs .ci/services/redis"]
    async fn conforms() {
        conforms_at(REDIS).await;
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/redis"]
    async fn a_wrong_or_missing_password_fails_at_once() {
        for (rest, cause) in [
            (":hunter2@127.0.0.1:26379", "WRONGPASS"),
            ("127.0.0.1:26379", "NOAUTH"),
            ("127.0.0.1:26379/1", "Authentication required"),
        ] {
            let outcome =
                open(&format!("redis://{rest}"), None).unwrap().wait(&["key"], PATIENCE).await;
            assert!(!fails(outcome, Denied, &[cause]).contains("hunter2"));
        }
    }

    #[tokio::test]
    #[ignore = "needs .ci/services/redis"]
    async fn a_server_with_no_room_for_a_client_is_a_passing_fault() {
        let store = open(&format!("redis://:test-password@{SMALL_REDIS}/1"), None).unwrap();
        let only_client = std::net::TcpStream::connect(SMALL_REDIS).unwrap();
        fails(store.get("key").await, Unavailable, &["maxclients"]);
        drop(only_client);
        let deadline = std::time::Instant::now() + PATIENCE;
        allhands_rendezvous::retry(deadline, || store.set("key", b"1")).await.unwrap();
    }

    #[tokio::test]
    async fn a_passing_fault_in_reply_to_auth_or_select_is_still_one() {
        for (user, refusal) in [
            (":password@", "ERR max number of clients reached"),
            ("", "BUSY Redis is busy running a script."),
        ] {
            let address = crate::support::listen(move |mut stream| {
                let replies = format!("-{refusal}\r\n").repeat(8);
                std::io::Write::write_all(&mut stream, replies.as_bytes())?;
                std::io::copy(&mut stream, &mut std::io::sink()).map(drop)
            });
            let store = open(&format!("redis://{user}{address}/1"), None).unwrap();
            fails(store.get("key").await, Unavailable, &[refusal.split_once(' ').unwrap().1]);
        }
    }

    #[tokio::test]
    async fn an_absent_server_is_a_passing_fault() {
        let (_port, dead) = reserve_port();
        fails(
            open(&format!("redis://{dead}"), None).unwrap().get("key").await,
            Unavailable,
            &["refused"],
        );
    }
}

mod tcpstore {
    use super::*;

    #[tokio::test]
    #[ignore = "needs .ci/services/tcpstore"]
    async fn conforms() {
        conforms_at(TCPSTORE).await;
    }
}
