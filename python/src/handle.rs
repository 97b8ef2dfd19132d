//! The group as the Python layer sees it.

use crate::{
    buffer::{Access, Lease, Loans},
    call::{COLLECTIVES, Call, Checked},
    error::{Failure, Result, argument},
    exit,
    message::Message,
    queue::{Queue, Turn},
    reentry,
    started::Started,
    wait,
};
use allhands::{
    Group, Mailbox, Op, Quorum,
    untyped::{Collective, Scalar},
};
use parking_lot::Mutex;
use pyo3::{exceptions::PyException, prelude::*};
use std::{
    mem::ManuallyDrop,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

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

#[derive(Clone, Default)]
struct Options {
    limit: Option<Duration>,
    label: Option<Arc<str>>,
}

impl Options {
    #[inline]
    fn on<'a>(&self, group: &'a mut Group) -> &'a mut Group {
        if let Some(limit) = self.limit {
            group.within(limit);
        }
        if let Some(label) = &self.label {
            group.label_owned(label.clone());
        }
        group
    }

    /// # Safety
    /// The loans that the call's spans came from must be alive.
    #[allow(unsafe_code)]
    #[inline]
    unsafe fn run(&self, turn: &Turn<'_>, call: Checked) -> Result<()> {
        // The typed call has a short cut for little data, which the commonest types are worth.
        macro_rules! typed {
            ($type:ty, $span:expr, $op:expr) => {{
                // SAFETY: the span is writable, aligned, and the call's only one.
                let data = unsafe { &mut *$span.as_slice::<$type>() };
                turn.with(async |group| self.on(group).allreduce(data, $op).await)
            }};
        }
        match call.plain_allreduce().map(|(span, op)| (span.scalar, span, op)) {
            Some((Scalar::F32, span, op)) => typed!(f32, span, op),
            Some((Scalar::F64, span, op)) => typed!(f64, span, op),
            Some((Scalar::I64, span, op)) => typed!(i64, span, op),
            // SAFETY: the future ends or is dropped before this returns.
            _ => turn.with(async |group| unsafe { call.run(self.on(group)) }.await),
        }
    }
}

/// A group, with the options for the calls that are made through this.
#[pyclass(frozen, module = "allhands._core")]
pub struct Handle {
    shared: Arc<Shared>,
    options: Options,
}

type Counts = (Option<Vec<i64>>, Option<Vec<i64>>);

impl Handle {
    pub fn new(mut group: Group, error: Bound<'_, PyAny>, is_torch: bool) -> Self {
        let membership = Mutex::new(Membership::of(&mut group));
        let queue = ManuallyDrop::new(Queue::new(group, is_torch));
        exit::remember(error.py(), &queue);
        let (error, has_sent) = (error.unbind(), AtomicBool::new(false));
        let shared = Arc::new(Shared { queue, membership, error, is_torch, has_sent });
        Self { shared, options: Options::default() }
    }

    fn access(&self, writes: bool) -> Access {
        Access { is_described: self.shared.is_torch, writes }
    }

    #[inline]
    fn check(&self, call: Call) -> Result<Checked> {
        self.shared.queue.check_process()?;
        let place = || {
            let membership = self.shared.membership.lock();
            (membership.rank, membership.size)
        };
        call.check(place, self.shared.is_torch)
    }

    /// The loans must be those that the call's spans came from, as in `start`.
    #[allow(unsafe_code)]
    #[inline]
    fn finish(&self, py: Python<'_>, call: Checked, _: &Loans) -> Result<()> {
        // SAFETY: the loans outlast this.
        py.detach(|| unsafe { self.options.run(&self.shared.queue.turn()?, call) })
    }

    #[allow(unsafe_code)]
    fn start(&self, py: Python<'_>, call: Checked, loans: Loans) -> Result<Started> {
        let (options, [kept, lease]) = (self.options.clone(), Lease::new(py, loans)?);
        let work = move |turn: &Turn<'_>| {
            let _kept = kept;
            // SAFETY: the handle ends the lease only once the job is done.
            unsafe { options.run(turn, call) }
        };
        let job = self.shared.queue.start(py, Box::new(work))?;
        Ok(Started { shared: self.shared.clone(), job, lease: Some(lease) })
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
            *self.shared.membership.lock() = turn.with(async |it| Ok(Membership::of(it)))?;
            outcome
        };
        self.shared.raise(py, py.detach(made))
    }

    fn child(&self, py: Python<'_>, group: Group) -> Self {
        Self::new(group, self.shared.error.bind(py).clone(), self.shared.is_torch)
    }

    fn mailbox(&self) -> Result<Mailbox> {
        self.shared.queue.check_process()?;
        let mailbox = self.shared.membership.lock().mailbox.clone();
        let mailbox = self.options.limit.iter().fold(mailbox, |it, limit| it.within(*limit));
        Ok(self.options.label.iter().fold(mailbox, |it, label| it.label(label.clone())))
    }
}

