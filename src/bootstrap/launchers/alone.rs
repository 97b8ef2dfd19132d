//! Keeps a process from running as a group of one when its variables say that it has peers.

use super::{ALLHANDS, Launch, Variables, families};
use crate::types::error::{Error, ErrorKind};

/// Counts of processes or nodes that come from a launcher whose rank variable we do not read. The
/// `PET_` one holds torchrun's options, as Kubeflow passes them.
const OTHER_COUNTS: [&str; 2] = ["LOCAL_WORLD_SIZE", "PET_NNODES"];

/// Fails if the process is about to be a group of one by accident. `launch` is what was detected.
pub(super) fn check(variables: &Variables, launch: Option<&Launch>) -> crate::Result<()> {
    if let Some(launch) = launch {
        // A scheduler may start one task that goes on to start the real ranks. Any other launcher
        // that gives a size has been asked for that size.
        let is_scheduler = families().any(|it| it.name == launch.family && it.scheduler);
        if launch.size > 1 || !is_scheduler {
            return Ok(());
        }
    }
    let cause = count_without_rank(variables).or_else(|| {
        let has_store = launch.is_none() && variables.any(&["ALLHANDS_STORE"]);
        // The URL may hold a password, so the message leaves it out.
        has_store.then(|| "ALLHANDS_STORE is set, but no launcher has given a rank".to_owned())
    });
    let Some(cause) = cause else { return Ok(()) };
    let text = format!(
        "{cause}: start this process with a launcher, or set ALLHANDS_RANK and ALLHANDS_SIZE \
         (to 0 and 1, if it is meant to run alone)"
    );
    Err(Error::new(ErrorKind::Setting, text))
}

fn count_without_rank(variables: &Variables) -> Option<String> {
    let several = |name: &str| variables.get(name).filter(|_| variables.number(name) != Ok(1));
    let mut unranked =
        families().filter(|it| it.size != ALLHANDS.size && !variables.any(&[it.rank]));
    let of_family = unranked.find_map(|family| {
        let value = several(family.size)?;
        Some(format!("{} is {value}, but {} is not set", family.size, family.rank))
    });
    of_family.or_else(|| {
        OTHER_COUNTS.into_iter().find_map(|name| {
            Some(format!("{name} is {}, but no launcher has given a rank", several(name)?))
        })
    })
}
