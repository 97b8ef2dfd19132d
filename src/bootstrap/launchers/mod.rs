//! Reads this process's place in its job from the variables that launchers set.

mod addresses;
mod alone;
mod ancestry;
mod local;
mod nesting;
#[cfg(test)]
mod tests;

use crate::runtime::private_folder;
use crate::types::error::{Error, ErrorKind};
use crate::types::job_name;
use allhands_transports::host;
use std::{fs, process};

/// What the launcher says about this process.
// No `Debug`: the store's URL may hold a password.
pub(crate) struct Launch {
    /// The launcher's name, for messages.
    pub family: &'static str,
    pub rank: usize,
    pub size: usize,
    /// The store's URL or folder. `None` only when `size` is 1.
    pub store: Option<String>,
    /// Rank 0 must host the HTTP store on this port while the group forms; `store` points at it.
    pub serve: Option<u16>,
    /// `None` leaves the job the name that it has in the settings.
    pub job: Option<String>,
    /// Whether the launcher says that every rank is on this host.
    pub all_local: bool,
}

/// A launch whose processes are the ranks of a group that the program has numbered itself.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Enclosing {
    /// What tells it from other launches, such as the other steps of a Slurm job.
    pub id: Option<String>,
    /// Whether the launcher says that every rank is on this host.
    pub all_local: bool,
}

/// The cause of a failure; `detect` adds the family.
type Outcome<T> = Result<T, String>;

/// One kind of launcher: the variables that it sets, and how its ranks find each other.
struct Family {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// Whether all of this many ranks are on one host.
    all_local: fn(&Variables, usize) -> bool,
    /// Whether the launcher started this process, given that its rank variable is set.
    applies: fn(&Variables) -> bool,
    /// A variable that changes with each launch, even if rank and size equal the inherited ones.
    launch_id: Option<&'static str>,
    /// Whether it allots hosts, so that other launchers run inside it and inherit its variables.
    scheduler: bool,
    /// Whether the variables show a launcher of the kind that is run inside this later family.
    nests: fn(&Variables, &Family) -> bool,
    /// The launch's id, given whether all of its ranks are on one host.
    job: fn(&Variables, bool) -> Option<String>,
    /// Whether a launch of the first size is taken to hold all of a group of the second.
    encloses: fn(usize, usize) -> bool,
    /// Sets `store`, and `serve` if the launcher runs no store of its own.
    meet: fn(&Variables, &mut Launch) -> Outcome<()>,
}

const ALLHANDS: Family = Family {
    name: "allhands",
    rank: "ALLHANDS_RANK",
    size: "ALLHANDS_SIZE",
    all_local: |_, _| false,
    applies: |_| true,
    launch_id: None,
    scheduler: false,
    nests: |_, outer| outer.scheduler,
    job: |_, _| None,
    // A group of another size may span several launches, and a group of one may grow.
    encloses: |launched, size| launched == size && size > 1,
    meet: |_, _| Err(NO_STORE.to_owned()),
};

const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";
const SLURM: Family = Family {
    name: "Slurm",
    rank: "SLURM_PROCID",
    size: SLURM_SIZE,
    all_local: |variables, _| variables.number("SLURM_STEP_NUM_NODES") == Ok(1),
    // A batch script has SLURM_PROCID too, but is no rank of anything.
    applies: |variables| variables.get(SLURM_SIZE).is_some(),
    job: |variables, _| {
        let (job, step) = (variables.get("SLURM_JOB_ID")?, variables.get("SLURM_STEP_ID")?);
        Some(format!("slurm-{job}.{step}"))
    },
    meet: meet_under_slurm,
    scheduler: true,
    ..ALLHANDS
};