/// Reads a rank, a tag or a count.
fn number<T: TryFrom<i64>>(what: &str, value: i64) -> Result<T> {
    T::try_from(value).map_err(|_| argument(format!("the {what} cannot be {value}")))
}

fn numbers(what: &str, values: Vec<i64>) -> Result<Vec<usize>> {
    values.into_iter().map(|value| number(what, value)).collect()
}

fn pattern(source: Option<i64>, tag: Option<i64>) -> Result<(Option<usize>, Option<u32>)> {
    let source = source.map(|it| number("source", it)).transpose()?;
    Ok((source, tag.map(|it| number("tag", it)).transpose()?))
}

#[pymethods]
impl Handle {
    #[getter]
    fn rank(&self) -> usize {
        self.shared.membership.lock().rank
    }

    #[getter]
    fn size(&self) -> usize {
        self.shared.membership.lock().size
    }

    #[getter]
    fn local(&self) -> (usize, usize) {
        self.shared.membership.lock().local
    }

    #[getter]
    fn former_ranks(&self) -> Vec<Option<usize>> {
        self.shared.membership.lock().former.clone()
    }

    fn within(&self, py: Python<'_>, seconds: f64) -> PyResult<Self> {
        let limit = Some(self.shared.raise(py, wait::seconds(seconds))?);
        Ok(Self { shared: self.shared.clone(), options: Options { limit, ..self.options.clone() } })
    }

    fn label(&self, label: &str) -> Self {
        let options = Options { label: Some(label.into()), ..self.options.clone() };
        Self { shared: self.shared.clone(), options }
    }

    /// Makes a collective call, or `starts` it.
    #[pyo3(signature = (starts, collective, input, output, op = None, root = 0, counts = None, /))]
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
        counts: Option<Counts>,
    ) -> PyResult<Option<Started>> {
        let mut loans = Loans::default();
        let run = || {
            let (sent, received) = counts.unwrap_or_default();
            let read = |counts: Option<_>| counts.map(|it| numbers("count", it)).transpose();
            let call = self.check(Call {
                collective: COLLECTIVES[usize::from(collective)].1,
                input: loans.spans(input, self.access(false))?,
                output: loans.spans(output, self.access(true))?,
                op: op.map(str::parse::<Op>).transpose()?,
                root: number("root", root)?,
                counts: [read(sent)?, read(received)?],
            })?;
            match starts {
                true => self.start(py, call, loans).map(Some),
                false => self.finish(py, call, &loans).map(|()| None),
            }
        };
        self.shared.raise(py, run())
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
        let mut loans = Loans::default();
        let mut run = || {
            let input = out.map(|_| loans.spans(data, self.access(false))).transpose()?;
            let call = self.check(Call {
                collective: Collective::Allreduce,
                input: input.unwrap_or_default(),
                output: loans.spans(out.unwrap_or(data), self.access(true))?,
                op: Some(if op == "sum" { Op::Sum } else { op.parse()? }),
                root: 0,
                counts: [None, None],
            })?;
            self.finish(data.py(), call, &loans)
        };
        self.shared.raise(data.py(), run())
    }

    /// Starts `task`, whose blocking calls take its place in the order.
    fn start_task(&self, py: Python<'_>, task: Py<PyAny>) -> PyResult<Started> {
        let work = move |_: &Turn<'_>| {
            let run = |py: Python<'_>| match task.into_bound(py).call0() {
                Ok(_) => Ok(()),
                Err(error) if error.is_instance_of::<PyException>(py) => Err(error.into()),
                Err(error) => Err(Failure::Interrupted(Arc::new(error))),
            };
            reentry::attach(run).unwrap_or_else(|| Err(argument("Python is shutting down")))
        };
        let job = self.shared.raise(py, self.shared.queue.start(py, Box::new(work)))?;
        Ok(Started { shared: self.shared.clone(), job, lease: None })
    }

    fn start_send(&self, data: &Bound<'_, PyAny>, to: i64, tag: i64) -> PyResult<Message> {
        let start = || {
            let (to, tag) = (number("destination", to)?, number("tag", tag)?);
            self.shared.has_sent.store(true, Relaxed);
            Message::send(&self.shared, &self.mailbox()?, (data, self.access(false)), to, tag)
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
            || Message::recv(py, &self.shared, &self.mailbox()?, buffer, pattern(source, tag)?);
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
        let probe = || {
            let (mailbox, (source, tag)) = (self.mailbox()?, pattern(source, tag)?);
            let abort = Some(&self.shared.queue.abort);
            let found = match waits {
                true => Some(wait::finish(mailbox.probe(source, tag), abort)??),
                false => mailbox.try_probe(source, tag)?,
            };
            Ok(found.map(|it| (it.from, it.tag, it.bytes)))
        };
        self.shared.raise(py, py.detach(probe))
    }

    fn subgroup(&self, py: Python<'_>, ranks: Vec<i64>) -> PyResult<Self> {
        let ranks = self.shared.raise(py, numbers("rank", ranks))?;
        Ok(self.child(py, self.call(py, async |group| group.subgroup(&ranks).await)?))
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
}
