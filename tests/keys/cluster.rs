//! Two hosts that share a file system, and two users who start processes on them.
#![allow(unsafe_code)]

use crate::{
    capture::Capture,
    programs,
    support::network::{self, Network},
};
use allhands::testing::{Launcher, Process, Rank, Ranks};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use std::{
    env, fs,
    os::unix::fs::{PermissionsExt, chown},
    path::PathBuf,
};

pub const OWNER: u32 = 61_001;
pub const STRANGER: u32 = 61_002;
/// The variable that holds a process's whole environment, a `NAME=value` on each line.
const ENVIRONMENT: &str = "TEST_ENVIRONMENT";

pub struct Cluster<'a> {
    launcher: &'a mut Launcher,
    pub network: Network,
}

/// Runs `scenario` in the test's own process.
pub fn on_a_cluster(scenario: impl FnOnce(&mut Cluster)) {
    Ranks::new(1).supervise(become_process, |launcher| {
        let network = Network::new(2);
        let folder = launcher.env(network::VARIABLE, network.name()).rank(0).folder().to_owned();
        fs::set_permissions(folder, fs::Permissions::from_mode(0o1777)).unwrap();
        scenario(&mut Cluster { launcher, network });
    });
}

impl Cluster<'_> {
    /// A path on the shared file system.
    pub fn path(&self, name: &str) -> String {
        self.launcher.rank(0).folder().join(name).display().to_string()
    }

    /// Makes a folder that belongs to `user`, and returns its path.
    pub fn folder(&self, name: &str, user: u32, mode: u32) -> String {
        let path = self.path(name);
        fs::create_dir_all(&path).unwrap();
        chown(&path, Some(user), Some(user)).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        path
    }

    /// Makes a home folder, and returns the variable that names it.
    pub fn home(&self, name: &str, user: u32) -> String {
        format!("HOME={}", self.folder(name, user, 0o755))
    }

    /// Starts one of [`programs`], with the `NAME=value` words of `variables` and no others. Unless
    /// those name one, it has no home folder.
    pub fn start(&mut self, program: &str, user: u32, host: usize, variables: &str) -> Process {
        let basics = format!("PROGRAM={program} UID={user} HOST={host} HOME=/nonexistent");
        let mut environment = vec![format!("TMPDIR={}", self.path(""))];
        environment.extend([&basics, variables].join(" ").split_whitespace().map(String::from));
        self.launcher.env(ENVIRONMENT, environment.join("\n")).start(0)
    }

    pub fn capture(&self) -> Capture {
        Capture::start(&self.network)
    }

    /// Lets the programs that run until they are told to stop finish.
    pub fn stop_programs(&self) {
        crate::support::cue(&self.launcher.rank(0), "stop");
    }
}

/// The variables of a job that the user starts by hand.
pub fn by_hand(store: &str, rank: usize, size: usize) -> String {
    format!("ALLHANDS_STORE={store} ALLHANDS_RANK={rank} ALLHANDS_SIZE={size}")
}

#[track_caller]
pub fn assert_succeeds(process: &mut Process) {
    assert_eq!(process.wait_for("outcome: "), "success");
}

#[track_caller]
pub fn assert_fails(process: &mut Process, words: &[&str]) {
    let outcome = process.wait_for("outcome: ");
    assert!(outcome.starts_with("failure"), "{outcome}");
    assert!(words.iter().all(|word| outcome.contains(word)), "no {words:?} in: {outcome}");
}

/// The permission bits of a file.
pub fn mode(path: impl Into<PathBuf>) -> u32 {
    fs::metadata(path.into()).unwrap().permissions().mode() & 0o777
}

fn become_process(rank: Rank) {
    let network = Network::inherited();
    let environment = env::var(ENVIRONMENT).unwrap();
    // SAFETY: the process's other threads are blocked, and read no variables.
    unsafe {
        env::vars_os().for_each(|(name, _)| env::remove_var(name));
        for (name, value) in environment.lines().filter_map(|line| line.split_once('=')) {
            env::set_var(name, value);
        }
    }
    let number = |name| env::var(name).unwrap().parse::<u32>().unwrap();
    network.enter(number("HOST") as usize);
    let user = number("UID");
    // SAFETY: these take no pointer but a null one, for an empty list.
    let failures =
        unsafe { [libc::setgroups(0, std::ptr::null()), libc::setgid(user), libc::setuid(user)] };
    assert_eq!(failures, [0; 3], "only root can act as two users");
    // Otherwise its own files in /proc would belong to root, unlike those of a user's process.
    set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    match programs::run(&env::var("PROGRAM").unwrap(), &rank) {
        Ok(()) => println!("outcome: success"),
        Err(error) => println!("outcome: failure: {error}"),
    }
}