/// In the order in which launchers usually nest, the inner first. Of two that agree, the first wins.
const FAMILIES: [Family; 10] = [
    ALLHANDS,
    Family {
        name: "torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        all_local: |variables, size| variables.number("LOCAL_WORLD_SIZE") == Ok(size),
        launch_id: Some("TORCHELASTIC_RUN_ID"),
        // A pod or a script sets RANK too, for all that runs in it, but has no use for these.
        nests: |variables, _| variables.any(&["TORCHELASTIC_RUN_ID", "LOCAL_RANK"]),
        job: |variables, _| variables.get("TORCHELASTIC_RUN_ID").filter(|id| id != "none"),
        // The world of a PyTorch program holds all of its process groups.
        encloses: |launched, size| size <= launched,
        meet: meet_under_torchrun,
        ..ALLHANDS
    },
    Family {
        name: "Horovod",
        rank: "HOROVOD_RANK",
        size: "HOROVOD_SIZE",
        all_local: |variables, size| variables.number("HOROVOD_LOCAL_SIZE") == Ok(size),
        meet: meet_under_horovod,
        ..ALLHANDS
    },
    Family {
        name: "Paddle",
        rank: "PADDLE_TRAINER_ID",
        size: "PADDLE_TRAINERS_NUM",
        job: |variables, _| variables.get("SYS_JOB_ID"),
        meet: meet_under_paddle,
        ..ALLHANDS
    },
    Family {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        all_local: |variables, size| variables.number("OMPI_COMM_WORLD_LOCAL_SIZE") == Ok(size),
        job: |variables, all_local| {
            let from_process = || all_local.then(|| local::job("OMPI_COMM_WORLD_RANK"));
            variables.get("PMIX_NAMESPACE").or_else(from_process)
        },
        meet: meet_under_mpi,
        ..ALLHANDS
    },
    Family {
        name: "MPICH",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        all_local: |variables, size| variables.number("MPI_LOCALNRANKS") == Ok(size),
        // `srun --mpi=pmi2` sets the PMI variables as well, and Slurm's own say more.
        applies: |variables| {
            variables.get("MPI_LOCALNRANKS").is_some()
                || variables.get("PMI_RANK") != variables.get(SLURM.rank)
                || variables.get("PMI_SIZE") != variables.get(SLURM.size)
        },
        job: |_, all_local| all_local.then(|| local::job("PMI_RANK")),
        meet: meet_under_mpi,
        ..ALLHANDS
    },
    // These two tell the size only to an MPI library, so the user must.
    Family {
        name: "MPICH with -pmi-port",
        rank: "PMI_ID",
        all_local: |variables, size| variables.number("MPI_LOCALNRANKS") == Ok(size),
        applies: |variables| variables.get("PMI_PORT").is_some() && !variables.any(&["PMI_RANK"]),
        job: |_, all_local| all_local.then(|| local::job("PMI_ID")),
        meet: meet_under_mpi,
        ..ALLHANDS
    },
    Family {
        name: "PMIx",
        rank: "PMIX_RANK",
        applies: |variables| !variables.any(&["OMPI_COMM_WORLD_RANK", "PMI_RANK", SLURM_SIZE]),
        job: |variables, _| variables.get("PMIX_NAMESPACE"),
        ..ALLHANDS
    },
    SLURM,
    Family { name: "Kubernetes", rank: "JOB_COMPLETION_INDEX", scheduler: true, ..ALLHANDS },
];

/// These count only when no launcher above has started the process. Most start one process on each
/// node, which often runs another launcher, and Slurm imitates the variables of Cray's two.
const LAST_RESORTS: [Family; 9] = [
    Family {
        name: "Flux",
        all_local: |variables, _| variables.number("FLUX_JOB_NNODES") == Ok(1),
        job: |variables, _| Some(format!("flux-{}", variables.get("FLUX_JOB_ID")?)),
        ..scheduler("FLUX_TASK_RANK", "FLUX_JOB_SIZE")
    },
    Family {
        name: "MVAPICH",
        rank: "MV2_COMM_WORLD_RANK",
        size: "MV2_COMM_WORLD_SIZE",
        ..ALLHANDS
    },
    Family { name: "jsrun", rank: "JSM_NAMESPACE_RANK", size: "JSM_NAMESPACE_SIZE", ..ALLHANDS },
    // Cray's launchers tell the size only to an MPI library, so the user must.
    Family {
        name: "Cray PALS",
        rank: "PALS_RANKID",
        job: |variables, _| Some(format!("pals-{}", variables.get("PALS_APID")?)),
        ..ALLHANDS
    },
    Family {
        name: "Cray ALPS",
        rank: "ALPS_APP_PE",
        job: |variables, _| Some(format!("alps-{}", variables.get("ALPS_APP_ID")?)),
        ..ALLHANDS
    },
    Family { name: "SkyPilot", ..scheduler("SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES") },
    Family { name: "SageMaker", ..scheduler("SM_CURRENT_HOST_RANK", "SM_HOST_COUNT") },
    Family { name: "LeaderWorkerSet", ..scheduler("LWS_WORKER_INDEX", "LWS_GROUP_SIZE") },
    Family {
        name: "AWS Batch",
        ..scheduler("AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES")
    },
];

