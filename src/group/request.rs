//! One description of a collective call, with no element type in it. The typed methods and bindings
//! to other languages both make one, so ranks of either kind can share a group.

use super::{
    Group,
    call::{check, check_length},
};
use crate::{
    Element, Error, ErrorKind, Op, Result,
    algorithms::Spans,
    reduce::{Kernel, Reduction},
    types::{
        Bytes, Scalar, Source, Target, TypeTag,
        signature::{Operation, Signature},
    },
};

/// What a [`Request`] does. Each is the method of [`Group`] with the same name, or its `_into` form.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Collective {
    /// It takes no buffers.
    Barrier,
    /// In place if there is no input.
    Allreduce,
    /// In place, on each of a list of outputs.
    AllreduceMany,
    /// In place.
    Reduce,
    /// With no input, the output is the whole, and the result replaces this rank's part of it.
    ReduceScatter,
    /// The same, with counts.
    ReduceScatterv,
    /// In place.
    Scan,
    /// In place.
    Exscan,
    /// In place.
    Broadcast,
    /// With no input, this rank's part is already in its place in the output.
    Allgather,
    /// The same, with counts.
    Allgatherv,
    /// Only the root needs an output.
    Gather,
    /// The same, with counts.
    Gatherv,
    /// Only the root needs an input.
    Scatter,
    /// The same, with counts.
    Scatterv,
    /// All parts have one length.
    Alltoall,
    /// With counts for the input, and others for the output.
    Alltoallv,
}

impl Collective {
    #[inline]
    fn operation(self) -> Operation {
        match self {
            Self::Barrier => Operation::Barrier,
            Self::Allreduce => Operation::Allreduce,
            Self::AllreduceMany => Operation::AllreduceMany,
            Self::Reduce => Operation::Reduce,
            Self::ReduceScatter => Operation::ReduceScatter,
            Self::ReduceScatterv => Operation::ReduceScatterv,
            Self::Scan => Operation::Scan,
            Self::Exscan => Operation::Exscan,
            Self::Broadcast => Operation::Broadcast,
            Self::Allgather => Operation::Allgather,
            Self::Allgatherv => Operation::AllgathervInto,
            Self::Gather => Operation::Gather,
            Self::Gatherv => Operation::GathervInto,
            Self::Scatter => Operation::Scatter,
            Self::Scatterv => Operation::Scatterv,
            Self::Alltoall => Operation::Alltoall,
            Self::Alltoallv => Operation::Alltoallv,
        }
    }
}

#[derive(Clone, Copy)]
enum Combine<'a> {
    Nothing,
    BuiltIn(Scalar, Op),
    Custom(&'a dyn Kernel),
}

/// A collective call on buffers of bytes, for [`Group::execute`].
///
/// A buffer that has a part for each rank may be a list of those parts, whose lengths then serve as
/// the counts. Nothing is copied to join them.
#[must_use]
pub struct Request<'a> {
    collective: Collective,
    pub(super) operation: Operation,
    element: TypeTag,
    /// The bytes in one of the elements that lengths and counts are given in.
    width: usize,
    combine: Combine<'a>,
    pub(super) root: usize,
    pub(super) input: Option<Source<'a>>,
    pub(super) output: Target<'a>,
    pub(super) counts: Option<&'a [usize]>,
    pub(super) recv_counts: Option<&'a [usize]>,
}

impl<'a> Request<'a> {
    /// A call on elements of `scalar`, with no buffers yet.
    pub fn new(collective: Collective, scalar: Scalar) -> Self {
        Self::with_element(collective, scalar.into(), scalar.width())
    }

