use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use allhands_rendezvous::StoreErrorKind::Invalid;
use allhands_rendezvous::{conformance, open, open_folder};
use tempfile::tempdir;

use crate::fails;
use crate::support::{PATIENCE, in_child_under, in_child_with};

#[tokio::test]
async fn conforms_in_an_absent_folder_and_leaves_nothing_behind() {
    let root = tempdir().unwrap();
    let folder = root.path().join("a/b");
    conformance::check(&open_folder(&folder).unwrap()).await;
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn files_are_as_private_as_their_folder_and_private_values_always_are() {
    let root = tempdir().unwrap();
    let mode = |name| fs::metadata(root.path().join(name)).unwrap().permissions().mode() & 0o777;
    let store = open_folder(root.path().join("a/b")).unwrap();
    store.set("key", b"1").await.unwrap();
    assert_eq!(["a", "a/b", "a/b/key"].map(mode), [0o700, 0o700, 0o600]);

    fs::set_permissions(root.path().join("a/b"), fs::Permissions::from_mode(0o750)).unwrap();
    // The user's umask still applies.
    fs::write(root.path().join("usual"), "").unwrap();
    store.set("key", b"1").await.unwrap();
    assert_eq!(mode("a/b/key"), 0o640 & mode("usual"));
    let private = store.private_view().unwrap();
    private.set("key", b"1").await.unwrap();
    assert_eq!(mode("a/b/key"), 0o600);
    conformance::check(&private).await;
}

#[tokio::test]
async fn a_link_or_a_file_that_others_can_change_is_no_private_value() {
    let root = tempdir().unwrap();
    let store = open_folder(&root).unwrap().private_view().unwrap();
    store.set("key", b"1").await.unwrap();
    symlink("key", root.path().join("link")).unwrap();
    fails(store.get("link").await, Invalid, &["symbolic link"]);
    fs::set_permissions(root.path().join("key"), fs::Permissions::from_mode(0o660)).unwrap();
    assert_eq!(store.get("key").await.unwrap(), None);
    fs::set_permissions(root.path().join("key"), fs::Permissions::from_mode(0o644)).unwrap();
    fs::set_permissions(&root, fs::Permissions::from_mode(0o770)).unwrap();
    assert_eq!(store.get("key").await.unwrap(), None);
}

#[tokio::test]
async fn a_path_and_its_urls_name_the_same_folder() {
    let root = tempdir().unwrap();
    let path = format!("{}/a b#?@", root.path().display());
    open(&path, None).unwrap().set("key", b"1").await.unwrap();
    let encoded = path.replace(' ', "%20");
    for url in
        [format!(" FILE://{path}/\n"), format!("file://localhost{encoded}"), format!("file:{path}")]
    {
        assert_eq!(open(&url, None).unwrap().get("key").await.unwrap().unwrap(), b"1", "{url}");
    }
}

#[tokio::test]
async fn a_relative_path_survives_a_change_of_directory() {
    if in_child_with(&[]) {
        let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
        std::env::set_current_dir(&first).unwrap();
        let store = open("store", None).unwrap();
        std::env::set_current_dir(&second).unwrap();
        store.set("key", b"1").await.unwrap();
        assert_eq!(fs::read(first.path().join("store/key")).unwrap(), b"1");
    }
}

#[tokio::test]
async fn a_folder_that_cannot_be_made_fails_writers_and_readers_at_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = format!("{}/store", file.path().display());
    let store = open(&path, None).unwrap();
    fails(store.set("key", b"1").await, Invalid, &[&path]);
    fails(store.wait(&["key"], PATIENCE).await, Invalid, &[&path]);
}

/// Permissions would not stop a test that runs as root, but nobody can make a file in /proc.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_unwritable_folder_fails_writers_and_readers_at_once() {
    let store = open("/proc/self", None).unwrap();
    let errors = [
        store.set("key", b"1").await.unwrap_err(),
        store.wait(&["key"], PATIENCE).await.unwrap_err(),
    ];
    for error in errors {
        assert!(
            matches!(error.kind(), Invalid | allhands_rendezvous::StoreErrorKind::Denied),
            "{error}"
        );
        assert!(error.to_string().contains("/proc/self"), "{error}");
    }
}

#[tokio::test]
async fn a_huge_file_or_a_folder_under_a_key_is_refused() {
    let root = tempdir().unwrap();
    fs::File::create(root.path().join("huge")).unwrap().set_len(1 << 30).unwrap();
    fs::create_dir(root.path().join("folder")).unwrap();
    let store = open_folder(&root).unwrap();
    fails(store.get("huge").await, Invalid, &["4 MiB"]);
    fails(store.get("folder").await, Invalid, &["not a file"]);
}

/// Runs the current test again with each `fsync` failing as `errno`. Returns true in that child.
/// The parent gets the calls that the child made on its files.
fn with_failing_sync(errno: &str) -> (bool, String) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let (inject, path) = (format!("--inject=fsync:error={errno}"), log.path().to_str().unwrap());
    let strace = ["strace", "-fyo", path, "--trace=fsync,close,/^rename", &inject];
    (in_child_under(&strace, &[]), fs::read_to_string(path).unwrap())
}

#[tokio::test]
#[ignore = "needs strace, which .ci/services/test-stores installs"]
async fn a_quota_that_shows_only_on_syncing_fails_the_write_and_publishes_nothing() {
    if with_failing_sync("EDQUOT").0 {
        let root = tempdir().unwrap();
        fails(open_folder(&root).unwrap().set("key", b"1").await, Invalid, &["uota"]);
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}

#[tokio::test]
#[ignore = "needs strace, which .ci/services/test-stores installs"]
async fn a_mount_that_refuses_to_sync_works_and_files_are_closed_before_they_are_renamed() {
    let (is_child, log) = with_failing_sync("EINVAL");
    if is_child {
        let root = tempdir().unwrap();
        let store = open_folder(root.path().join("traced")).unwrap();
        store.set("key", b"1").await.unwrap();
        assert_eq!(fs::read(root.path().join("traced/key")).unwrap(), b"1");
    } else {
        let on_files = log.lines().filter(|line| line.contains("/traced/"));
        let calls: Vec<_> =
            on_files.map(|line| &line.split_whitespace().nth(1).unwrap()[..5]).collect();
        assert_eq!(calls[..3], ["fsync", "close", "renam"], "{log}");
    }
}
