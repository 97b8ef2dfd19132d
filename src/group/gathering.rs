//! The calls that move data and combine nothing.

use super::{
    Group,
    call::{check, check_length},
};
use crate::{
    Data, ErrorKind, Parts, Result,
    algorithms::{self, Spans},
    progress::{Fault, Flow, Steps},
    reduce::{Received, TypeTag},
    types::signature::{Operation, Signature},
};
use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use std::slice;

const COUNT: Spans<'static> = Spans::Even(size_of::<u64>());

#[inline]
fn signature<T: Data>(operation: Operation) -> Signature {
    Signature::new(operation).of(TypeTag::of::<T>())
}

/// The spans of parts with these `counts`, whose total is known to fit in memory.
pub(super) fn fill_offsets<T>(
    offsets: &mut Vec<usize>,
    counts: impl Iterator<Item = usize>,
) -> Spans<'_> {
    offsets.clear();
    offsets.push(0);
    for count in counts {
        offsets.push(offsets[offsets.len() - 1] + count * size_of::<T>());
    }
    Spans::Offsets(offsets)
}

/// A buffer for `count` elements that other ranks have announced.
pub(super) fn room_for<T: Data>(count: u64, me: usize) -> Flow<Vec<T>> {
    let room = usize::try_from(count)
        .ok()
        .and_then(|count| bytemuck::allocation::try_zeroed_vec(count).ok());
    room.ok_or_else(|| {
        Fault::proof(ErrorKind::System, vec![me], format!("has no memory for {count} elements"))
    })
}

fn parts_for<T: Data>(counts: &[u64], me: usize) -> Flow<Parts<T>> {
    let elements =
        room_for(counts.iter().fold(0, |total, &count| count.saturating_add(total)), me)?;
    let ends = counts.iter().scan(0, |end: &mut usize, &count| {
        Some(*end + count as usize).inspect(|next| *end = *next)
    });
    Ok(Parts { elements, ends: ends.collect() })
}

