//! Folds the launchers of `allhands run --nodes` into the job that they run.
//!
//! The launchers form a group of their own, in which each rank is a node. To a user that group is no
//! second job, so it is reported only when a node is missing, and then under the job's name.

use super::{Census, Findings, Health, Presence, Query, Report};
use crate::{Result, types::error::listed};

/// What follows a job's name in the name of its launchers' group.
pub const LAUNCHERS: &str = "/launchers";

/// The name by which the user knows the job of a group called `name`.
pub(super) fn job_of(name: &str) -> &str {
    name.strip_suffix(LAUNCHERS).unwrap_or(name)
}

/// One report for each job.
pub(super) fn reports(censuses: Vec<Census>, query: Query) -> Result<Vec<Report>> {
    let (launchers, jobs): (Vec<_>, Vec<_>) =
        censuses.into_iter().partition(|census| census.job.ends_with(LAUNCHERS));
    let mut reports =
        jobs.into_iter().map(|census| Report::new(census, query)).collect::<Result<Vec<_>>>()?;
    for census in launchers {
        let Some(trouble) = missing_nodes(census, query)? else { continue };
        match reports.iter_mut().find(|report| report.job == trouble.job) {
            // Ranks that wait for those of a lost node would only name the symptom.
            Some(report) if trouble.state >= report.state.min(Health::Stuck) => {
                report.verdict = trouble.verdict;
                report.state = report.state.max(trouble.state);
            }
            Some(_) => {}
            None => reports.push(trouble),
        }
    }
    Ok(reports)
}

/// What the launchers' census says of nodes that have not come or do not answer, if there are any.
fn missing_nodes(census: Census, query: Query) -> Result<Option<Report>> {
    let job = Some(job_of(&census.job).to_owned());
    let (state, verdict) = match &census.findings {
        Findings::Forming { waited, missing, .. } => {
            let nodes = listed(missing.iter().map(|node| format!("node {node}")));
            let what = match missing.len() {
                0 => String::new(),
                1 => format!(", and {nodes} has not checked in"),
                _ => format!(", and {nodes} have not checked in"),
            };
            let (node, seconds) = (census.rank, waited.as_secs());
            let state = if *waited >= query.stuck_after { Health::Stuck } else { Health::Forming };
            (state, format!("the nodes are meeting{what}; node {node} has waited {seconds} s"))
        }
        Findings::Formed { .. } => {
            let launchers = Report::new(census, Query { stragglers: false, ..query })?.ranks;
            let silent = launchers.iter().filter(|it| it.state == Presence::NoAnswer);
            let nodes =
                Vec::from_iter(silent.map(|it| {
                    format!("node {} ({}, launcher's pid {})", it.rank, it.host, it.pid)
                }));
            let verb = match nodes.len() {
                0 => return Ok(None),
                1 => "does",
                _ => "do",
            };
            (Health::Stuck, format!("{} {verb} not answer", listed(nodes)))
        }
    };
    let (suspects, ranks) = Default::default();
    Ok(Some(Report { job, state, verdict, suspects, ranks, stragglers: None }))
}