fn families() -> impl Iterator<Item = &'static Family> {
    FAMILIES.iter().chain(&LAST_RESORTS)
}

const fn scheduler(rank: &'static str, size: &'static str) -> Family {
    Family { rank, size, scheduler: true, ..ALLHANDS }
}

const NO_STORE: &str =
    "set ALLHANDS_STORE to a store's URL, or to a folder that every rank can reach";

/// Finds the launcher that started this process, looking variables up through `variable`.
/// `None` means that there is none.
pub(crate) fn detect(variable: &dyn Fn(&str) -> Option<String>) -> crate::Result<Option<Launch>> {
    let ancestors = host::lineage(process::id()).filter_map(ancestry::environment);
    detect_among(&Variables(variable), ancestors)
}

/// Fails if `launch`, as [`detect`] gave it, makes this process a group of one although some
/// variable says that it has peers.
pub(crate) fn refuse_accidental_group_of_one(
    variable: &dyn Fn(&str) -> Option<String>,
    launch: Option<&Launch>,
) -> crate::Result<()> {
    alone::check(&Variables(variable), launch)
}

/// What the launchers say of a group of `size` ranks that the program has numbered itself. It
/// cannot fail, because such a program needs no launcher.
pub(crate) fn enclosing(variable: &dyn Fn(&str) -> Option<String>, size: usize) -> Enclosing {
    let variables = &Variables(variable);
    let mut found = Enclosing::default();
    for family in families().filter(|it| it.is_present(variables)) {
        let Ok(launched) = variables.number(family.size) else { continue };
        if (family.encloses)(launched, size) {
            let all_local = (family.all_local)(variables, launched);
            found.id = found.id.or_else(|| (family.job)(variables, all_local));
            found.all_local |= all_local;
        }
    }
    found
}

fn detect_among(
    variables: &Variables,
    ancestors: impl Iterator<Item = ancestry::Environment>,
) -> crate::Result<Option<Launch>> {
    let is_present = |family: &&Family| family.is_present(variables);
    let present: Vec<_> = FAMILIES.iter().filter(is_present).collect();
    let innermost = nesting::innermost(&present, variables, ancestors)
        .map_err(|text| Error::new(ErrorKind::Setting, text))?;
    let Some(family) = innermost.or_else(|| LAST_RESORTS.iter().find(is_present)) else {
        if variables.get(ALLHANDS.size).is_none() {
            return Ok(None);
        }
        let text = "ALLHANDS_SIZE is set, but no launcher has given this process a rank: \
                    set ALLHANDS_RANK too";
        return Err(Error::new(ErrorKind::Setting, text));
    };
    family.read(variables).map(Some).map_err(|cause| {
        let text = format!("{cause} (launcher: {}, as {} is set)", family.name, family.rank);
        Error::new(ErrorKind::Setting, text)
    })
}

impl Family {
    fn is_present(&self, variables: &Variables) -> bool {
        variables.get(self.rank).is_some() && (self.applies)(variables)
    }

