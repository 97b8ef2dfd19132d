//! Forming a group: restarts, wrong ranks, addresses, ports and limits.

use crate::harness::{
    MOMENT, Member, assert_pass, assert_says, failure, free_ports, listeners, processes,
};
use crate::support::{await_cue, cue, eventually, limit_descriptors, meet};
use allhands::{
    ErrorKind, Group, Op, Transport,
    rendezvous::{self, MemoryStore, Store, StoreError, async_trait},
    testing::{Rank, Ranks},
};
use std::{
    env, fs, io,
    net::{Shutdown, TcpListener, TcpStream},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

/// For connects that are meant to time out.
const SHORT_WAIT: Duration = Duration::from_secs(3);

/// A real store whose reads are counted, and can be slow.
#[derive(Clone)]
struct Watched {
    store: Arc<dyn Store>,
    reads: Arc<AtomicUsize>,
    delay: Duration,
}

impl Watched {
    fn open(url: &str, delay: Duration) -> Self {
        Self { store: rendezvous::open(url, None).unwrap(), reads: Arc::default(), delay }
    }
}

#[async_trait]
impl Store for Watched {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.store.set(key, value).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.reads.fetch_add(1, SeqCst);
        tokio::time::sleep(self.delay).await;
        self.store.get(key).await
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        self.store.delete(key).await
    }
}

/// The names of the files under a folder, without those still being written.
fn files(folder: &Path) -> Vec<String> {
    let list = |entry: io::Result<fs::DirEntry>| match entry.unwrap().path() {
        path if path.is_dir() => files(&path),
        path => vec![path.file_name().unwrap().to_string_lossy().into_owned()],
    };
    let all = fs::read_dir(folder).into_iter().flatten().flat_map(list);
    all.filter(|name| !name.starts_with('.')).collect()
}

fn await_record(rank: &Rank) {
    eventually("rank 0's record", || !files(rank.store().as_ref()).is_empty());
}

#[test]
fn a_restarted_job_forms_despite_the_record_of_its_dead_run() {
    for (size, port_taken) in [("3", false), ("2", false), ("3", true)] {
        let body = |_| {
            let mut group = Member::from(allhands::blocking::Group::from_env().unwrap());
            let runs = call!(group.allgather_values(&env::var("RUN").unwrap())).unwrap();
            assert!(runs.iter().all(|run| *run == runs[0]), "{runs:?}");
        };
        Ranks::new(3).supervise(body, |launcher| {
            let (first, port) = (launcher.rank(0), *free_ports(1).start());
            let only_that_port = format!("{port}-{port}");
            let dead = launcher.env("ALLHANDS_PORTS", &only_that_port).start(0);
            await_record(&first);
            drop(dead);

            let mut ranks = Vec::new();
            let other = Rank::folder(&first).join("other");
            if port_taken {
                ranks.push(launcher.env("RUN", "other").env("ALLHANDS_STORE", &other).start(0));
                eventually("the other job's record", || !files(&other).is_empty());
            }
            launcher.env("ALLHANDS_PORTS", "32001-32700").env("RUN", "new");
            launcher.env("ALLHANDS_STORE", first.store()).env("ALLHANDS_SIZE", size);
            ranks.extend((1..size.parse().unwrap()).map(|rank| launcher.start(rank)));
            thread::sleep(Duration::from_secs(1));
            ranks.push(launcher.start(0));
            if port_taken {
                launcher.env("RUN", "other").env("ALLHANDS_STORE", &other);
                ranks.extend([launcher.start(1), launcher.start(2)]);
            }
            assert_pass(&mut ranks, &[]);
        });
    }
}

/// Connects as the given (rank, size) pairs, the first of them first, and returns each one's error.
fn misnumbered(claims: &'static [(usize, usize)]) -> Vec<allhands::Error> {
    Ranks::new(claims.len()).threads(move |rank| {
        let (claimed, size) = claims[rank.rank()];
        if rank.rank() > 0 {
            await_record(&rank);
            meet_others(&rank);
        }
        // The first hears when the others give up, however late a busy disk lets them start.
        let wait = if rank.rank() == 0 && claims.len() > 1 { 20 * SHORT_WAIT } else { SHORT_WAIT };
        let builder = Group::builder(claimed, size).interface("lo").connect_timeout(wait);
        failure(builder.blocking().connect(rank.store()))
    })
}

/// Keeps one rank from failing the job, and so removing its record, before the rest have seen it.
fn meet_others(rank: &Rank) {
    cue(rank, "seen-0");
    meet(rank, "seen");
}

#[test]
fn a_rank_that_comes_twice_is_named() {
    let errors = misnumbered(&[(0, 4), (1, 4), (1, 4), (2, 4)]);
    assert_says(&errors[0], &["rank 1", "twice"]);
}

#[test]
fn ranks_0_1_0_1_are_told_what_is_wrong() {
    let errors = misnumbered(&[(0, 4), (1, 4), (0, 4), (1, 4)]);
    let text = errors[0].to_string();
    assert!(text.contains("twice") || text.contains("ALLHANDS_JOB"), "{text}");
}