impl Group {
    /// Like `steps`, with the reusable lists that uneven parts need.
    pub(super) fn uneven_steps<'a>(
        &'a mut self,
        input: Option<&'a [u8]>,
        output: &'a mut [u8],
    ) -> (Steps<'a>, &'a mut [Vec<usize>; 2], &'a mut [Vec<u64>; 2]) {
        let Self { engine, topology, offsets, counts, .. } = self;
        (Steps::new(engine, topology, input, output), offsets, counts)
    }

    /// Checks that there is a count for each rank, that they add up to the `whole` buffer, and
    /// that this rank's is the length of its `part`.
    pub(super) fn check_counts(
        &self,
        operation: Operation,
        counts: &[usize],
        whole: Option<(&str, usize)>,
        part: Option<(&str, usize)>,
    ) -> Result<()> {
        check_length(operation, "the counts", counts.len(), self.size())?;
        let total = counts
            .iter()
            .try_fold(0_usize, |total, &count| total.checked_add(count))
            .filter(|&total| total < 1 << 48);
        check(total.is_some(), operation, || {
            "the counts add up to more than any buffer holds".into()
        })?;
        if let (Some((what, length)), Some(total)) = (whole, total) {
            check(length == total, operation, || {
                format!("the length of {what} is {length}, but the counts add up to {total}")
            })?;
        }
        part.map_or(Ok(()), |(what, length)| {
            check_length(operation, what, length, counts[self.rank()])
        })
    }

    /// Copies the `data` of `root` into that of every other rank. The root may return before they
    /// have it.
    pub async fn broadcast<T: Data>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        let operation = Operation::Broadcast;
        self.check_rank(operation, "root", root)?;
        let call = self.begin(
            signature::<T>(operation).length(data.len()).root(root),
            operation,
            size_of_val(data),
        )?;
        let flow =
            algorithms::broadcast(&mut call.group.steps(None, Received::new(data).bytes()), root)
                .await;
        call.finish(flow).await
    }

    /// Gives every rank's `input`, end to end in rank order. All inputs have the same length.
    pub async fn allgather<T: Data>(&mut self, input: &[T]) -> Result<Vec<T>> {
        let mut output = bytemuck::zeroed_vec(input.len() * self.size());
        self.allgather_into(input, &mut output).await?;
        Ok(output)
    }

    /// Like [`allgather`](Self::allgather), into an `output` that is `size` times as long as `input`.
    pub async fn allgather_into<T: Data>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        self.allgather_as(Operation::Allgather, input, output).await
    }

    pub(super) async fn allgather_as<T: Data>(
        &mut self,
        operation: Operation,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        check_length(
            operation,
            "the output",
            output.len(),
            input.len().saturating_mul(self.size()),
        )?;
        let mut call = self.begin(
            signature::<T>(operation).length(input.len()),
            operation,
            size_of_val(output),
        )?;
        let spans = Spans::Even(size_of_val(input));
        let flow = algorithms::allgather(
            &mut call.group.steps(Some(cast_slice(input)), Received::new(output).bytes()),
            spans,
        )
        .await;
        if flow.is_ok() && call.finish_now() { Ok(()) } else { call.finish(flow).await }
    }

    /// Gives every rank's `value`, in rank order.
    pub async fn allgather_one<T: Data>(&mut self, value: T) -> Result<Vec<T>> {
        self.allgather(slice::from_ref(&value)).await
    }

    /// Gives every rank's `input`, whatever their lengths.
    pub async fn allgatherv<T: Data>(&mut self, input: &[T]) -> Result<Parts<T>> {
        self.allgatherv_as(Operation::Allgatherv, input).await
    }

    pub(super) async fn allgatherv_as<T: Data>(
        &mut self,
        operation: Operation,
        input: &[T],
    ) -> Result<Parts<T>> {
        let (me, mut counts) = (self.rank(), vec![0_u64; self.size()]);
        let call = self.begin(signature::<T>(operation), operation, size_of_val(input))?;
        let (mut steps, [offsets, _], _) = call.group.uneven_steps(None, &mut []);
        let flow = async {
            algorithms::allgather(
                &mut steps.over(Some(bytes_of(&(input.len() as u64))), cast_slice_mut(&mut counts)),
                COUNT,
            )
            .await?;
            let mut parts = parts_for::<T>(&counts, me)?;
            let spans = fill_offsets::<T>(offsets, counts.iter().map(|&count| count as usize));
            algorithms::allgather(
                &mut steps
                    .over(Some(cast_slice(input)), Received::new(&mut parts.elements).bytes()),
                spans,
            )
            .await?;
            Ok(parts)
        }
        .await;
        call.finish(flow).await
    }

    /// Like [`allgatherv`](Self::allgatherv), where all ranks know that rank `r` gives `counts[r]`
    /// elements. `output` is as long as their sum.
    pub async fn allgatherv_into<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let operation = Operation::AllgathervInto;
        self.check_counts(
            operation,
            counts,
            Some(("the output", output.len())),
            Some(("the input", input.len())),
        )?;
        let signature =
            signature::<T>(operation).length(output.len()).counts(counts.iter().copied());
        let call = self.begin(signature, operation, size_of_val(output))?;
        let mut output = Received::new(output);
        let (mut steps, [offsets, _], _) =
            call.group.uneven_steps(Some(cast_slice(input)), output.bytes());
        let flow =
            algorithms::allgather(&mut steps, fill_offsets::<T>(offsets, counts.iter().copied()))
                .await;
        call.finish(flow).await
    }

    /// Gives `root` every rank's `input`, end to end in rank order. The others get an empty vector.
    pub async fn gather<T: Data>(&mut self, input: &[T], root: usize) -> Result<Vec<T>> {
        let mut output =
            bytemuck::zeroed_vec(if self.rank() == root { input.len() * self.size() } else { 0 });
        self.gather_into(input, &mut output, root).await?;
        Ok(output)
    }

    /// Like [`gather`](Self::gather), into the root's `output`, which is `size` times as long as
    /// `input`. The other ranks' `output` is ignored.
    pub async fn gather_into<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        let operation = Operation::Gather;
        self.check_rank(operation, "root", root)?;
        if self.rank() == root {
            check_length(
                operation,
                "the output",
                output.len(),
                input.len().saturating_mul(self.size()),
            )?;
        }
        let call = self.begin(
            signature::<T>(operation).length(input.len()).root(root),
            operation,
            size_of_val(input),
        )?;
        let spans = Spans::Even(size_of_val(input));
        let flow = algorithms::gather(
            &mut call.group.steps(Some(cast_slice(input)), Received::new(output).bytes()),
            spans,
            root,
        )
        .await;
        call.finish(flow).await
    }

    /// Gives `root` every rank's `input`, whatever their lengths. The others get no parts.
    pub async fn gatherv<T: Data>(&mut self, input: &[T], root: usize) -> Result<Parts<T>> {
        let (operation, me) = (Operation::Gatherv, self.rank());
        self.check_rank(operation, "root", root)?;
        let mut counts = vec![0_u64; if me == root { self.size() } else { 0 }];
        let call =
            self.begin(signature::<T>(operation).root(root), operation, size_of_val(input))?;
        let (mut steps, [offsets, _], _) = call.group.uneven_steps(None, &mut []);
        let flow = async {
            algorithms::gather(
                &mut steps.over(Some(bytes_of(&(input.len() as u64))), cast_slice_mut(&mut counts)),
                COUNT,
                root,
            )
            .await?;
            let mut parts = parts_for::<T>(&counts, me)?;
            let spans = fill_offsets::<T>(offsets, counts.iter().map(|&count| count as usize));
            algorithms::gather(
                &mut steps
                    .over(Some(cast_slice(input)), Received::new(&mut parts.elements).bytes()),
                spans,
                root,
            )
            .await?;
            Ok(parts)
        }
        .await;
        call.finish(flow).await
    }

    /// Like [`gatherv`](Self::gatherv), where all ranks know that rank `r` gives `counts[r]` elements.
    /// The root's `output` is as long as their sum, and the other ranks' is ignored.
    pub async fn gatherv_into<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        let operation = Operation::GathervInto;
        self.check_rank(operation, "root", root)?;
        let whole = (self.rank() == root).then_some(("the output", output.len()));
        self.check_counts(operation, counts, whole, Some(("the input", input.len())))?;
        let call = self.begin(
            signature::<T>(operation).root(root).counts(counts.iter().copied()),
            operation,
            size_of_val(input),
        )?;
        let mut output = Received::new(output);
        let (mut steps, [offsets, _], _) =
            call.group.uneven_steps(Some(cast_slice(input)), output.bytes());
        let flow = algorithms::gather(
            &mut steps,
            fill_offsets::<T>(offsets, counts.iter().copied()),
            root,
        )
        .await;
        call.finish(flow).await
    }

    /// Cuts the root's `input` into `size` parts, and fills rank `r`'s `output` with the `r`th. The
    /// other ranks' `input` is ignored.
    pub async fn scatter<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        let operation = Operation::Scatter;
        self.check_rank(operation, "root", root)?;
        if self.rank() == root {
            check_length(
                operation,
                "the input",
                input.len(),
                output.len().saturating_mul(self.size()),
            )?;
        }
        let call = self.begin(
            signature::<T>(operation).length(output.len()).root(root),
            operation,
            size_of_val(output),
        )?;
        let spans = Spans::Even(size_of_val(output));
        let flow = algorithms::scatter(
            &mut call.group.steps(Some(cast_slice(input)), Received::new(output).bytes()),
            spans,
            root,
        )
        .await;
        call.finish(flow).await
    }

    /// Like [`scatter`](Self::scatter), where rank `r` gets `counts[r]` elements. All ranks give the
    /// same `counts`.
    pub async fn scatterv<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        let operation = Operation::Scatterv;
        self.check_rank(operation, "root", root)?;
        let whole = (self.rank() == root).then_some(("the input", input.len()));
        self.check_counts(operation, counts, whole, Some(("the output", output.len())))?;
        let call = self.begin(
            signature::<T>(operation).root(root).counts(counts.iter().copied()),
            operation,
            size_of_val(output),
        )?;
        let mut output = Received::new(output);
        let (mut steps, [offsets, _], _) =
            call.group.uneven_steps(Some(cast_slice(input)), output.bytes());
        let flow = algorithms::scatter(
            &mut steps,
            fill_offsets::<T>(offsets, counts.iter().copied()),
            root,
        )
        .await;
        call.finish(flow).await
    }

    /// Cuts `input` into `size` parts and sends the `r`th to rank `r`. The `r`th part of `output`,
    /// which has the same length, comes from rank `r`.
    pub async fn alltoall<T: Data>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        let (operation, size) = (Operation::Alltoall, self.size());
        check_length(operation, "the output", output.len(), input.len())?;
        check(input.len().is_multiple_of(size), operation, || {
            format!("{} elements do not divide among {size} ranks", input.len())
        })?;
        let call = self.begin(
            signature::<T>(operation).length(input.len()),
            operation,
            size_of_val(input),
        )?;
        let spans = Spans::Even(size_of_val(input) / size);
        let flow = algorithms::alltoall(
            &mut call.group.steps(Some(cast_slice(input)), Received::new(output).bytes()),
            spans,
            spans,
        )
        .await;
        call.finish(flow).await
    }

    /// Sends the next `send_counts[r]` elements of `input` to each rank `r`, and gives what each sent here.
    pub async fn alltoallv<T: Data>(
        &mut self,
        input: &[T],
        send_counts: &[usize],
    ) -> Result<Parts<T>> {
        let (operation, me) = (Operation::Alltoallv, self.rank());
        self.check_counts(operation, send_counts, Some(("the input", input.len())), None)?;
        let call = self.begin(signature::<T>(operation), operation, size_of_val(input))?;
        let (mut steps, offsets, counts) = call.group.uneven_steps(None, &mut []);
        let flow = async {
            let announced = swap_counts(&mut steps, counts, send_counts).await?;
            let mut parts = parts_for::<T>(announced, me)?;
            swap_parts(&mut steps, offsets, input, send_counts, &mut parts.elements, announced)
                .await?;
            Ok(parts)
        }
        .await;
        call.finish(flow).await
    }

    /// Like [`alltoallv`](Self::alltoallv), into `output`, where rank `r` must send `recv_counts[r]`
    /// elements. If it sends another number, that is a mismatch.
    pub async fn alltoallv_into<T: Data>(
        &mut self,
        input: &[T],
        send_counts: &[usize],
        output: &mut [T],
        recv_counts: &[usize],
    ) -> Result<()> {
        let (operation, me) = (Operation::Alltoallv, self.rank());
        self.check_counts(operation, send_counts, Some(("the input", input.len())), None)?;
        self.check_counts(
            operation,
            recv_counts,
            Some(("the output", output.len())),
            Some(("this rank's part for itself", send_counts[me])),
        )?;
        let call = self.begin(signature::<T>(operation), operation, size_of_val(input))?;
        let (mut steps, offsets, counts) = call.group.uneven_steps(None, &mut []);
        let flow = async {
            let announced = swap_counts(&mut steps, counts, send_counts).await?;
            if let Some(peer) = (0..announced.len()).find(|&peer| announced[peer] != recv_counts[peer] as u64) {
                let (sends, expects) = (announced[peer], recv_counts[peer]);
                let deed = format!("disagree in alltoallv: rank {peer} sends {sends} elements, and rank {me} expects {expects}");
                return Err(Fault::proof(ErrorKind::Mismatch, vec![me, peer], deed));
            }
            swap_parts(&mut steps, offsets, input, send_counts, output, announced).await
        }
        .await;
        call.finish(flow).await
    }
}

/// Tells each rank how much it will get, and gives how much each will send.
async fn swap_counts<'a>(
    steps: &mut Steps<'_>,
    [outgoing, incoming]: &'a mut [Vec<u64>; 2],
    counts: &[usize],
) -> Flow<&'a [u64]> {
    outgoing.clear();
    outgoing.extend(counts.iter().map(|&count| count as u64));
    incoming.resize(counts.len(), 0);
    algorithms::alltoall(
        &mut steps.over(Some(cast_slice(outgoing)), cast_slice_mut(incoming)),
        COUNT,
        COUNT,
    )
    .await?;
    Ok(incoming)
}

async fn swap_parts<T: Data>(
    steps: &mut Steps<'_>,
    [outgoing, incoming]: &mut [Vec<usize>; 2],
    input: &[T],
    send_counts: &[usize],
    output: &mut [T],
    recv_counts: &[u64],
) -> Flow {
    let outgoing = fill_offsets::<T>(outgoing, send_counts.iter().copied());
    let incoming = fill_offsets::<T>(incoming, recv_counts.iter().map(|&count| count as usize));
    algorithms::alltoall(
        &mut steps.over(Some(cast_slice(input)), Received::new(output).bytes()),
        outgoing,
        incoming,
    )
    .await
}