    #[inline]
    pub(super) fn of<T: 'static>(collective: Collective) -> Self {
        Self::with_element(collective, TypeTag::of::<T>(), size_of::<T>())
    }

    /// An array counts as its elements, so ranks need not agree on how they are grouped.
    #[inline]
    pub(super) fn reducing<T: Element>(collective: Collective, op: Op) -> Self {
        let scalar = Scalar::of::<T>();
        let request = Self::with_element(collective, scalar.into(), size_of::<T>());
        Self { combine: Combine::BuiltIn(scalar, op), ..request }
    }

    #[inline]
    fn with_element(collective: Collective, element: TypeTag, width: usize) -> Self {
        Self {
            collective,
            operation: collective.operation(),
            element,
            width,
            combine: Combine::Nothing,
            root: 0,
            input: None,
            output: Bytes::Whole(&mut []),
            counts: None,
            recv_counts: None,
        }
    }

    /// How a reduction combines elements. As in PyTorch, the sum of `bool`s is their or, and the
    /// product their and.
    pub fn op(self, op: Op) -> Self {
        let combine = match (self.element.scalar(), op) {
            (Some(Scalar::Bool), Op::Sum) => Combine::BuiltIn(Scalar::Bool, Op::Or),
            (Some(Scalar::Bool), Op::Product) => Combine::BuiltIn(Scalar::Bool, Op::And),
            (scalar, _) => scalar.map_or(Combine::Nothing, |it| Combine::BuiltIn(it, op)),
        };
        Self { combine, ..self }
    }

    #[inline]
    pub(super) fn custom(self, kernel: &'a dyn Kernel) -> Self {
        Self { combine: Combine::Custom(kernel), ..self }
    }

    /// The name that the call has in signatures and errors.
    #[inline]
    pub(super) fn named(self, operation: Operation) -> Self {
        Self { operation, ..self }
    }

    /// The root, which is otherwise rank 0.
    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// What is only read.
    #[inline]
    pub fn input(self, input: &'a [u8]) -> Self {
        Self { input: Some(Bytes::Whole(input)), ..self }
    }

    /// The input as a list.
    pub fn inputs(self, inputs: impl IntoIterator<Item = &'a [u8]>) -> Self {
        Self { input: Some(Bytes::list(inputs)), ..self }
    }

    /// What is written, and in a call that works in place also read.
    #[inline]
    pub fn output(self, output: &'a mut [u8]) -> Self {
        Self { output: Bytes::Whole(output), ..self }
    }

    /// The output as a list.
    pub fn outputs(self, outputs: impl IntoIterator<Item = &'a mut [u8]>) -> Self {
        Self { output: Bytes::list(outputs), ..self }
    }

    /// The elements in each rank's part. In an alltoall, those that are sent to it.
    #[inline]
    pub fn counts(self, counts: &'a [usize]) -> Self {
        Self { counts: Some(counts), ..self }
    }

    /// The elements that an alltoall receives from each rank.
    #[inline]
    pub fn recv_counts(self, counts: &'a [usize]) -> Self {
        Self { recv_counts: Some(counts), ..self }
    }

    /// What the typed methods have by construction.
    fn check(&self) -> Result<()> {
        use Collective::*;
        let (collective, operation, width) = (self.collective, self.operation, self.width);
        let whole_elements = self.buffers().all(|buffer| buffer.len().is_multiple_of(width));
        check(whole_elements, operation, || {
            format!("a buffer does not hold a whole number of {}", self.element.name())
        })?;
        let aligned = |it: &[u8]| it.is_empty() || it.as_ptr().addr().is_multiple_of(width);
        let only_moves = matches!(self.combine, Combine::Nothing);
        check(only_moves || self.buffers().all(aligned), operation, || {
            format!("a buffer is not aligned for {}", self.element.name())
        })?;
        let in_place = matches!(collective, AllreduceMany | Reduce | Scan | Exscan | Broadcast);
        check(!in_place || self.input.is_none(), operation, || {
            "it works in place, and so takes an output and no input".into()
        })?;
        let (whole_input, whole_output) = match collective {
            Alltoall | Alltoallv => (true, true),
            Scatter | Scatterv => (true, false),
            ReduceScatter | ReduceScatterv => (true, self.input.is_none()),
            AllreduceMany | Allgather | Allgatherv | Gather | Gatherv => (false, true),
            Barrier | Allreduce | Reduce | Scan | Exscan | Broadcast => (false, false),
        };
        let input_is_list = self.input.as_ref().is_some_and(Bytes::is_list);
        let lists_fit = (whole_input || !input_is_list) && (whole_output || !self.output.is_list());
        check(lists_fit, operation, || {
            "only a buffer with a part for each rank can be a list".into()
        })?;
        let counted = matches!(collective, ReduceScatterv | Allgatherv | Gatherv | Scatterv);
        let counts_fit = collective == Alltoallv
            || self.recv_counts.is_none() && (counted || self.counts.is_none());
        check(counts_fit, operation, || "it does not take these counts".into())?;
        let is_empty = self.buffers().all(<[u8]>::is_empty);
        check(collective != Barrier || is_empty, operation, || "it takes no buffers".into())
    }

    fn buffers(&self) -> impl Iterator<Item = &[u8]> {
        self.input.iter().flat_map(Bytes::buffers).chain(self.output.buffers())
    }

    #[inline]
    pub(super) fn signature(&self) -> Signature {
        let signature = Signature::new(self.operation).of(self.element);
        if let Combine::BuiltIn(_, op) = self.combine { signature.op(op) } else { signature }
    }

    /// How many elements a signature says that `bytes` are.
    #[inline]
    pub(super) fn length(&self, bytes: usize) -> usize {
        match self.combine {
            Combine::BuiltIn(scalar, _) => bytes >> scalar.width().trailing_zeros(),
            _ => self.count(bytes),
        }
    }

    /// How many of the caller's elements `bytes` are.
    #[inline]
    pub(super) fn count(&self, bytes: usize) -> usize {
        match self.width {
            0 => 0,
            width if width.is_power_of_two() => bytes >> width.trailing_zeros(),
            width => bytes / width,
        }
    }

    #[inline]
    pub(super) fn input_length(&self) -> usize {
        self.input.as_ref().map_or(0, Bytes::len)
    }

    #[inline]
    pub(super) fn reduction(&self, group: &Group) -> Result<Reduction<'a>> {
        match self.combine {
            Combine::BuiltIn(scalar, op) => group.reduction(self.operation, scalar, op),
            Combine::Custom(kernel) => Ok(Reduction::custom(kernel)),
            Combine::Nothing => Err(Error::new(ErrorKind::Argument, "it needs an operation")
                .during(self.operation.name())),
        }
    }

    /// An error unless the buffer called `what` has `expected` bytes.
    #[inline]
    pub(super) fn check_bytes(&self, what: &str, bytes: usize, expected: usize) -> Result<()> {
        check(bytes == expected, self.operation, || {
            let (length, expected) = (self.count(bytes), self.count(expected));
            format!("the length of {what} is {length}, but must be {expected}")
        })
    }

    /// Checks how a `whole` buffer, if this rank has it, divides among `size` ranks. Gives the bytes
    /// in each part if the call has even parts, and otherwise fills in the `offsets`. `part` is the
    /// bytes in this rank's, where that is a buffer of its own.
    #[inline]
    pub(super) fn divide<B: std::ops::Deref<Target = [u8]>>(
        &self,
        (rank, size): (usize, usize),
        whole: Option<(&str, &Bytes<B>)>,
        part: Option<(&str, usize)>,
        (counts, offsets): (Option<&[usize]>, &mut Vec<usize>),
    ) -> Result<Division> {
        use Collective::*;
        let list = whole.filter(|(_, whole)| whole.is_list());
        let total = whole.map_or(0, |(_, whole)| whole.len());
        let division = if matches!(
            self.collective,
            ReduceScatterv | Allgatherv | Gatherv | Scatterv | Alltoallv
        ) {
            let lengths = list.map(|(_, list)| list.buffers().map(<[u8]>::len));
            self.fill_offsets(size, counts, lengths, offsets)?;
            if let Some((what, _)) = whole {
                check(total == offsets[size], self.operation, || {
                    let (length, sum) = (self.count(total), self.count(offsets[size]));
                    format!("the length of {what} is {length}, but the counts add up to {sum}")
                })?;
            }
            Division::Uneven
        } else if let Some((_, part)) = part {
            whole.map_or(Ok(()), |(what, _)| {
                self.check_bytes(what, total, part.saturating_mul(size))
            })?;
            Division::Even(part)
        } else {
            check(self.count(total).is_multiple_of(size), self.operation, || {
                format!("{} elements do not divide among {size} ranks", self.count(total))
            })?;
            Division::Even(total / size)
        };
        let spans = division.spans(offsets);
        if let Some((_, list)) = list {
            check_length(self.operation, "the list", list.buffers().count(), size)?;
            for (rank, buffer) in list.buffers().enumerate() {
                self.check_bytes("a buffer in the list", buffer.len(), spans.of(rank).len())?;
            }
        }
        part.map_or(Ok(()), |(what, part)| self.check_bytes(what, part, spans.of(rank).len()))?;
        Ok(division)
    }

    pub(super) fn fill_offsets(
        &self,
        size: usize,
        counts: Option<&[usize]>,
        lengths: Option<impl Iterator<Item = usize>>,
        offsets: &mut Vec<usize>,
    ) -> Result<()> {
        check(counts.is_some() || lengths.is_some(), self.operation, || "it needs counts".into())?;
        let counted = counts.into_iter().flatten().map(|count| count.saturating_mul(self.width));
        fill_offsets(
            offsets,
            counted.chain(lengths.filter(|_| counts.is_none()).into_iter().flatten()),
        );
        let what = if counts.is_some() { "the counts" } else { "the list" };
        check_length(self.operation, what, offsets.len() - 1, size)?;
        check((offsets[size] as u64) < 1 << 48, self.operation, || {
            "the counts add up to more than any buffer holds".into()
        })
    }
}