#[test]
fn a_second_job_under_the_same_name_is_told_to_pick_another() {
    assert_says(&misnumbered(&[(0, 2), (0, 2)])[1], &["ALLHANDS_JOB"]);
}

#[test]
fn sizes_that_disagree_are_both_shown() {
    for error in misnumbered(&[(0, 7), (1, 9)]) {
        assert_says(&error, &["rank 1", "size", "7", "9"]);
    }
}

#[test]
fn a_rank_outside_the_group_is_refused() {
    for (rank, size) in [(4, 4), (0, 0), (usize::MAX, 2), (0, usize::MAX)] {
        let error = failure(
            Group::builder(rank, size).interface("lo").blocking().connect(MemoryStore::new()),
        );
        assert_eq!(error.kind(), ErrorKind::Setting);
        assert_says(&error, &[&rank.max(size).to_string()]);
    }
}

#[test]
fn those_who_came_are_told_who_is_missing() {
    for error in misnumbered(&[(0, 5), (1, 5), (3, 5)]) {
        assert_eq!(error.culprits(), [2, 4], "{error}");
    }
    assert_eq!(misnumbered(&[(1, 2)])[0].culprits(), [0]);
}

#[test]
fn an_unknown_interface_is_answered_with_those_that_exist() {
    let error =
        failure(Group::builder(0, 2).interface("nosuch0").blocking().connect(MemoryStore::new()));
    assert_says(&error, &["nosuch0", "lo"]);
}

#[test]
fn a_group_on_loopback_listens_nowhere_else() {
    processes(2, &[], |rank| {
        let _group = rank.connect_blocking().unwrap();
        assert!(matches!(listeners()[..], [(address, _)] if address.is_loopback()));
        meet(&rank, "looked");
    });
}

#[test]
fn four_ports_do_for_four_ranks_again_and_again() {
    let ports = free_ports(4);
    Ranks::new(4).threads(move |rank| {
        for round in 0..3 {
            let builder = rank.builder().ports(ports.clone()).transport(Transport::Tcp);
            let mut group = builder.blocking().connect(rank.store()).unwrap();
            assert_eq!(group.allreduce_one(1, Op::Sum).unwrap(), 4);
            group.close().unwrap();
            meet(&rank, &round.to_string());
        }
    });
}

#[test]
fn three_ports_for_four_ranks_is_a_clear_error() {
    let ports = free_ports(3);
    let range = format!("{}-{}", ports.start(), ports.end());
    let errors = Ranks::new(4).threads(move |rank| {
        let builder = rank.builder().ports(ports.clone()).connect_timeout(SHORT_WAIT);
        failure(builder.blocking().connect(rank.store())).to_string()
    });
    assert!(errors.iter().any(|text| text.contains(&range) && text.contains("ALLHANDS_PORTS")));
}

/// Forwards a new port to `target` for good, and counts the connections.
fn forward(target: u16, connections: Arc<AtomicUsize>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for outer in listener.incoming().flatten() {
            let Ok(inner) = TcpStream::connect(("127.0.0.1", target)) else { continue };
            connections.fetch_add(1, SeqCst);
            let (outer, inner) = (Arc::new(outer), Arc::new(inner));
            for (from, to) in [(outer.clone(), inner.clone()), (inner, outer)] {
                thread::spawn(move || {
                    let _ = io::copy(&mut &*from, &mut &*to);
                    let _ = to.shutdown(Shutdown::Write);
                });
            }
        }
    });
    port
}

#[test]
fn ranks_behind_port_forwarders_are_reached_through_them() {
    let forwarded = Ranks::new(3).threads(|rank| {
        let (ports, connections) = (free_ports(1), Arc::new(AtomicUsize::new(0)));
        let outer = format!("127.0.0.1:{}", forward(*ports.start(), connections.clone()));
        let builder = rank.builder().ports(ports).advertise(&outer).transport(Transport::Tcp);
        Member::built(builder, &rank).assert_works();
        connections.load(SeqCst)
    });
    assert!(forwarded.iter().sum::<usize>() >= 3, "each pair must use one: {forwarded:?}");
}

#[test]
fn sixteen_jobs_share_a_store_fifty_times_over() {
    Ranks::new(32).threads(|rank| {
        let job = rank.rank() / 2;
        for round in 0..50 {
            let builder = Group::builder(rank.rank() % 2, 2).interface("lo");
            let mut group =
                builder.job(format!("job {job}/..")).blocking().connect(rank.store()).unwrap();
            assert_eq!(group.allgather_one([job, round]).unwrap(), [[job, round]; 2]);
        }
    });
}

#[test]
fn a_group_removes_its_own_keys_and_no_others() {
    Ranks::new(3).threads(|rank| {
        let store = Path::new(&rank.store()).to_owned();
        fs::write(store.join("theirs"), "kept").unwrap();
        rank.connect_blocking().unwrap().close().unwrap();
        meet(&rank, "closed");
        assert_eq!(files(&store), ["theirs"]);
    });
}

