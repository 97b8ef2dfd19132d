//! The group as the Python layer sees it.

use crate::{
    buffer::{Access, Input},
    call::{Batch, Buffers, COLLECTIVES, Call, Checked},
    ctrl_c,
    error::{Failure, Result, argument},
    exit,
    mask::Mask,
    message::Message,
    options::Options,
    queue::{self, Queue, Turn},
    reentry,
    started::Started,
    wait, whereabouts,
};
use allhands::{
    Group, Mailbox, Op, Quorum,
    untyped::{CallName, Collective},
};
use parking_lot::{Mutex, MutexGuard};
use pyo3::{exceptions::PyException, prelude::*, types::PyByteArray};
use std::{
    mem::ManuallyDrop,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

/// No group has this many ranks, so a longer list of ranks or counts is not even read.
const LONGEST_LIST: usize = 1 << 16;

/// Keeps this rank in a group.
pub struct Shared {
    /// Leaked in a forked child.
    queue: ManuallyDrop<Arc<Queue>>,
    membership: Mutex<Membership>,
    /// The exception to raise.
    error: Py<PyAny>,
    /// Whether it serves the PyTorch backend.
    is_torch: bool,
    has_sent: AtomicBool,
}

/// What a regrouping changes.
struct Membership {
    rank: usize,
    size: usize,
    local: (usize, usize),
    former: Vec<Option<usize>>,
    mailbox: Mailbox,
}

impl Membership {
    fn of(group: &mut Group) -> Self {
        Self {
            rank: group.rank(),
            size: group.size(),
            local: (group.local_rank(), group.local_size()),
            former: group.former_ranks().to_vec(),
            mailbox: group.mailbox(),
        }
    }
}

impl Shared {
    /// The lock is taken only with the GIL, so a forked child finds it free.
    fn membership(&self, _: Python<'_>) -> MutexGuard<'_, Membership> {
        self.membership.lock()
    }

    pub fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }

    #[inline]
    pub fn raise<T>(&self, py: Python<'_>, result: Result<T>) -> PyResult<T> {
        result.map_err(|failure| failure.raise(self.error.bind(py)))
    }
}

impl Drop for Shared {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        if self.queue.check_process().is_ok() {
            // SAFETY: the field is not used again.
            let queue = unsafe { ManuallyDrop::take(&mut self.queue) };
            // A group that is only dropped gives up its sends.
            queue.close_after(
                self.has_sent
                    .load(Relaxed)
                    .then(|| Box::new(|turn: &Turn<'_>| turn.leave(None)) as _),
            );
        }
    }
}

/// A group, with the options for the calls that are made through this.
#[pyclass(frozen, module = "allhands._core")]
pub struct Handle {
    shared: Arc<Shared>,
    options: Options,
}

type Counts<'py> = (Option<Bound<'py, PyAny>>, Option<Bound<'py, PyAny>>);

impl Handle {
    pub fn new(mut group: Group, error: Bound<'_, PyAny>, is_torch: bool) -> Self {
        if is_torch {
            group.receive_in_any_order();
        }
        let membership = Mutex::new(Membership::of(&mut group));
        let queue = ManuallyDrop::new(Queue::new(group, is_torch));
        exit::remember(error.py(), &queue);
        whereabouts::install();
        let (error, has_sent) = (error.unbind(), AtomicBool::new(false));
        let shared = Arc::new(Shared { queue, membership, error, is_torch, has_sent });
        Self { shared, options: Options::default() }
    }

    fn access(&self, writes: bool) -> Access {
        Access { is_described: self.shared.is_torch, writes }
    }

    #[inline]
    fn check(&self, py: Python<'_>, call: Call) -> Result<Checked> {
        self.shared.queue.check_process()?;
        let place = || {
            let membership = self.shared.membership(py);
            (membership.rank, membership.size)
        };
        call.check(place, self.shared.is_torch)
    }

    /// Makes the `calls` in one turn.
    #[inline]
    fn finish(&self, py: Python<'_>, calls: &mut [Checked], name: Option<CallName>) -> Result<()> {
        py.detach(|| {
            let turn = self.shared.queue.turn()?;
            calls.iter_mut().try_for_each(|call| self.options.run(&turn, call, name))
        })
    }

    fn start(
        &self,
        py: Python<'_>,
        calls: Vec<Checked>,
        name: Option<CallName>,
    ) -> Result<Started> {
        let (options, batch) = (self.options.clone(), Batch::new(py, calls)?);
        let kept = batch.clone_ref(py);
        let work = move |turn: &Turn<'_>| kept.get().for_each(|call| options.run(turn, call, name));
        let job = self.shared.queue.start(py, Box::new(work))?;
        Ok(Started { shared: self.shared.clone(), job, batch: Some(batch) })
    }

    /// Makes a blocking call that takes no buffers.
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl AsyncFnOnce(&mut Group) -> allhands::Result<T> + Send,
    ) -> PyResult<T> {
        let made = || self.shared.queue.turn()?.with(async |it| call(self.options.on(it)).await);
        self.shared.raise(py, py.detach(made))
    }

    /// The same, for one after which ranks may have other numbers, even if it fails.
    fn regroup<T: Send>(
        &self,
        py: Python<'_>,
        call: impl AsyncFnOnce(&mut Group) -> allhands::Result<T> + Send,
    ) -> PyResult<T> {
        let made = || {
            let turn = self.shared.queue.turn()?;
            let outcome = turn.with(async |group| call(self.options.on(group)).await);
            let membership = turn.with(async |group| Ok(Membership::of(group)))?;
            Ok((turn, outcome, membership))
        };
        let (turn, outcome, membership) = self.shared.raise(py, py.detach(made))?;
        *self.shared.membership(py) = membership;
        drop(turn);
        self.shared.raise(py, outcome)
    }

    fn with_options(&self, options: Options) -> Self {
        Self { shared: self.shared.clone(), options }
    }

    fn child(&self, py: Python<'_>, group: Group) -> Self {
        Self::new(group, self.shared.error.bind(py).clone(), self.shared.is_torch)
    }

    fn mailbox(&self, py: Python<'_>) -> Result<Mailbox> {
        self.shared.queue.check_process()?;
        let mailbox = self.shared.membership(py).mailbox.clone();
        let mailbox = self.options.limit.iter().fold(mailbox, |it, limit| it.within(*limit));
        Ok(self.options.label.iter().fold(mailbox, |it, label| it.label(label.clone())))
    }
}

/// Reads a rank, a tag or a count.
fn number<T: TryFrom<i64>>(what: &str, value: i64) -> Result<T> {
    T::try_from(value).map_err(|_| argument(format!("the {what} cannot be {value}")))
}

fn numbers(what: &str, values: &Bound<'_, PyAny>) -> Result<Vec<usize>> {
    let read = || {
        if values.len()? > LONGEST_LIST {
            return Err(argument(format!("the list of {what}s is longer than any group")));
        }
        let values: Vec<i64> = values.extract()?;
        values.into_iter().map(|value| number(what, value)).collect()
    };
    reentry::run(values.py(), read)
}

fn pattern(source: Option<i64>, tag: Option<i64>) -> Result<(Option<usize>, Option<u32>)> {
    let source = source.map(|it| number("source", it)).transpose()?;
    Ok((source, tag.map(|it| number("tag", it)).transpose()?))
}

#[pymethods]
impl Handle {
    #[getter]
    fn rank(&self, py: Python<'_>) -> usize {
        self.shared.membership(py).rank
    }

    #[getter]
    fn size(&self, py: Python<'_>) -> usize {
        self.shared.membership(py).size
    }

    #[getter]
    fn local(&self, py: Python<'_>) -> (usize, usize) {
        self.shared.membership(py).local
    }

    #[getter]
    fn former_ranks(&self, py: Python<'_>) -> Vec<Option<usize>> {
        self.shared.membership(py).former.clone()
    }

    fn within(&self, py: Python<'_>, seconds: f64) -> PyResult<Self> {
        let limit = Some(self.shared.raise(py, wait::seconds(seconds))?);
        Ok(self.with_options(Options { limit, ..self.options.clone() }))
    }

    fn label(&self, label: &str) -> Self {
        self.with_options(Options { label: Some(label.into()), ..self.options.clone() })
    }

    fn compress(&self, py: Python<'_>, compression: &str) -> PyResult<Self> {
        let compression = self.shared.raise(py, compression.parse().map_err(Failure::Group))?;
        Ok(self.with_options(Options { compression: Some(compression), ..self.options.clone() }))
    }

    /// Makes a collective call, or `starts` it. `name` is what PyTorch calls it.
    #[pyo3(signature = (starts, collective, input, output, op = None, root = 0, counts = None, name = None, /))]
    #[allow(clippy::too_many_arguments)]
    fn run(
        &self,
        py: Python<'_>,
        starts: bool,
        collective: u8,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        op: Option<&str>,
        root: i64,
        counts: Option<Counts<'_>>,
        name: Option<&str>,
    ) -> PyResult<Option<Started>> {
        let run = || {
            let (sent, received) = counts.unwrap_or_default();
            let read = |counts: Option<_>| counts.map(|it| numbers("count", &it)).transpose();
            let call = Call {
                collective: COLLECTIVES[usize::from(collective)].1,
                buffers: Buffers::borrow(Some(input), output, self.shared.is_torch)?,
                op: op.map(str::parse::<Op>).transpose()?,
                root: number("root", root)?,
                counts: [read(sent)?, read(received)?],
            };
            let (call, name) = (self.check(py, call)?, name.and_then(CallName::find));
            match starts {
                true => self.start(py, vec![call], name).map(Some),
                false => self.finish(py, &mut [call], name).map(|()| None),
            }
        };
        self.shared.raise(py, run())
    }

    /// Like `run` for each pair of an input and an output, with no other call in between.
    fn run_each(
        &self,
        py: Python<'_>,
        starts: bool,
        collective: u8,
        pairs: Vec<(Bound<'_, PyAny>, Bound<'_, PyAny>)>,
        op: Option<&str>,
        name: &str,
    ) -> PyResult<Option<Started>> {
        let check = |(input, output): &(Bound<'_, PyAny>, Bound<'_, PyAny>)| {
            let call = Call {
                collective: COLLECTIVES[usize::from(collective)].1,
                buffers: Buffers::borrow(Some(input), output, self.shared.is_torch)?,
                op: op.map(str::parse::<Op>).transpose()?,
                root: 0,
                counts: [None, None],
            };
            self.check(py, call)
        };
        let run = || {
            let mut calls = pairs.iter().map(check).collect::<Result<Vec<_>>>()?;
            match starts {
                true => self.start(py, calls, CallName::find(name)).map(Some),
                false => self.finish(py, &mut calls, CallName::find(name)).map(|()| None),
            }
        };
        self.shared.raise(py, run())
    }

    /// Gives every rank's `data`, joined, and the length of each. The lengths may differ.
    fn allgather_bytes<'py>(
        &self,
        py: Python<'py>,
        data: &Bound<'py, PyAny>,
        name: &str,
    ) -> PyResult<(Bound<'py, PyByteArray>, Vec<usize>)> {
        let input = self.shared.raise(py, Input::borrow(data))?;
        let (bytes, name) = (input.bytes(), CallName::find(name));
        let parts = self.call(py, async |group| group.call_as(name).allgatherv(bytes).await)?;
        let joined = PyByteArray::new_with(py, parts.as_slice().len(), |joined| {
            joined.copy_from_slice(parts.as_slice());
            Ok(())
        })?;
        Ok((joined, parts.iter().map(<[u8]>::len).collect()))
    }

    /// Combines all ranks' `data`, element by element, in place or into `out`.
    // This is `run` for the one call whose time is often all overhead.
    #[pyo3(signature = (data, op = "sum", *, out = None))]
    fn allreduce(
        &self,
        data: &Bound<'_, PyAny>,
        op: &str,
        out: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let py = data.py();
        let run = || {
            let (input, output) = (out.and(Some(data)), out.unwrap_or(data));
            let call = Call {
                collective: Collective::Allreduce,
                buffers: Buffers::borrow(input, output, self.shared.is_torch)?,
                op: Some(if op == "sum" { Op::Sum } else { op.parse()? }),
                root: 0,
                counts: [None, None],
            };
            self.finish(py, &mut [self.check(py, call)?], None)
        };
        self.shared.raise(py, run())
    }

    /// Waits for the end of the calls that have been started.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.raise(py, py.detach(|| self.shared.queue.turn().map(drop)))
    }

    /// Starts `task`, whose blocking calls take its place in the order.
    fn start_task(&self, py: Python<'_>, task: Py<PyAny>) -> PyResult<Started> {
        let mask = Mask::of_this_thread();
        let work = move |_: &Turn<'_>| {
            let run = |py: Python<'_>| match mask.apply(|| task.into_bound(py).call0()) {
                Ok(_) => Ok(()),
                Err(error) if error.is_instance_of::<PyException>(py) => Err(error.into()),
                Err(error) => Err(Failure::Interrupted(Arc::new(error))),
            };
            reentry::attach(run).unwrap_or_else(|| Err(argument("Python is shutting down")))
        };
        let job = self.shared.raise(py, self.shared.queue.start(py, Box::new(work)))?;
        Ok(Started { shared: self.shared.clone(), job, batch: None })
    }

    fn start_send(&self, data: &Bound<'_, PyAny>, to: i64, tag: i64) -> PyResult<Message> {
        let start = || {
            let (to, tag) = (number("destination", to)?, number("tag", tag)?);
            self.shared.has_sent.store(true, Relaxed);
            Message::send(
                &self.shared,
                &self.mailbox(data.py())?,
                (data, self.access(false)),
                to,
                tag,
            )
        };
        self.shared.raise(data.py(), start())
    }

    /// With no `buffer`, it takes bytes of any length.
    fn start_recv(
        &self,
        py: Python<'_>,
        buffer: Option<&Bound<'_, PyAny>>,
        source: Option<i64>,
        tag: Option<i64>,
    ) -> PyResult<Message> {
        let buffer = buffer.map(|buffer| (buffer, self.access(true)));
        let start =
            || Message::recv(py, &self.shared, &self.mailbox(py)?, buffer, pattern(source, tag)?);
        self.shared.raise(py, start())
    }

    /// Gives the sender, the tag and the bytes.
    fn probe(
        &self,
        py: Python<'_>,
        source: Option<i64>,
        tag: Option<i64>,
        waits: bool,
    ) -> PyResult<Option<(usize, u32, usize)>> {
        let mailbox = self.shared.raise(py, self.mailbox(py))?;
        let probe = || {
            let (source, tag) = pattern(source, tag)?;
            let abort = Some(&self.shared.queue.abort);
            let found = match waits {
                true => Some(wait::finish(mailbox.probe(source, tag), abort)??),
                false => mailbox.try_probe(source, tag)?,
            };
            Ok(found.map(|it| (it.from, it.tag, it.bytes)))
        };
        self.shared.raise(py, py.detach(probe))
    }

    fn subgroup(&self, py: Python<'_>, ranks: &Bound<'_, PyAny>) -> PyResult<Self> {
        let ranks = self.shared.raise(py, numbers("rank", ranks))?;
        Ok(self.child(py, self.call(py, async |group| group.subgroup(&ranks).await)?))
    }

    /// Makes a job that has just formed behave as PyTorch expects: groups fail apart from each
    /// other, Ctrl-C ends started calls, and `subgroup_of_job` works.
    fn prepare_for_torch(&self, py: Python<'_>, tolerates_silence: bool) -> PyResult<()> {
        ctrl_c::start_counting(py)?;
        let parent = self.call(py, async |group| {
            group.confine_failures(tolerates_silence);
            group.subgroup(&Vec::from_iter(0..group.size())).await
        })?;
        *self.shared.queue.parent.lock() = Some(Arc::new(Mutex::new(parent)));
        Ok(())
    }

    /// Like `subgroup`, but `ranks` are numbered as in the job, and it waits for no started call.
    fn subgroup_of_job(&self, py: Python<'_>, ranks: &Bound<'_, PyAny>) -> PyResult<Self> {
        let make = || {
            let (ranks, queue) = (numbers("rank", ranks)?, &self.shared.queue);
            queue.check_process()?;
            let parent = queue.parent.lock().clone().ok_or_else(queue::closed)?;
            let group = py.detach(|| wait::finish(parent.lock().subgroup(&ranks), None))??;
            let child = self.child(py, group);
            *child.shared.queue.parent.lock() = Some(parent);
            Ok(child)
        };
        self.shared.raise(py, make())
    }

    /// The kind of the group's failure, if it has failed.
    fn failure(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.shared.raise(py, self.shared.queue.check_process())?;
        Ok(self.shared.queue.abort.handle.failure().map(|it| format!("{:?}", it.kind())))
    }

    fn split(&self, py: Python<'_>, colour: i64, key: i64) -> PyResult<Self> {
        Ok(self.child(py, self.call(py, async |group| group.split(colour as u64, key).await)?))
    }

    fn shrink(&self, py: Python<'_>) -> PyResult<()> {
        self.regroup(py, async |group| group.shrink().await)
    }

    /// The quorum is a threshold, a minimum and a window.
    fn grow(&self, py: Python<'_>, quorum: Option<(usize, usize, f64)>) -> PyResult<usize> {
        let read = |(threshold, minimum, window)| {
            Ok(Quorum::new(threshold, minimum, wait::seconds(window)?)?)
        };
        match self.shared.raise(py, quorum.map(read).transpose())? {
            Some(quorum) => self.regroup(py, async |group| group.grow_to(quorum).await),
            None => self.regroup(py, async |group| group.grow().await),
        }
    }

    fn agree_on_step(&self, py: Python<'_>, finished: Option<u64>) -> PyResult<Option<u64>> {
        self.call(py, async |group| group.agree_on_step(finished).await)
    }

    fn abort(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.shared.raise(py, self.shared.queue.check_process())?;
        py.detach(|| self.shared.queue.abort.abort(reason));
        Ok(())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.raise(py, py.detach(|| self.shared.queue.turn()?.leave(None)))
    }

    /// Like `close`, but after `seconds` it aborts a call in progress for the `reason`, and gives up
    /// its sends. It raises no failure of the group's.
    fn close_within(&self, py: Python<'_>, seconds: f64, reason: &str) -> PyResult<()> {
        let deadline = Instant::now() + self.shared.raise(py, wait::seconds(seconds))?;
        py.detach(|| Queue::leave_by(std::slice::from_ref(&self.shared.queue), deadline, reason));
        Ok(())
    }
}