/// How a buffer divides among the ranks.
#[derive(Clone, Copy)]
pub(super) enum Division {
    /// Into parts of so many bytes.
    Even(usize),
    /// At the offsets that go with this.
    Uneven,
}

impl Division {
    #[inline]
    pub fn spans(self, offsets: &[usize]) -> Spans<'_> {
        match self {
            Self::Even(part) => Spans::Even(part),
            Self::Uneven => Spans::Offsets(offsets),
        }
    }

    /// Adds what ranks must agree on about the parts.
    #[inline]
    pub fn sign(self, request: &Request<'_>, offsets: &[usize]) -> Signature {
        match self {
            Self::Even(part) => request.signature().length(request.length(part)),
            Self::Uneven => request.signature().counts(offsets.iter().copied()),
        }
    }
}

/// The spans of parts with these lengths in bytes.
pub(super) fn fill_offsets(
    offsets: &mut Vec<usize>,
    lengths: impl Iterator<Item = usize>,
) -> Spans<'_> {
    offsets.clear();
    offsets.push(0);
    for length in lengths {
        offsets.push(offsets[offsets.len() - 1].saturating_add(length));
    }
    Spans::Offsets(offsets)
}

impl Group {
    /// Makes the call that `request` describes. It fails and cancels as that call does.
    #[doc(hidden)]
    pub fn execute(&mut self, request: Request<'_>) -> impl Future<Output = Result<()>> + Send {
        use Collective::*;
        let options = self.claim_options();
        async move {
            request.check()?;
            match request.collective {
                Barrier => self.run_barrier(options, Operation::Barrier).await,
                Allreduce => self.run_allreduce(options, request).await,
                AllreduceMany => self.run_allreduce_many(options, request).await,
                Reduce => self.run_reduce(options, request).await,
                ReduceScatter | ReduceScatterv => self.run_reduce_scatter(options, request).await,
                Scan | Exscan => self.run_scan(options, request).await,
                Broadcast => self.run_broadcast(options, request).await,
                Allgather | Allgatherv => self.run_allgather(options, request).await,
                Gather | Gatherv => self.run_gather(options, request).await,
                Scatter | Scatterv => self.run_scatter(options, request).await,
                Alltoall => self.run_alltoall(options, request).await,
                Alltoallv => self.run_alltoallv(options, request).await,
            }
        }
    }
}