#[test]
fn too_few_descriptors_is_an_early_error_with_the_numbers() {
    Ranks::new(1).processes(|rank| {
        let limit = rustix::process::Rlimit { current: Some(61), maximum: Some(61) };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
        let error =
            failure(Group::builder(0, 160).interface("lo").blocking().connect(rank.store()));
        assert_says(&error, &["61", "ulimit"]);
    });
}

#[test]
fn a_hundred_and_sixty_ranks_start_together_over_tcp() {
    Ranks::new(160).deadline(Duration::from_secs(400)).processes(|rank| {
        limit_descriptors(None);
        let mut group = Member::built(rank.builder().transport(Transport::Tcp), &rank);
        assert_eq!(call!(group.allreduce_one(rank.rank(), Op::Sum)).unwrap(), 160 * 159 / 2);
    });
}

#[test]
fn each_of_256_ranks_reads_the_store_at_most_three_times() {
    Ranks::new(256).deadline(Duration::from_secs(400)).processes(|rank| {
        limit_descriptors(None);
        if rank.rank() > 0 {
            await_record(&rank);
        }
        let (store, began) = (Watched::open(&rank.store(), Duration::ZERO), Instant::now());
        Member::from(rank.builder().blocking().connect(store.clone()).unwrap()).assert_works();
        // For as long as ranks are missing, rank 0 looks for a rival. Its pauses take at least 1 s at
        // first, and grow by a quarter until they take at least 15 s.
        let waited = if rank.rank() == 0 { began.elapsed().as_secs_f64() } else { 0.0 };
        let earliest = (0..).scan(0.0, |time, look| {
            *time += 1.25f64.powi(look).min(15.0);
            Some(*time)
        });
        let looks = earliest.take_while(|&time| time <= waited).count();
        let reads = store.reads.load(SeqCst);
        assert!(reads <= 3 + looks && (reads > 0 || rank.rank() == 0), "{reads} reads");
    });
}

#[cfg(feature = "http")]
mod over_http {
    use super::*;
    use allhands::rendezvous::Server;

    #[test]
    fn ipv4_and_ipv6_ranks_meet_through_an_ipv6_store() {
        let server = Server::start("[::1]:0".parse().unwrap(), None).unwrap();
        let url = server.url();
        Ranks::new(3).threads(move |rank| {
            let builder = rank.builder().interface(["127.0.0.1", "::1"][rank.rank() % 2]);
            Member::from(builder.transport(Transport::Tcp).blocking().connect(&*url).unwrap())
                .assert_works();
        });
    }

    #[test]
    fn rank_0_may_host_the_store_and_exit_while_others_read_slowly() {
        processes(4, &[], |rank| {
            let note = rank.folder().join("url");
            let _server = (rank.rank() == 0).then(|| {
                let server = Server::start("127.0.0.1:0".parse().unwrap(), None).unwrap();
                fs::write(&note, server.url()).unwrap();
                cue(&rank, "serving");
                server
            });
            await_cue(&rank, "serving");
            let url = fs::read_to_string(&note).unwrap();
            let store = Watched::open(&url, MOMENT * rank.rank() as u32);
            let _group = rank.builder().blocking().connect(store).unwrap();
            std::process::exit(0);
        });
    }
}

#[test]
fn settings_in_code_add_to_those_of_the_launcher() {
    Ranks::new(2).processes(|rank| {
        let builder = allhands::Builder::from_env().timeout(Duration::from_millis(300));
        let mut group = builder.job("in code").blocking().form().unwrap();
        assert_eq!((group.rank(), group.size()), (rank.rank(), 2));
        if rank.rank() == 0 {
            assert_says(&failure(group.barrier()), &["300ms"]);
        }
        crate::support::meet(&rank, "done");
    });
}

#[test]
fn an_error_gives_its_source() {
    use std::error::Error;
    let error = failure(Group::builder(0, 2).interface("lo").blocking().connect("nonsense://"));
    assert!(error.source().unwrap().is::<allhands::rendezvous::StoreError>());
}

#[test]
fn any_number_of_streams_gives_right_results_and_ranks_must_agree_on_it() {
    for streams in [2, 3, 16] {
        Ranks::new(7).threads(move |rank| {
            let builder = rank.builder().transport(Transport::Tcp).streams(streams);
            let (mut group, me) = (Member::built(builder, &rank), rank.rank() as u32);
            for part in [65_528, 65_537, 200_003] {
                let input = Vec::from_iter((0..7 * part).map(|at| at * 8 + me));
                let mut output = vec![0; input.len()];
                call!(group.alltoall(&input, &mut output)).unwrap();
                assert!(
                    output
                        .iter()
                        .zip(0..)
                        .all(|(&got, at)| got == (me * part + at % part) * 8 + at / part)
                );
                call!(group.allreduce_into(&input, &mut output, allhands::Op::Sum)).unwrap();
                assert!(output.iter().zip(0..).all(|(&got, at)| got == at * 56 + 21));
            }
        });
    }
    for counts in [[1, 2], [0, 0], [17, 17]] {
        Ranks::new(2).threads(move |rank| {
            let builder = rank.builder().streams(counts[rank.rank()]);
            assert_says(&failure(builder.blocking().connect(rank.store())), &["ALLHANDS_STREAMS"]);
        });
    }
}
