//! `allhands bench links`: latency and bandwidth between each two hosts, and what is wrong with them.

use crate::{
    run,
    text::{bytes, plain},
};
use allhands::internal::links::{Fault, Link, Survey, Tester};
use anyhow::{Result, ensure};
use std::io::{self, Write};
use std::{process::ExitCode, time::Duration};

/// With more links than this, the table has only the faulty ones.
const ROWS: usize = 28;

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks to start, unless a launcher has started them [default: 2]
    #[arg(short = 'n', long, value_name = "N", value_parser = run::count())]
    ranks: Option<usize>,
    /// How long to send in each direction of each link.
    #[arg(long, default_value = "300ms", value_parser = crate::duration)]
    time: Duration,
    /// Print one JSON document, in place of the table.
    #[arg(long)]
    json: bool,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    ensure!(options.time >= Duration::from_millis(10), "--time must be 10ms or more");
    let tester = allhands::internal::is_launched()?.then(Tester::from_env).transpose()?;
    let ranks = options.ranks.unwrap_or(tester.as_ref().map_or(2, Tester::size));
    ensure!(ranks > 1, "it takes two ranks or more to test a link");
    let Some(tester) = tester else {
        return run::main(&run::Options::unprefixed(ranks, crate::again(None)?));
    };
    ensure!(ranks == tester.size(), "-n is {ranks}, but the launcher started {}", tester.size());
    let Some(survey) = crate::runtime()?.block_on(tester.run(options.time))? else {
        return Ok(ExitCode::SUCCESS);
    };
    let mut out = io::stdout().lock();
    match options.json {
        true => {
            writeln!(out, "{}", crate::text::plain_json(&serde_json::to_string_pretty(&survey)?))?
        }
        false => print(&survey, &mut out)?,
    }
    Ok(if survey.is_sound() { ExitCode::SUCCESS } else { crate::TROUBLE.into() })
}

fn print(survey: &Survey, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "#  from     to  latency (us)  out (GB/s)  back (GB/s)")?;
    for link in survey.links.iter().filter(|it| survey.links.len() <= ROWS || it.fault.is_some()) {
        let ([from, to], fault) = (link.ranks, link.fault.map_or("", describe));
        let figures = link.latency_us.zip(link.bytes_per_second).map(|(latency, [there, back])| {
            format!("{latency:>13.1} {:>11.4} {:>12.4}", there / 1e9, back / 1e9)
        });
        let row = format!("{from:>7} {to:>6} {:>38}  {fault}", figures.unwrap_or_default());
        writeln!(out, "{}", row.trim_end())?;
    }
    let mut latencies = Vec::from_iter(survey.links.iter().filter_map(|link| link.latency_us));
    latencies.sort_by(f64::total_cmp);
    let typical = bytes(survey.typical_bytes_per_second);
    if let Some(latency) = latencies.get(latencies.len() / 2) {
        writeln!(out, "\nA typical link has {latency:.1} us and {typical}/s.")?;
    }
    findings(survey).iter().try_for_each(|line| writeln!(out, "{}", plain(line)))
}

fn describe(fault: Fault) -> &'static str {
    match fault {
        Fault::Dead => "is dead",
        Fault::DropsLargePackets => "drops large packets",
        Fault::Slow => "is slow",
    }
}

fn findings(survey: &Survey) -> Vec<String> {
    let host = |rank| survey.hosts.iter().find(|host| host.rank == rank);
    let name = |rank| format!("rank {rank} ({})", host(rank).map_or("", |host| &host.name));
    let explain = |link: &Link, fault| match fault {
        Fault::Dead => format!("is dead: {}", link.error.as_deref().unwrap_or_default()),
        Fault::DropsLargePackets => "drops large packets: compare its MTU with the hosts'".into(),
        Fault::Slow => {
            let percent = 100.0 * link.rate() / survey.typical_bytes_per_second;
            format!("is slow: {}/s, or {percent:.0}% of a typical link", bytes(link.rate()))
        }
    };
    let mut lines = Vec::new();
    for host in &survey.hosts {
        let is_typical = |link: &&Link| link.ranks.contains(&host.rank) && link.fault == host.fault;
        if let Some((fault, link)) = host.fault.zip(survey.links.iter().find(is_typical)) {
            lines.push(format!("The port of {} {}.", name(host.rank), explain(link, fault)));
        } else if !host.tested {
            let why =
                "checked in and then fell silent: it has ended, or its port drops large packets";
            lines.push(format!("The host of {} {why}.", name(host.rank)));
        }
    }
    for link in &survey.links {
        let is_unexplained = |fault: &Fault| {
            link.ranks.iter().all(|&it| host(it).is_none_or(|it| it.fault != Some(*fault)))
        };
        if let Some(fault) = link.fault.filter(is_unexplained) {
            let [one, other] = link.ranks.map(name);
            lines.push(format!("The link between {one} and {other} {}.", explain(link, fault)));
        }
    }
    if lines.is_empty() {
        lines.push("No link is slow, dead or drops large packets.".into());
    }
    lines
}
