//! `allhands bench`: times collectives by size, on ranks of its own or those of any launcher.

mod collective;
mod links;
mod report;
mod sample;
mod workload;

use crate::{run, setting};
use allhands::{Op, bf16, blocking::Group, f16, rendezvous::MemoryStore};
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use collective::Collective;
use report::{Report, Row};
use sample::Sample;
use serde::Serialize;
use std::iter;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use workload::Workload;

/// The figure for a size is the median of this many batches of calls.
const BATCHES: u32 = 5;

#[derive(clap::Subcommand)]
enum Other {
    /// Test the latency and bandwidth between each two hosts, and name the faulty links.
    Links(links::Options),
}

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Options {
    #[command(subcommand)]
    other: Option<Other>,
    /// What to time.
    #[arg(default_value = "allreduce", ignore_case = true, value_delimiter = ',')]
    collectives: Vec<Collective>,
    /// Time every collective.
    #[arg(long, conflicts_with = "collectives")]
    all: bool,
    /// How many ranks to start, unless a launcher has started them [default: 2]
    #[arg(short = 'n', long, value_name = "N", value_parser = run::count())]
    ranks: Option<usize>,
    /// The least size. K, M and G are powers of 1,024.
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "8", value_parser = size)]
    min_bytes: usize,
    /// The greatest size [default: 32M, or the least if that is more]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size)]
    max_bytes: Option<usize>,
    /// The ratio of each size to the one before.
    #[arg(short, long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..))]
    factor: u16,
    /// Exactly these sizes, such as 8,64K,16M.
    #[arg(long, value_delimiter = ',', value_parser = size)]
    #[arg(conflicts_with_all = ["min_bytes", "max_bytes", "factor"])]
    sizes: Vec<usize>,
    /// The element type.
    #[arg(
        short = 'd',
        long = "type",
        value_name = "TYPE",
        default_value = "f32",
        ignore_case = true
    )]
    element: Type,
    /// The reduction: sum, product, mean, max, min, and, or, xor.
    #[arg(short, long, default_value = "sum")]
    op: Op,
    /// How many slices of mixed sizes allreduce-many shares each size among.
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = run::count())]
    tensors: usize,
    /// About how long to spend on each size.
    #[arg(long, default_value = "100ms", value_parser = crate::duration)]
    time: Duration,
    /// Sets ALLHANDS_TRANSPORT.
    #[arg(long, value_parser = ["auto", "tcp"], ignore_case = true)]
    transport: Option<String>,
    /// Sets ALLHANDS_REPRODUCIBLE.
    #[arg(long)]
    reproducible: bool,
    /// Print one JSON document at the end, in place of the table.
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Type {
    F32,
    F64,
    F16,
    Bf16,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
}

fn size(text: &str) -> Result<usize> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim());
    let bytes = bytes.context("expected a size such as 8, 64K or 16MiB")?;
    ensure!(bytes <= 1 << 40, "the greatest size is 1T");
    Ok(bytes.try_into()?)
}

impl Options {
    fn sizes(&self) -> Result<Vec<usize>> {
        if !self.sizes.is_empty() {
            return Ok(self.sizes.clone());
        }
        let (least, most) =
            (self.min_bytes, self.max_bytes.unwrap_or(self.min_bytes.max(32 << 20)));
        ensure!(least <= most, "--min-bytes ({least}) is more than --max-bytes ({most})");
        let next = |&bytes: &usize| Some(bytes.checked_mul(self.factor.into())?.max(1));
        Ok(iter::successors(Some(least), next).take_while(|&bytes| bytes <= most).collect())
    }

    fn collectives(&self) -> &[Collective] {
        if self.all { Collective::value_variants() } else { &self.collectives }
    }

    /// The library takes these from the environment, which only a new program can safely change.
    fn apply_settings(&self) -> Result<()> {
        let wanted = [
            ("ALLHANDS_TRANSPORT", self.transport.as_deref().map(str::to_lowercase)),
            ("ALLHANDS_REPRODUCIBLE", self.reproducible.then(|| "1".to_owned())),
        ];
        let wanted = wanted.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let unmet: Vec<_> =
            wanted.filter(|(name, value)| setting(name).as_ref() != Some(value)).collect();
        if unmet.is_empty() {
            return Ok(());
        }
        let words = crate::again(None)?;
        Err(Command::new(&words[0]).args(&words[1..]).envs(unmet).exec().into())
    }
}