    fn read(&self, variables: &Variables) -> Outcome<Launch> {
        let (rank, size) = (variables.number(self.rank)?, variables.number(self.size)?);
        if rank >= size {
            return Err(format!(
                "{} is {rank}, which is not below {} ({size})",
                self.rank, self.size
            ));
        }
        let all_local = (self.all_local)(variables, size);
        let store = variables.get("ALLHANDS_STORE");
        let mut launch =
            Launch { family: self.name, rank, size, store, serve: None, job: None, all_local };
        launch.job = variables.get("ALLHANDS_JOB").or_else(|| (self.job)(variables, all_local));
        if launch.store.is_none() && size > 1 {
            (self.meet)(variables, &mut launch)?;
        }
        if self.rank == SLURM.rank && rank == 0 && size > 1 && typed_under_srun(variables) {
            launch.family = "`srun --pty`, where task 0 alone runs what is typed";
            tracing::warn!(
                "this is rank 0 of {size} under `srun --pty`, whose other tasks do not run what is \
                 typed at the terminal: start the program with `srun --overlap`, or set \
                 ALLHANDS_RANK=0 and ALLHANDS_SIZE=1 to run it alone"
            );
        }
        Ok(launch)
    }
}

impl Launch {
    /// For a job that nothing has named. Across hosts MPICH offers neither a store nor an id, so two
    /// of its launches in one store could take each other's ranks.
    pub fn refuse_nameless(&self) -> crate::Result<()> {
        if self.family.starts_with("MPICH") && self.size > 1 && !self.all_local {
            let text = "MPICH gives a job that spans hosts no id: set ALLHANDS_JOB to a name that \
                        no other job in the store has";
            return Err(Error::new(ErrorKind::Setting, text));
        }
        Ok(())
    }

    /// Meets at a store that rank 0, which runs on `host`, serves.
    fn meet_at_rank_zero(&mut self, host: &str, port: u16) {
        // Ranks on one host listen on loopback alone, wherever the host's name points.
        let host = if self.all_local { "127.0.0.1" } else { host };
        self.store = Some(addresses::http(host, port));
        self.serve = Some(port);
    }

    /// Meets at a store that the launcher runs for this launch alone. No name is needed there, and
    /// the scheduler's could split a launch that spans several of its jobs.
    fn meet_at_launcher(&mut self, url: String) {
        self.store = Some(url);
        self.job.get_or_insert_with(|| job_name::DEFAULT.to_owned());
    }

    /// Meets in this user's folder on this host.
    fn meet_locally(&mut self, variables: &Variables) -> Outcome<()> {
        let folder = private_folder::make(|name| variables.get(name))
            .map_err(|error| format!("{error}; {NO_STORE}"))?;
        self.store = Some(folder.to_string_lossy().into_owned());
        Ok(())
    }
}

fn meet_under_torchrun(variables: &Variables, launch: &mut Launch) -> Outcome<()> {
    let (host, port) = (variables.host("MASTER_ADDR")?, variables.port("MASTER_PORT")?);
    let agent = variables.get("TORCHELASTIC_USE_AGENT_STORE");
    if agent.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        launch.meet_at_launcher(format!("tcp://{host}:{port}"));
    } else {
        launch.meet_at_rank_zero(&host, port);
    }
    Ok(())
}

fn meet_under_horovod(variables: &Variables, launch: &mut Launch) -> Outcome<()> {
    let host = variables.host("HOROVOD_GLOO_RENDEZVOUS_ADDR")?;
    launch
        .meet_at_launcher(addresses::http(&host, variables.port("HOROVOD_GLOO_RENDEZVOUS_PORT")?));
    Ok(())
}

