//! A collective call whose arguments have been checked, and which runs without the GIL.
#![allow(unsafe_code)]

use crate::{
    buffer::{Span, Spans},
    error::{Result, argument},
};
use allhands::{
    Group, Op,
    untyped::{
        Collective::{self, *},
        Request, Scalar,
    },
};

/// Python names a call by its place here.
pub const COLLECTIVES: [(&str, Collective); 17] = [
    ("BARRIER", Barrier),
    ("ALLREDUCE", Allreduce),
    ("ALLREDUCE_MANY", AllreduceMany),
    ("REDUCE", Reduce),
    ("REDUCE_SCATTER", ReduceScatter),
    ("REDUCE_SCATTERV", ReduceScatterv),
    ("SCAN", Scan),
    ("EXSCAN", Exscan),
    ("BROADCAST", Broadcast),
    ("ALLGATHER", Allgather),
    ("ALLGATHERV", Allgatherv),
    ("GATHER", Gather),
    ("GATHERV", Gatherv),
    ("SCATTER", Scatter),
    ("SCATTERV", Scatterv),
    ("ALLTOALL", Alltoall),
    ("ALLTOALLV", Alltoallv),
];

pub struct Call {
    pub collective: Collective,
    pub input: Spans,
    pub output: Spans,
    pub op: Option<Op>,
    pub root: usize,
    /// Those of the input and of the output in an alltoall. Any other call has only the first.
    pub counts: [Option<Vec<usize>>; 2],
}

/// A [`Call`] in which no buffer that is written overlaps another, unless it goes through copies.
pub struct Checked {
    call: Call,
    scalar: Scalar,
    needs_copies: bool,
}

impl Call {
    /// PyTorch allows any overlap, so its calls `may_copy`.
    pub fn check(
        mut self,
        place: impl FnOnce() -> (usize, usize),
        may_copy: bool,
    ) -> Result<Checked> {
        if matches!((&self.input, &self.output), (Spans::None, Spans::None))
            && self.collective != Barrier
        {
            return Err(argument("this call needs a buffer, but got None"));
        }
        let mut spans = self.input.all().iter().chain(self.output.all());
        let (scalar, is_complex) =
            spans.next().map_or((Scalar::U8, false), |it| (it.scalar, it.is_complex));
        if let Some(other) = spans.find(|it| (it.scalar, it.is_complex) != (scalar, is_complex)) {
            let name = |scalar, is_complex| {
                let name = format!("{scalar:?}").to_lowercase();
                if is_complex { format!("complex {name}") } else { name }
            };
            let (one, other) = (name(scalar, is_complex), name(other.scalar, other.is_complex));
            return Err(argument(format!("the buffers differ in type: {one} and {other}")));
        }
        if is_complex {
            if let Some(op) = self.op.filter(|op| !matches!(op, Op::Sum | Op::Mean)) {
                return Err(argument(format!("complex numbers take sum and mean, but not {op}")));
            }
            let counts = self.counts.iter_mut().flatten().flatten();
            counts.for_each(|count| *count = count.saturating_mul(2));
        }
        self.find_in_place_form(place);
        let needs_copies = self.overlaps();
        if needs_copies && !may_copy {
            return Err(argument("a buffer that this call writes overlaps another of its buffers"));
        }
        Ok(Checked { call: self, scalar, needs_copies })
    }

    /// One buffer may be exactly this rank's part of the other, as it is under FSDP.
    fn find_in_place_form(&mut self, place: impl FnOnce() -> (usize, usize)) {
        let (&Spans::One(input), &Spans::One(output)) = (&self.input, &self.output) else { return };
        let (rank, size) = place();
        let is_own = |part: Span, whole: Span| {
            part.bytes.checked_mul(size) == Some(whole.bytes)
                && part.address == whole.address + rank * part.bytes
        };
        let whole = match self.collective {
            Allreduce if (input.address, input.bytes) == (output.address, output.bytes) => output,
            Allgather if is_own(input, output) => output,
            ReduceScatter if is_own(output, input) && input.is_writable => input,
            _ => return,
        };
        (self.input, self.output) = (Spans::None, Spans::One(whole));
    }

    fn overlaps(&self) -> bool {
        match (self.input.all(), self.output.all()) {
            (_, []) | ([], [_]) => false,
            (inputs, [output]) => inputs.iter().any(|input| input.overlaps(output)),
            (inputs, outputs) => {
                let mut outputs = Vec::from_iter(outputs.iter().filter(|it| it.bytes > 0));
                outputs.sort_unstable_by_key(|it| it.address);
                let hits = |input: &Span| {
                    let next = outputs.partition_point(|it| it.end() <= input.address);
                    outputs.get(next).is_some_and(|it| it.overlaps(input))
                };
                outputs.windows(2).any(|it| it[0].overlaps(it[1])) || inputs.iter().any(hits)
            }
        }
    }
}

impl Checked {
    /// The buffer and the operation, if this is an allreduce in place.
    pub fn plain_allreduce(&self) -> Option<(Span, Op)> {
        match self.call {
            Call {
                collective: Allreduce,
                input: Spans::None,
                output: Spans::One(span),
                op,
                ..
            } => Some((span, op?)),
            _ => None,
        }
    }

    /// # Safety
    /// The loans that the spans came from must outlive the future.
    pub async unsafe fn run(mut self, group: &mut Group) -> allhands::Result<()> {
        let mut copies = Vec::new();
        if self.needs_copies {
            let Call { input, output, .. } = &mut self.call;
            for span in input.all_mut().iter_mut().chain(output.all_mut()) {
                let mut copy = vec![0_u64; span.bytes.div_ceil(8)];
                // SAFETY: the loan is alive, and nothing else refers to the memory yet.
                bytemuck::cast_slice_mut::<_, u8>(&mut copy)[..span.bytes]
                    .copy_from_slice(unsafe { &*span.as_slice() });
                let original = *span;
                span.address = copy.as_mut_ptr().expose_provenance();
                copies.push((original, copy));
            }
        }
        let Call { collective, input, output, op, root, counts } = &self.call;
        let mut request = Request::new(*collective, self.scalar).root(*root);
        // SAFETY: the loans or the copies are alive, and no output overlaps any other buffer.
        unsafe {
            request = match input {
                Spans::None => request,
                Spans::One(span) => request.input(&*span.as_slice()),
                Spans::List(spans) => request.inputs(spans.iter().map(|it| &*it.as_slice())),
            };
            request = match output {
                Spans::None => request,
                Spans::One(span) => request.output(&mut *span.as_slice()),
                Spans::List(spans) => request.outputs(spans.iter().map(|it| &mut *it.as_slice())),
            };
        }
        if let Some(op) = op {
            request = request.op(*op);
        }
        if let Some(counts) = &counts[0] {
            request = request.counts(counts);
        }
        if let Some(counts) = &counts[1] {
            request = request.recv_counts(counts);
        }
        group.execute(request).await?;
        for (span, copy) in copies.iter().skip(input.all().len()) {
            // SAFETY: the loan is alive, and these are written one at a time.
            unsafe { &mut *span.as_slice::<u8>() }
                .copy_from_slice(&bytemuck::cast_slice(copy)[..span.bytes]);
        }
        Ok(())
    }
}