pub fn main(options: &Options) -> Result<ExitCode> {
    if let Some(Other::Links(options)) = &options.other {
        return links::main(options);
    }
    let sizes = options.sizes()?;
    options.apply_settings()?;
    let launched = allhands::internal::is_launched()?;
    let mut group = match launched {
        true => Group::from_env()?,
        false => Group::builder(0, 1).interface("lo").connect(MemoryStore::new())?,
    };
    let ranks = options.ranks.unwrap_or(if launched { group.size() } else { 2 });
    let pairs = options.collectives().contains(&Collective::PingPong);
    ensure!(ranks > 1 || !pairs || options.all, "ping-pong needs two ranks or more");
    if !launched {
        // An operation that does not suit the type is then refused once, not by every rank.
        if options.collectives().iter().any(|collective| collective.reduces()) {
            measurer(options.element)(
                &mut group,
                options,
                Collective::Allreduce,
                8,
                Duration::ZERO,
            )?;
        }
        drop(group);
        return run::main(&run::Options::unprefixed(ranks, crate::again(None)?));
    }
    ensure!(ranks == group.size(), "-n is {ranks}, but the launcher started {}", group.size());

    let mut report = (group.rank() == 0).then(|| Report::new(options, ranks));
    let mut wrong = 0;
    for &collective in options.collectives() {
        let sizes = match collective {
            Collective::PingPong if ranks == 1 => &[][..],
            Collective::Barrier => &[0],
            _ => &sizes,
        };
        for &bytes in sizes {
            let row =
                measurer(options.element)(&mut group, options, collective, bytes, options.time)?;
            wrong += row.wrong;
            report.as_mut().map(|report| report.add(row)).transpose()?;
        }
    }
    report.map(Report::finish).transpose()?;
    ensure!(wrong == 0, "{wrong} elements of the results were wrong");
    Ok(ExitCode::SUCCESS)
}

type Measurer = fn(&mut Group, &Options, Collective, usize, Duration) -> Result<Row>;

fn measurer(element: Type) -> Measurer {
    match element {
        Type::F32 => measure::<f32>,
        Type::F64 => measure::<f64>,
        Type::F16 => measure::<f16>,
        Type::Bf16 => measure::<bf16>,
        Type::I8 => measure::<i8>,
        Type::I16 => measure::<i16>,
        Type::I32 => measure::<i32>,
        Type::I64 => measure::<i64>,
        Type::U8 => measure::<u8>,
        Type::U16 => measure::<u16>,
        Type::U32 => measure::<u32>,
        Type::U64 => measure::<u64>,
    }
}

fn measure<T: Sample>(
    group: &mut Group,
    options: &Options,
    collective: Collective,
    bytes: usize,
    time: Duration,
) -> Result<Row> {
    let mut workload = Workload::<T>::new(group, options, collective, bytes)?;
    let seconds = median_time(group, time, &mut |group, calls| workload.call(group, calls))?;
    workload.fill();
    workload.call(group, 1)?;
    let method = group.describe_last();
    let wrong = group.allreduce_one(workload.count_wrong(), Op::Sum)?;
    let seconds = if collective == Collective::PingPong { seconds / 2.0 } else { seconds };
    let (count, bytes) = (workload.count(), workload.count() * size_of::<T>());
    let bandwidth = bytes as f64 / seconds.max(f64::MIN_POSITIVE) / 1e9;
    Ok(Row {
        collective,
        bytes,
        count,
        time_us: seconds * 1e6,
        algbw_gb_s: bandwidth,
        busbw_gb_s: bandwidth * collective.bus_factor(group.size()),
        wrong,
        method,
    })
}

/// Seconds a call on the slowest rank, so that a root which only sends does not flatter itself.
fn median_time(
    group: &mut Group,
    time: Duration,
    call: &mut dyn FnMut(&mut Group, u64) -> allhands::Result<()>,
) -> Result<f64> {
    let mut batch = |calls: u64| {
        group.barrier()?;
        let start = Instant::now();
        call(group, calls)?;
        group.allreduce_one(start.elapsed().as_secs_f64(), Op::Max)
    };
    // The first call pays for page faults and new links.
    batch(1)?;
    let (mut calls, goal) = (1, (time / BATCHES).as_secs_f64());
    let mut took = batch(calls)?;
    while took < goal / 2.0 {
        calls = (calls as f64 * (goal / took).clamp(2.0, 16.0)) as u64;
        took = batch(calls)?;
    }
    let mut times = vec![took];
    for _ in 1..BATCHES {
        times.push(batch(calls)?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2] / calls as f64)
}
