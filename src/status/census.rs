//! The rank that was asked gathers the answers of all.

use super::{Answer, Findings, Process, Question, SERVICE, Terms, desk, put};
use crate::{monitor::Monitor, runtime::roster::Member};
use allhands_transports::host;
use futures_util::{StreamExt, future::join_all, stream};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    sync::SetOnce,
    time::{timeout, timeout_at},
};

/// The least and the most ranks that are dialled at once.
const DIALS: (u64, u64) = (8, 256);
const MOST_PATIENCE: Duration = Duration::from_secs(60);

pub(super) async fn take(monitor: &Arc<Monitor>, terms: Terms) -> Findings {
    let members = &monitor.roster.members;
    let (answers, ended) = (Mutex::new(BTreeMap::new()), SetOnce::new());
    let direct = async {
        let ranks = Vec::from_iter(0..members.len());
        gather(monitor, &ranks, terms, |rank, answer| drop(answers.lock().insert(rank, answer)))
            .await;
        let _ = ended.set(());
    };
    // A second way tells a rank that has stopped from a link that is cut.
    let indirect = async {
        let _ = timeout(terms.patience / 3, ended.wait()).await;
        let (missing, relays) = {
            let answers = answers.lock();
            let is_missing = |rank: &usize| {
                matches!(answers.get(rank), None | Some(Answer::Mute(_) | Answer::Unasked))
            };
            let can_relay = |rank: &usize| {
                matches!(answers.get(rank), Some(Answer::Snapshot(..)))
                    && members[*rank].place != members[monitor.rank].place
            };
            let mut relays = (0..members.len()).filter(can_relay);
            (
                // The direct dials go upwards, and may all be held up by the same frozen ranks.
                Vec::from_iter((0..members.len()).rev().filter(is_missing)),
                [relays.next(), relays.next_back()],
            )
        };
        let (deadline, patience) =
            (deadline(terms) - terms.patience.min(MOST_PATIENCE) / 3, terms.patience / 2);
        let question =
            Question::Ranks(monitor.roster.id, missing.clone(), Terms { patience, ..terms });
        let relays = relays.into_iter().flatten().filter(|_| !missing.is_empty());
        let relayed = join_all(relays.map(|rank| ask(monitor, rank, &question, deadline))).await;
        Vec::from_iter(relayed.into_iter().flatten().flat_map(|it| missing.iter().copied().zip(it)))
    };
    let ((), indirect) = tokio::join!(direct, indirect);
    let (mut answers, mut relayed) = (answers.into_inner(), Vec::new());
    for (rank, answer) in indirect {
        match (&answers[&rank], &answer) {
            (Answer::Mute(_), Answer::Snapshot(..)) => relayed.push(rank),
            (Answer::Unasked, _) => {}
            _ => continue,
        }
        answers.insert(rank, answer);
    }
    relayed.sort_unstable();
    let process = |it: &Member| Process {
        host: it.host.clone(),
        pid: it.pid,
        socket: it.contact.socket_name(),
    };
    Findings::Formed {
        ranks: members.iter().map(process).zip(answers.into_values()).collect(),
        relayed,
    }
}

/// The answers of `ranks`, in their order.
pub(super) async fn ask_ranks(
    monitor: &Arc<Monitor>,
    ranks: &[usize],
    terms: Terms,
) -> Vec<Answer> {
    let mut answers = BTreeMap::new();
    if ranks.iter().all(|&rank| rank < monitor.roster.members.len()) {
        gather(monitor, ranks, terms, |rank, answer| drop(answers.insert(rank, answer))).await;
    }
    ranks.iter().filter_map(|rank| answers.remove(rank)).collect()
}

fn deadline(terms: Terms) -> Instant {
    Instant::now() + terms.patience.min(MOST_PATIENCE)
}

async fn gather(
    monitor: &Arc<Monitor>,
    ranks: &[usize],
    terms: Terms,
    mut take: impl FnMut(usize, Answer),
) {
    let deadline = deadline(terms);
    let gone =
        |rank| Some(if monitor.has_said_goodbye(rank)? { Answer::Left } else { Answer::Exited });
    let one = async |rank: usize| {
        if rank == monitor.rank {
            return (rank, desk::answer(monitor, terms).await);
        } else if let Some(answer) = gone(rank) {
            return (rank, answer);
        }
        let question = Question::Ranks(monitor.roster.id, vec![rank], terms);
        let is_late = Instant::now() + terms.patience.min(MOST_PATIENCE) / 4 > deadline;
        let answer = ask(monitor, rank, &question, deadline).await.map(|mut it| it.pop());
        let silence = |cause| if is_late { Answer::Unasked } else { Answer::Mute(cause) };
        let answer = answer.unwrap_or_else(|cause| gone(rank).or(Some(silence(cause))));
        (rank, answer.unwrap_or(Answer::Elsewhere))
    };
    // The job needs its descriptors more, and a dial takes one for each of the peer's addresses.
    let (open, allowed) = if ranks.len() as u64 > DIALS.0 { host::descriptors() } else { (0, 0) };
    let at_once = (allowed.saturating_sub(open) / 8).clamp(DIALS.0, DIALS.1) as usize;
    let asking = Vec::from_iter(ranks.iter().map(|&rank| Box::pin(one(rank))));
    let mut answers = stream::iter(asking).buffer_unordered(at_once);
    while let Some((rank, answer)) = answers.next().await {
        take(rank, answer);
    }
}

async fn ask(
    monitor: &Monitor,
    rank: usize,
    question: &Question,
    deadline: Instant,
) -> Result<Vec<Answer>, String> {
    let (endpoint, contact) = (&monitor.endpoint, &monitor.roster.members[rank].contact);
    let asking = async {
        if contact.has_socket
            && contact.is_beside(endpoint.contact())
            && let Ok(stream) = endpoint.dial_local(contact, SERVICE, monitor.rank).await
        {
            return put(stream, question).await.map_err(|error| error.to_string());
        }
        let dialled = Box::pin(endpoint.dial_once(contact, SERVICE, monitor.rank, deadline)).await;
        let stream = dialled.map_err(|error| error.to_string())?;
        put(stream, question).await.map_err(|error| error.to_string())
    };
    timeout_at(deadline.into(), asking).await.unwrap_or_else(|_| Err("no answer in time".into()))
}