fn meet_under_paddle(variables: &Variables, launch: &mut Launch) -> Outcome<()> {
    const ENDPOINT: &str = "PADDLE_GLOO_HTTP_ENDPOINT";
    const TRAINERS: &str = "PADDLE_TRAINER_ENDPOINTS";
    // The parameter-server launcher always names an endpoint, but serves nothing there. Only
    // Paddle's own server 0 may, and on a host that need not be any trainer's.
    let for_servers =
        variables.any(&["PADDLE_PSERVERS_IP_PORT_LIST"]) && variables.any(&[TRAINERS]);
    match variables.get("PADDLE_GLOO_RENDEZVOUS").as_deref() {
        Some("1") => {
            let name = variables.address("PADDLE_GLOO_FS_NAME")?;
            let path = variables.address("PADDLE_GLOO_FS_PATH")?;
            let identity = variables.get("PADDLE_GLOO_FS_UGI").unwrap_or_default();
            let user = identity.split(',').next().unwrap_or_default().trim();
            launch.store = Some(addresses::hdfs(&name, user, &path));
        }
        Some("2") => launch.store = Some(variables.address("PADDLE_GLOO_FS_PATH")?),
        Some("3") if variables.get(ENDPOINT).is_some() && !for_servers => {
            let (host, port) = variables.first_endpoint(ENDPOINT)?;
            launch.store = Some(addresses::http(&host, port));
        }
        // As in Paddle's collective mode, the first trainer serves, on the port set aside for it.
        Some("0" | "3") | None => {
            let (host, port) = variables.first_endpoint(TRAINERS)?;
            launch.meet_at_rank_zero(&host, port);
        }
        Some(other) => {
            let choices = "1 (HDFS), 2 (a folder) or 3 (HTTP)";
            return Err(format!("PADDLE_GLOO_RENDEZVOUS is {other:?}, and not {choices}"));
        }
    }
    Ok(())
}

fn meet_under_mpi(variables: &Variables, launch: &mut Launch) -> Outcome<()> {
    if !launch.all_local {
        return Err(format!(
            "the job spans hosts, and MPI names no address to meet at: {NO_STORE}"
        ));
    }
    launch.meet_locally(variables)
}

fn meet_under_slurm(variables: &Variables, launch: &mut Launch) -> Outcome<()> {
    if launch.all_local {
        return launch.meet_locally(variables);
    }
    let host = variables.parsed("SLURM_STEP_NODELIST", "a list of nodes", addresses::first_node)?;
    let (job, step) = (variables.number("SLURM_JOB_ID")?, variables.number("SLURM_STEP_ID")?);
    launch.meet_at_rank_zero(&host, addresses::slurm_port(job, step));
    Ok(())
}

/// Whether this process seems to be a command of the shell of `srun --pty`.
fn typed_under_srun(variables: &Variables) -> bool {
    // The program may be the task itself. And a step started from that shell inherits the port,
    // but its tasks have no terminal.
    let is_no_shell = |task: usize| {
        let input = fs::read_link(format!("/proc/{task}/fd/0"));
        task == process::id() as usize || input.is_ok_and(|input| !input.starts_with("/dev/pts"))
    };
    variables.any(&["SLURM_PTY_PORT"]) && !variables.number("SLURM_TASK_PID").is_ok_and(is_no_shell)
}

/// The environment, with errors that name the variable.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// A blank variable counts as unset, as templates and scripts often leave one.
    fn get(&self, name: &str) -> Option<String> {
        (self.0)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.get(name).is_some())
    }

    fn number(&self, name: &str) -> Outcome<usize> {
        let value = self.get(name).ok_or_else(|| format!("{name} is not set"))?;
        value.parse().map_err(|_| format!("{name} is {value:?}, which is not a whole number"))
    }

    /// A part of the store's address, which ALLHANDS_STORE would make needless.
    fn address(&self, name: &str) -> Outcome<String> {
        self.get(name).ok_or_else(|| format!("{name} is not set: set it, or {NO_STORE}"))
    }

    fn parsed<T>(&self, name: &str, what: &str, parse: fn(&str) -> Option<T>) -> Outcome<T> {
        let value = self.address(name)?;
        parse(&value).ok_or_else(|| format!("{name} is {value:?}, which is not {what}"))
    }

    fn host(&self, name: &str) -> Outcome<String> {
        self.parsed(name, "a host's name or address", addresses::host)
    }

    fn port(&self, name: &str) -> Outcome<u16> {
        self.parsed(name, "a port from 1 to 65535", addresses::port)
    }

    fn first_endpoint(&self, name: &str) -> Outcome<(String, u16)> {
        self.parsed(name, "of the form host:port", addresses::first_endpoint)
    }
}
