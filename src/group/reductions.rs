//! The calls that combine the ranks' data, and the barrier.

use super::{
    Group,
    call::{check, check_length},
    gathering::fill_offsets,
};
use crate::{
    Element, Op, Result,
    algorithms::{self, Reduction, Spans},
    progress::Steps,
    reduce::{Custom, Received, Scalar, TypeTag, kernel},
    types::signature::{Operation, Signature},
};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use std::{marker::PhantomData, slice};

/// An array counts as its elements, so ranks need not agree on how they are grouped.
#[inline]
fn signature<T: Element>(operation: Operation, op: Op, bytes: usize) -> Signature {
    let scalar = Scalar::of::<T>();
    Signature::new(operation).op(op).of(scalar).length(bytes / scalar.width())
}

impl Group {
    #[inline]
    pub(super) fn reduction(
        &self,
        operation: Operation,
        scalar: Scalar,
        op: Op,
    ) -> Result<Reduction<'static>> {
        let kernel = kernel(scalar, op);
        check(kernel.is_some(), operation, || {
            format!("{op} makes no sense for {}", scalar.name())
        })?;
        let (ordered, half) = (
            self.topology.reproducible && scalar.is_float(),
            scalar.is_half().then_some((scalar, op)),
        );
        Ok(Reduction { kernel: kernel.expect("checked above"), ordered, half })
    }

    /// Every allreduce of one buffer ends up here.
    async fn allreduce_bytes(
        &mut self,
        signature: Signature,
        operation: Operation,
        input: Option<&[u8]>,
        output: &mut [u8],
        reduction: &Reduction<'_>,
    ) -> Result<()> {
        let mut call = self.begin(signature, operation, output.len())?;
        let mut steps = call.group.steps(input, output);
        let flow = if algorithms::quick_allreduce(&mut steps) {
            let flow = match steps.post(0) {
                Ok(true) => steps.meet().await,
                other => other.map(drop),
            };
            flow.map(|()| algorithms::quick_fold(&mut steps, reduction.kernel))
        } else {
            algorithms::allreduce(&mut steps, reduction).await
        };
        if flow.is_ok() && call.finish_now() { Ok(()) } else { call.finish(flow).await }
    }

    /// Combines every rank's `data`, element by element, and leaves the result in it on all ranks.
    ///
    /// All ranks get the same bits, and so does a rerun with the same placement and settings.
    ///
    /// ```
    /// use allhands::{Op::Sum, testing::Ranks};
    ///
    /// Ranks::new(3).threads(|rank| {
    ///     let mut group = rank.connect_blocking().unwrap();
    ///     let mut counts = [1, group.rank() as u32];
    ///     group.allreduce(&mut counts, Sum).unwrap();
    ///     assert_eq!(counts, [3, 3]);
    /// });
    /// ```
    pub async fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        let reduction = self.reduction(Operation::Allreduce, Scalar::of::<T>(), op)?;
        let signature = signature::<T>(Operation::Allreduce, op, size_of_val(data));
        self.allreduce_bytes(
            signature,
            Operation::Allreduce,
            None,
            Received::new(data).bytes(),
            &reduction,
        )
        .await
    }

    /// Like [`allreduce`](Self::allreduce), from `input` into an `output` of the same length.
    pub async fn allreduce_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<()> {
        check_length(Operation::Allreduce, "the output", output.len(), input.len())?;
        let reduction = self.reduction(Operation::Allreduce, Scalar::of::<T>(), op)?;
        let signature = signature::<T>(Operation::Allreduce, op, size_of_val(input));
        self.allreduce_bytes(
            signature,
            Operation::Allreduce,
            Some(cast_slice(input)),
            Received::new(output).bytes(),
            &reduction,
        )
        .await
    }

    /// Like [`allreduce`](Self::allreduce), for one value.
    pub async fn allreduce_one<T: Element>(&mut self, mut value: T, op: Op) -> Result<T> {
        self.allreduce(slice::from_mut(&mut value), op).await?;
        Ok(value)
    }

    /// Like [`allreduce`](Self::allreduce) on each of `slices`, in one call. Short slices travel
    /// together, and long ones are not copied. All ranks must give the same lengths.
    pub async fn allreduce_many<T: Element>(
        &mut self,
        slices: &mut [&mut [T]],
        op: Op,
    ) -> Result<()> {
        let operation = Operation::AllreduceMany;
        let reduction = self.reduction(operation, Scalar::of::<T>(), op)?;
        let lengths = || slices.iter().map(|slice| size_of_val(*slice));
        let bytes = lengths().sum();
        let call =
            self.begin(signature::<T>(operation, op, bytes).counts(lengths()), operation, bytes)?;
        let Group { engine, topology, pack, .. } = &mut *call.group;
        let mut steps = Steps::new(engine, topology, None, &mut []);
        let flow = algorithms::allreduce_many(&mut steps, slices, pack, &reduction).await;
        call.finish(flow).await
    }

    /// Like [`allreduce`](Self::allreduce), with your own type and function.
    ///
    /// Each element is `combine(combine(rank 0's, rank 1's), rank 2's)` and so on, so the function
    /// need not be commutative or associative. It must give the same result on every rank. The type
    /// can have no padding, so give `{f64, u32}` another `u32`.
    ///
    /// ```
    /// use allhands::bytemuck::{Pod, Zeroable};
    ///
    /// #[derive(Clone, Copy, Pod, Zeroable)]
    /// #[bytemuck(crate = "allhands::bytemuck")]
    /// #[repr(C)]
    /// struct Split { gain: f32, feature: u32 }
    ///
    /// allhands::testing::Ranks::new(3).threads(|rank| {
    ///     let mut group = rank.connect_blocking().unwrap();
    ///     let mut best = [Split { gain: [0.2, 0.9, 0.4][group.rank()], feature: group.rank() as u32 }];
    ///     group.allreduce_with(&mut best, |a, b| if b.gain > a.gain { b } else { a }).unwrap();
    ///     assert_eq!(best[0].feature, 1);
    /// });
    /// ```
    pub async fn allreduce_with<T: Pod + Send + Sync>(
        &mut self,
        data: &mut [T],
        combine: impl Fn(T, T) -> T + Send + Sync,
    ) -> Result<()> {
        let signature =
            Signature::new(Operation::AllreduceWith).of(TypeTag::of::<T>()).length(data.len());
        let reduction =
            Reduction { kernel: &Custom(combine, PhantomData), ordered: true, half: None };
        self.allreduce_bytes(
            signature,
            Operation::AllreduceWith,
            None,
            cast_slice_mut(data),
            &reduction,
        )
        .await
    }

    /// Combines every rank's `data` into that of `root`. On the other ranks it is left as it was.
    pub async fn reduce<T: Element>(&mut self, data: &mut [T], op: Op, root: usize) -> Result<()> {
        let (operation, bytes) = (Operation::Reduce, size_of_val(data));
        self.check_rank(operation, "root", root)?;
        let reduction = self.reduction(operation, Scalar::of::<T>(), op)?;
        let call = self.begin(signature::<T>(operation, op, bytes).root(root), operation, bytes)?;
        let flow = algorithms::reduce(
            &mut call.group.steps(None, Received::new(data).bytes()),
            &reduction,
            root,
        )
        .await;
        call.finish(flow).await
    }

    /// Combines every rank's `input`, and gives rank `r` the `r`th part of the result. `input` is
    /// `size` times as long as `output`.
    pub async fn reduce_scatter<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<()> {
        let (operation, bytes) = (Operation::ReduceScatter, size_of_val(input));
        check_length(
            operation,
            "the input",
            input.len(),
            output.len().saturating_mul(self.size()),
        )?;
        let (reduction, spans) =
            (self.reduction(operation, Scalar::of::<T>(), op)?, Spans::Even(size_of_val(output)));
        let call = self.begin(signature::<T>(operation, op, bytes), operation, bytes)?;
        let flow = algorithms::reduce_scatter(
            &mut call.group.steps(Some(cast_slice(input)), Received::new(output).bytes()),
            &reduction,
            spans,
        )
        .await;
        call.finish(flow).await
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), where rank `r` gets `counts[r]` elements. All
    /// ranks give the same `counts`.
    pub async fn reduce_scatterv<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        op: Op,
    ) -> Result<()> {
        let (operation, bytes) = (Operation::ReduceScatterv, size_of_val(input));
        self.check_counts(
            operation,
            counts,
            Some(("the input", input.len())),
            Some(("the output", output.len())),
        )?;
        let reduction = self.reduction(operation, Scalar::of::<T>(), op)?;
        let signature = signature::<T>(operation, op, bytes)
            .counts(counts.iter().map(|count| count * size_of::<T>()));
        let call = self.begin(signature, operation, bytes)?;
        let flow = {
            let mut output = Received::new(output);
            let (mut steps, [offsets, _], _) =
                call.group.uneven_steps(Some(cast_slice(input)), output.bytes());
            algorithms::reduce_scatter(
                &mut steps,
                &reduction,
                fill_offsets::<T>(offsets, counts.iter().copied()),
            )
            .await
        };
        call.finish(flow).await
    }

    /// Waits until every rank has entered this call.
    pub async fn barrier(&mut self) -> Result<()> {
        self.barrier_as(Operation::Barrier).await
    }

    pub(super) async fn barrier_as(&mut self, operation: Operation) -> Result<()> {
        let reduction = self.reduction(operation, Scalar::U8, Op::Or)?;
        self.allreduce_bytes(Signature::new(operation), operation, None, &mut [], &reduction).await
    }
}
